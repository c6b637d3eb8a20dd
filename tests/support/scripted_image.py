"""The scripted server on a PATH or in an image, and tiny folders that pass for an operator's checkpoints."""

import io
import json
import platform
import tarfile
from pathlib import Path

from overlay.smoke.installation import ARCHITECTURES
from support.runnable import TEST_PACKAGES
from trtllm_overlay.standin.base import write_base

PROGRAM = Path(__file__).with_name("scripted_server.py").read_bytes()
NAMES = ("trtllm-serve", "nvidia-smi")
# For `run_smoke` or the `smoke` task: no device request, and torch from the tests' own environment.
SCRIPTED_OPTIONS = ("--gpus=none", f"--mount={TEST_PACKAGES}", f"--env=PYTHONPATH={TEST_PACKAGES}")


def install_programs(folder, python):
    folder.mkdir(parents=True, exist_ok=True)
    for name in NAMES:
        (folder / name).write_bytes(f"#!{python}\n".encode() + PROGRAM)
        (folder / name).chmod(0o755)


def scripted_base(folder, python_layer, tag="1.3.0rc25"):
    """A reference for `--base`. What is built on it passes the suite with SCRIPTED_OPTIONS."""
    folder.mkdir(parents=True, exist_ok=True)
    system = folder / "system.tar"
    system.write_bytes(joined(python_layer.read_bytes(), scripted_layer()))
    write_base(folder / "base", [tag], [ARCHITECTURES[platform.machine()]], system)
    return f"oci:{folder / 'base'}:{tag}"


def joined(*tars):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for tar in tars:
            with tarfile.open(fileobj=io.BytesIO(tar)) as part:
                for member in part:
                    archive.addfile(member, part.extractfile(member) if member.isfile() else None)
    return buffer.getvalue()


def scripted_layer():
    return tar_of({f"usr/local/bin/{name}": b"#!/usr/local/bin/python3\n" + PROGRAM for name in NAMES}, 0o755)


def tar_of(files, mode=0o644):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), mode
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def config_only(folder, **config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def own_eagle3(tmp_path):
    """Options for the quickest run there is, since it writes no checkpoint."""
    model, head = config_only(tmp_path / "own model"), config_only(tmp_path / "own head")
    return ["--only=eagle3-hybrid-kv", f"--model={model}", f"--draft-head={head}"]
