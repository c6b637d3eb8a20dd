"""Folders as values that can be compared."""

import os


def snapshot(root):
    """Every entry's content, mode, owner and time."""
    entries = {}
    for path in root.rglob("*"):
        status = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
        entries[path.relative_to(root).as_posix()] = (content, status.st_mode, status.st_uid, status.st_mtime_ns)
    return entries


def installed(root):
    """The content and mode of what is installed, without the backup."""
    return {path: entry[:2] for path, entry in snapshot(root).items() if not path.startswith(".trtllm-overlay")}
