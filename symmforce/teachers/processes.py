"""Ending the programs that a teacher has started, however its run ends.

Each of them inherits an environment variable that names its call's folder, by which it can be found. A
watchdog outlives a run that is killed, and ends them then.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

MARK = "SYMMFORCE_CALL"


def python_environment() -> dict[str, str]:
    """That of a new Python process that imports what this one does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


@contextmanager
def marking(folder: Path) -> Iterator[None]:
    """Mark the programs that are started during the block as this call's."""
    os.environ[MARK] = str(folder)
    try:
        yield
    finally:
        del os.environ[MARK]


def kill_programs(folder: Path) -> None:
    """Those of the call in this folder, or of the calls in its subfolders."""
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
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, env=python_environment(), start_new_session=True
    ) as watchdog:
        yield
        watchdog.kill()


if __name__ == "__main__":
    sys.stdin.buffer.read()  # It returns when the run's end of the pipe closes, as it does at any death.
    kill_programs(Path(sys.argv[1]))
