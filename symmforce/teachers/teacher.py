"""The one way to call a user's calculator: for labels, for a baseline, and to correct a figure."""

import secrets
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue

import cloudpickle
import numpy as np
from ase import Atoms

from symmforce.errors import InputError, SimulationError
from symmforce.runs.journal import TEACHER, Journal
from symmforce.teachers.calls import Answer, Call, answer, failed
from symmforce.teachers.processes import watched
from symmforce.teachers.query import Query, bare_copy, digest_of
from symmforce.teachers.source import CalculatorSource
from symmforce.teachers.workers import Recipe, Worker

QUEUED = 2  # This many calls are drawn ahead for each worker.


class Teacher(ExitStack):
    """Use it in a `with` block, whose end also ends its workers. A calculator that cannot be made is refused.

    Calls run on the user's `executor` if there is one. Otherwise they run in processes of our own if there
    are `workers` or a `timeout` in seconds, and else in this one. Any folders of calls must lie in `folder`.
    """

    def __init__(
        self,
        source: CalculatorSource,
        workers: int = 0,
        timeout: float | None = None,
        executor: Executor | None = None,
        folder: Path | None = None,
        environment: dict[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.traits = source.examine()
        self.resolution: dict[str, float] = {}  # what a search has chosen, by the names in `Query`
        self._timeout = timeout
        self.source = source
        self._executor = executor
        self._count = max(workers, 1)
        pickled = _pickled(source) if workers or timeout else b""
        self._scratch = folder or Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._recipe = Recipe(pickled, source.home, self._scratch, environment or {})
        self.enter_context(watched(self._scratch))
        self._idle = SimpleQueue[Worker]()
        self._has_workers = bool(pickled) and not executor
        if self._has_workers:
            self._executor = threads = ThreadPoolExecutor(self._count)
            for _ in range(self._count):
                self._idle.put(worker := Worker(self._recipe))
                self.callback(worker.stop)
            self.callback(threads.shutdown, wait=False, cancel_futures=True)

    def answers(self, calls: Iterable[Call]) -> Iterator[Answer]:
        """Yield the answers in the order of the calls. The next ones are drawn while the workers are busy."""
        if self._executor is None:
            yield from (answer(self.source, call, self._scratch) for call in calls)
            return
        ahead = len(calls) if isinstance(calls, Sized) else QUEUED * self._count
        pending = deque[tuple[Call, Future[Answer]]]()
        try:
            for call in calls:
                pending.append((call, self._submit(self._executor, call)))
                while pending and (pending[0][1].done() or len(pending) > ahead):
                    yield _awaited(*pending.popleft())
            while pending:
                yield _awaited(*pending.popleft())
        finally:
            for _, future in pending:
                future.cancel()

    def resolved(self, query: Query) -> Query:
        """Give a query the teacher's `resolution`, unless it has one of its own."""
        for name in self.resolution.keys() & {"kspacing", "cutoff", "cold_smearing"}:
            setattr(query, name, getattr(query, name) or self.resolution[name])
        return query

    def label(self, atoms: Atoms, journal: Journal, is_averaged: bool = False) -> Query:
        """Return a structure with its energy and forces. The journal keeps them, so none is asked twice."""

        def ask() -> dict[str, object]:
            (found,) = self.answers([Call(label)])
            if found.failure:
                raise stopped_by(found.failure)
            return {"energy": found.atoms.energy, "forces": found.atoms.forces}

        label = self.resolved(Query.of(bare_copy(atoms)))
        if is_averaged:
            label.is_averaged = True
        results = journal.remember(f"{TEACHER} {self.traits.fingerprint} {digest_of(atoms)}", ask)
        if isinstance(results, float):  # Format version 5 keeps the energy alone.
            results = {"energy": results, "forces": np.full((len(atoms), 3), np.nan)}
        label.info["energy"] = results["energy"]
        label.arrays["forces"] = np.array(results["forces"])
        return label

    def _submit(self, executor: Executor, call: Call) -> Future[Answer]:
        if self._has_workers:
            return executor.submit(self._ask_a_worker, call)
        # A new token keeps an executor that caches from taking this for an earlier call.
        arguments = self.source, self._recipe, self._timeout, secrets.token_hex(8)
        return executor.submit(_on_executor, call, *arguments)

    def _ask_a_worker(self, call: Call) -> Answer:
        worker = self._idle.get()
        try:
            return worker.ask(call, self._timeout)
        finally:
            self._idle.put(worker)


def stopped_by(failure: str) -> SimulationError:
    return SimulationError(f"the teacher's call failed: {failure}. Mend it, and go on with --resume.")


def _pickled(source: CalculatorSource) -> bytes:
    try:
        return cloudpickle.dumps(source)
    except Exception as error:  # Pickling fails with every kind of exception.
        advice = "give a function that makes it"
        raise CannotTravel(f"the calculator cannot be sent to another process ({error}); {advice}") from error


class CannotTravel(InputError):
    """A calculator can only be called in the process that has made it."""


def _on_executor(
    call: Call, source: CalculatorSource, recipe: Recipe, timeout: float | None, _: str
) -> Answer:
    if timeout is None:
        return answer(source, call)
    worker = Worker(recipe)
    try:
        return worker.ask(call, timeout)
    finally:
        worker.stop()


def _awaited(call: Call, future: Future[Answer]) -> Answer:
    error = future.exception()
    if error and not isinstance(error, InputError):
        return failed(call, f"the executor raised {error!r}")
    return future.result()
