"""The Invoke collection. `invoke --list` names the tasks; they live in src/trtllm_overlay/tasks/."""

import sys
from pathlib import Path

# This checkout's code, even where another version is installed.
sys.path.insert(0, str(Path(__file__).resolve().parent / "src"))

from trtllm_overlay.tasks import namespace

__all__ = ["namespace"]
