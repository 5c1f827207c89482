"""Thousands of quick calls of a calculator, side by side in processes that keep it from call to call."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from time import monotonic
from typing import NamedTuple

import cloudpickle
from ase import Atoms

from symmforce.teachers.processes import kill_with_descendants, python_environment, start_apart
from symmforce.teachers.teacher import Teacher, described

QUEUED = 2  # structures for each worker


class Answer(NamedTuple):
    atoms: Atoms  # with its results, unless the call has failed
    failure: str | None = None
    seconds: float = 0.0


def answer(teacher: Teacher, atoms: Atoms) -> Answer:
    """One call in this process, in a folder that goes afterwards."""
    began = monotonic()
    with tempfile.TemporaryDirectory() as folder:
        try:
            return Answer(teacher.label(atoms.copy(), Path(folder)), None, monotonic() - began)
        except (Exception, SystemExit) as error:
            return Answer(atoms, described(error))


class Workers:
    """Each has one thread. A calculator that cannot be sent to another process is called in this one."""

    def __init__(self, teacher: Teacher, count: int) -> None:
        self._teacher = teacher
        try:
            self._all = [_Worker(cloudpickle.dumps(teacher), teacher.home) for _ in range(count)]
        except Exception:  # Pickling fails with every kind of exception.
            self._all = []

    def answers(self, structures: Iterable[Atoms]) -> Iterator[Answer]:
        """In the structures' order. The next ones are drawn while the workers are busy."""
        if not self._all:
            yield from (answer(self._teacher, atoms) for atoms in structures)
            return
        idle = SimpleQueue[_Worker]()
        pending = deque[Future[Answer]]()
        for worker in self._all:
            idle.put(worker)

        def ask(atoms: Atoms) -> Answer:
            worker = idle.get()
            try:
                return worker.ask(atoms)
            finally:
                idle.put(worker)

        threads = ThreadPoolExecutor(len(self._all))
        try:
            for atoms in structures:
                pending.append(threads.submit(ask, atoms))
                while pending and (pending[0].done() or len(pending) > QUEUED * len(self._all)):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        for worker in self._all:
            worker.stop()


class _Worker:
    """Its process starts on demand, and again after a crash. It ends when its input does."""

    def __init__(self, pickled_teacher: bytes, home: Path) -> None:
        self._pickled_teacher, self._home = pickled_teacher, home
        self._process: subprocess.Popen | None = None

    def ask(self, atoms: Atoms) -> Answer:
        message = pickle.dumps(atoms)
        if self._process is None:
            message = self._pickled_teacher + message
            self._process = start_apart(
                [sys.executable, "-c", f"import {__name__} as workers; workers.serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd=self._home,
                env=python_environment() | {"OMP_NUM_THREADS": "1"},
            )
        process = self._process
        assert process.stdin and process.stdout
        try:
            process.stdin.write(message)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (OSError, ValueError, EOFError, pickle.UnpicklingError):
            self.stop()
            return Answer(atoms, f"its process ended with status {process.returncode}")

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            kill_with_descendants(process)
            with suppress(OSError), process:  # This closes its pipes, and waits for it.
                pass


def serve() -> None:
    """A worker's life. Whatever the calculator prints must not get among the answers."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    teacher = pickle.load(sys.stdin.buffer)
    with suppress(EOFError):
        while True:
            pickle.dump(answer(teacher, pickle.load(sys.stdin.buffer)), answers)
            answers.flush()
