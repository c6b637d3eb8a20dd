"""Diffs made by the real git and diff."""

import os
import shutil
import subprocess

from support.components import need


def write_tree(root, files):
    root.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def read_tree(root):
    files = (path for path in root.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


def run_tool(program, *arguments, cwd, stdin=None, allowed=(0,)):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", "LC_ALL": "C", "TZ": "EST5"}
    result = subprocess.run([need(program), *arguments], cwd=cwd, env=env, input=stdin, capture_output=True)
    assert result.returncode in allowed, result.stdout + result.stderr
    return result.stdout


class Repository:
    def __init__(self, root, files):
        self.root = root
        root.mkdir()
        self.git("init", "-q")
        self.commit(files)

    def git(self, *arguments):
        return run_tool("git", "-c", "user.name=test", "-c", "user.email=test@invalid", *arguments, cwd=self.root)

    def commit(self, files, message="Change"):
        for entry in self.root.iterdir():
            if entry.name != ".git":
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        write_tree(self.root, files)
        self.commit_as_is(message)

    def commit_as_is(self, message="Change"):
        self.git("add", "-A")
        self.git("commit", "-q", "-m", message)
