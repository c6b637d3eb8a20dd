"""A probe's process. It talks to `trtllm_overlay.prove` in lines of JSON: it asks for files, then gives a result."""

import base64
import functools
import importlib
import json
import os
import traceback
from dataclasses import asdict
from typing import Any, TextIO

from .unknown import CannotRun
from .upstream import PACKAGE, Stage, Upstream


def main(probe: str, stage: Stage) -> None:
    requests, replies = _take_standard_streams()

    def send(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=requests, flush=True)

    @functools.cache
    def read(path: str) -> bytes | None:
        send({"read": path})
        content = json.loads(replies.readline())
        return None if content is None else base64.b64decode(content)

    send(_result(probe, Upstream(read, stage)))


def _take_standard_streams() -> tuple[TextIO, TextIO]:
    """Keep the pipes for ourselves, so that the source may print and read."""
    requests, replies = os.fdopen(os.dup(1), "w"), os.fdopen(os.dup(0))
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return requests, replies


def _result(probe: str, upstream: Upstream) -> dict[str, Any]:
    try:
        module = importlib.import_module(probe)
        return {"observations": [asdict(observation) for observation in module.observe(upstream)]}
    except CannotRun as reason:
        return {"cannot_run": f"{reason}{_place(reason)}"}
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in ("torch", "safetensors"):
            return {"missing": error.name}
        return {"crash": f"{type(error).__name__}: {error}{_place(error)}"}


def _place(error: BaseException) -> str:
    """The innermost line of the source that was running."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(f"{PACKAGE}/")]
    return f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
