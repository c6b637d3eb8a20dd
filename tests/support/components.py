"""Real programs that tests use as servers and as independent judges."""

import os
import shutil
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]


def need(program):
    """The program's path. Without it the test skips, which fails the run in CI."""
    folders = [str(REPOSITORY / ".tools" / "bin"), os.environ["PATH"], "/usr/sbin"]
    return shutil.which(program, path=os.pathsep.join(folders)) or pytest.skip(f"needs {program}")
