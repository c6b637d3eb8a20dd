"""The off switch and the log line that every hook uses."""

import contextlib
import os
import sys

DISABLE_VARIABLE = "TRTLLM_OVERLAY_DISABLE"
FIXES_FOLDER = os.path.join(os.path.dirname(__file__), "fixes")

_said: set[str] = set()


def is_disabled(fix: str) -> bool:
    """Whether the operator has switched this fix off."""
    names = set(os.environ.get(DISABLE_VARIABLE, "").lower().replace("_", "-").replace(",", " ").split())
    for name in sorted(names - {"all"}):
        # A mistyped rollback must not pass for a rollback.
        if not os.path.isfile(os.path.join(FIXES_FOLDER, name.replace("-", "_"), "hook.py")):
            warn(DISABLE_VARIABLE, f"{name!r} is not a fix in this build, so it switches nothing off")
    return fix in names or "all" in names


def announce(fix: str, text: str) -> None:
    """Log one line, once in each process. TensorRT-LLM's logger is avoided: its default level hides warnings."""
    line = f"[trtllm-overlay] {fix}: {text}\n"
    if line not in _said:
        _said.add(line)
        with contextlib.suppress(OSError, ValueError, AttributeError):  # a closed stderr must not stop the server
            sys.stderr.write(line)
            sys.stderr.flush()


def warn(fix: str, text: str) -> None:
    announce(fix, f"WARNING: {text}")
