"""Run the tasks as a user does."""

import json
import os
import subprocess
import sys

from support.components import REPOSITORY

INVOKE = [sys.executable, "-m", "invoke", "--search-root", str(REPOSITORY)]


def run_task(*words, cwd, env=None):
    command = [*INVOKE, *map(str, words)]
    environment = os.environ | {"TRTLLM_OVERLAY_COMMAND": "invoke"} | (env or {})
    return subprocess.run(command, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def task_json(*words, cwd, env=None):
    done = run_task(*words, "--json", cwd=cwd, env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def task_error(*words, cwd, env=None):
    """The one message of a task that must fail, on one line."""
    done = run_task(*words, cwd=cwd, env=env)
    assert done.returncode != 0, done.stdout
    assert "Traceback" not in done.stderr
    assert done.stderr.count("error: ") == 1, done.stderr
    return " ".join(done.stderr.partition("error: ")[2].split())
