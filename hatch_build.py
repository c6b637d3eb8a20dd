"""Stamp the commit into a built wheel, so that an installed trtllm-overlay can name it in provenance."""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CommitStamp(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        if not Path(self.root, ".git").exists():
            return
        command = ["git", "describe", "--always", "--abbrev=64", "--exclude=*", "--dirty= modified"]
        try:
            described = subprocess.run(command, cwd=self.root, capture_output=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            return
        stamp = Path(self._folder.name, "COMMIT")
        stamp.write_bytes(described)
        build_data["force_include"][str(stamp)] = "trtllm_overlay/bundled/COMMIT"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
