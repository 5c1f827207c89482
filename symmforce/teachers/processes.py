"""Ending the programs that a teacher has started, however its run ends.

A call in a process of its own ends with that process's descendants. Programs also inherit an environment
variable that names their call's folder, by which they are found once their parent is gone, except where macOS
hides it. A watchdog outlives a run that is killed, and ends them then.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

MARK = "SYMMFORCE_CALL"


def python_environment() -> dict[str, str]:
    """Return the environment of a new Python process that imports what this one does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def start_apart(command: list[str], **arguments: Any) -> subprocess.Popen:
    """Start a process that Ctrl-C does not reach, since that must not look like a failure of its work."""
    if sys.platform == "win32":
        return subprocess.Popen(command, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP, **arguments)
    return subprocess.Popen(command, start_new_session=True, **arguments)


def kill_with_descendants(process: subprocess.Popen) -> None:
    """End a process from `start_apart`, and all that it has started."""
    descendants: list[psutil.Process] = []
    with suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    if sys.platform != "win32":  # Its group also holds the programs whose parents have ended.
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()


@contextmanager
def marking(folder: Path) -> Iterator[None]:
    """Mark the programs that are started during the block as this call's."""
    os.environ[MARK] = str(folder)
    try:
        yield
    finally:
        del os.environ[MARK]


def kill_programs(folder: Path) -> None:
    """End the programs of the call in this folder, or of the calls in its subfolders."""
    for _ in range(3):  # A shell may start its next program while the others are being found.
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if (
                    Path(process.environ().get(MARK, "")).is_relative_to(folder)
                    and process.pid != os.getpid()
                ):
                    found.append(process)
        for process in found:
            with suppress(psutil.Error):
                process.kill()
        if not found:
            return


@contextmanager
def watched(calls: Path) -> Iterator[None]:
    """Unless the block ends well, the programs of all calls in this folder end with it."""
    command = [sys.executable, "-m", __name__, str(calls)]
    with start_apart(command, stdin=subprocess.PIPE, env=python_environment()) as watchdog:
        yield
        watchdog.kill()


if __name__ == "__main__":
    sys.stdin.buffer.read()  # It returns when the run's end of the pipe closes, as it does at any death.
    kill_programs(Path(sys.argv[1]))
