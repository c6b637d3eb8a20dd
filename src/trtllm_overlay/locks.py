"""Locks between processes. The system releases them when their holder is killed."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import console


@contextmanager
def locked(path: Path, activity: str, *, quiet: bool = False) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not quiet:
                console.say(f"Waiting for another run that is {activity}")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
