"""Credentials for a registry, by Docker's rules."""

import json
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path

NGC_REGISTRY = "nvcr.io"


@dataclass(frozen=True)
class Credentials:
    # Where they came from, or why there are none; for messages.
    origin: str
    basic: tuple[str, str] | None = field(default=None, repr=False)
    identity_token: str | None = field(default=None, repr=False)


def docker_config_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")


def find_credentials(registry: str) -> Credentials:
    """Never fails: a broken set-up must not block a pull that needs no credentials."""
    if registry == NGC_REGISTRY and (key := os.environ.get("NGC_API_KEY", "").strip()):
        return Credentials("the key in NGC_API_KEY", ("$oauthtoken", key))
    path = docker_config_folder() / "config.json"
    if not path.is_file():
        return Credentials("no credentials")

    from docker.auth import AuthConfig
    from docker.errors import DockerException

    try:
        config = json.loads(path.read_bytes())
        sections = {name: config[name] for name in ("auths", "credsStore", "credHelpers") if config.get(name)}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about a missing helper, which is handled below
            found = sections and AuthConfig.load_config(None, dict(sections)).resolve_authconfig(registry)
    except DockerException:
        # The helper's own words are left out: they may hold the secret.
        return Credentials(f"no credentials (the credential helper named in {path} is missing or failed)")
    except (OSError, ValueError, AttributeError, KeyError, TypeError):
        return Credentials(f"no credentials ({path}, or its helper's answer, cannot be read)")

    entry = {name.lower(): value for name, value in (found or {}).items()}
    origin = f"the credentials from {path}"
    if entry.get("identitytoken"):
        return Credentials(origin, identity_token=str(entry["identitytoken"]))
    if entry.get("username"):
        return Credentials(origin, (str(entry["username"]), str(entry.get("password") or "")))
    return Credentials("no credentials")
