"""A process that makes call after call, so that a crash or a hang costs only the one."""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from threading import Timer
from time import monotonic
from typing import NamedTuple

from symmforce.errors import InputError
from symmforce.teachers.calls import Answer, Call, answer, failed
from symmforce.teachers.processes import (
    MARK,
    kill_programs,
    kill_with_descendants,
    python_environment,
    start_apart,
)

OUTPUT = "output.txt"  # This file in a call's folder gets what the calculator prints.
TOO_SLOW = "it took over"


class Recipe(NamedTuple):
    """All that a worker is made from."""

    pickled_source: bytes
    home: Path
    scratch: Path  # The folders of its calls lie here.
    environment: dict[str, str]


class Worker:
    """Its process starts on demand, and again after a crash."""

    def __init__(self, recipe: Recipe) -> None:
        self._pickled_source = recipe.pickled_source
        self._home = recipe.home
        self._environment = python_environment() | recipe.environment | {MARK: str(recipe.scratch)}
        self._process: subprocess.Popen | None = None

    def ask(self, call: Call, timeout: float | None) -> Answer:
        message = pickle.dumps(call)
        if self._process is None or self._process.poll() is not None:
            self.stop()
            message = self._pickled_source + message
            self._process = start_apart(
                [sys.executable, "-c", f"import {__name__} as workers; workers.serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd=self._home,
                env=self._environment,
            )
        process, began = self._process, monotonic()
        assert process.stdin and process.stdout
        alarm = Timer(timeout or 0, kill_with_descendants, [process])
        if timeout:
            alarm.start()
        try:
            process.stdin.write(message)
            process.stdin.flush()
            found = pickle.load(process.stdout)
        except (OSError, ValueError, EOFError, pickle.UnpicklingError):
            was_stopped = self._process is None
            self.stop()
            if was_stopped:  # The run is ending, which is no failure of the call.
                raise
            if call.folder:
                kill_programs(call.folder)
            if timeout and monotonic() - began >= timeout:
                return failed(call, f"{TOO_SLOW} {timeout:g} s")
            return failed(call, f"its process ended with status {process.returncode}")
        finally:
            alarm.cancel()
        if isinstance(found, InputError):
            raise found
        return found

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            kill_with_descendants(process)
            with suppress(OSError), process:  # This closes its pipes, and waits for it.
                pass


def serve() -> None:
    """Answer calls until the input ends. What the calculator prints must not get among the answers."""
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # A program such as mpirun would read the calls.
    source, scratch = pickle.load(calls), Path(os.environ[MARK])
    with suppress(EOFError):
        while True:
            call = pickle.load(calls)
            with (call.folder / OUTPUT if call.folder else Path(os.devnull)).open("wb") as output:
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
            try:
                found: Answer | InputError = answer(source, call, scratch)
            except InputError as error:
                found = error
            sys.stdout.flush()
            pickle.dump(found, answers)
            answers.flush()
