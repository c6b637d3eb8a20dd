"""Stamp the commit into the sdist and the wheel, so that an installed trtllm-overlay can name it in provenance."""

import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CommitStamp(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        stamp = Path(self._folder.name, "COMMIT")
        stamp.write_bytes(self._describe())
        place = "COMMIT" if self.target_name == "sdist" else "trtllm_overlay/bundled/COMMIT"
        build_data["force_include"][str(stamp)] = place

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()

    def _describe(self) -> bytes:
        with suppress(OSError, subprocess.CalledProcessError):
            if not Path(self.root, ".git").exists():
                return Path(self.root, "COMMIT").read_bytes()
            command = ["git", "describe", "--always", "--abbrev=64", "--exclude=*", "--dirty= modified"]
            return subprocess.run(command, cwd=self.root, capture_output=True, check=True).stdout
        return b""
