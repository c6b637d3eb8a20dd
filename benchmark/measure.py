"""Time, traffic, memory and disk of some commands. Traffic and disk are the whole machine's, so keep it idle."""

import os
import shutil
import statistics
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

Command = Sequence[object]

# A child's peak memory counts that of the process that forked it, so a bare interpreter does the forking.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
output = [(os.POSIX_SPAWN_DUP2, 2, 1)]
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=output), 0)
print(time.perf_counter() - start, usage.ru_maxrss * 1024)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Sample:
    seconds: float
    moved_bytes: float
    peak_memory_bytes: float
    peak_disk_bytes: float


def median(samples: Sequence[Sample]) -> Sample:
    return Sample(*map(statistics.median, zip(*map(astuple, samples), strict=True)))


def measure(*commands: Command, cwd: Path, env: Mapping[str, str] | None = None) -> Sample:
    """The commands run one after another."""
    os.sync()
    traffic, used = _loopback_bytes(), [shutil.disk_usage(cwd).used]
    finished = threading.Event()

    def watch_disk() -> None:
        while not finished.wait(0.2):
            used.append(shutil.disk_usage(cwd).used)

    threading.Thread(target=watch_disk, daemon=True).start()
    try:
        figures = [_run(command, cwd, {**os.environ, **(env or {})}) for command in commands]
    finally:
        finished.set()
    peak_disk = max(*used, shutil.disk_usage(cwd).used) - used[0]
    seconds, memory = zip(*figures, strict=True)
    return Sample(sum(seconds), _loopback_bytes() - traffic, max(memory), peak_disk)


def peak_memory_of(pid: int) -> int:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def _run(command: Command, cwd: Path, env: Mapping[str, str]) -> tuple[float, float]:
    words = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    done = subprocess.run(words, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"error: {' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    seconds, memory = map(float, done.stdout.split())
    return seconds, memory


def _loopback_bytes() -> int:
    [line] = [line for line in Path("/proc/net/dev").read_text().splitlines() if line.split(":")[0].strip() == "lo"]
    return int(line.partition(":")[2].split()[0])
