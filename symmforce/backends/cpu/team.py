"""Threads that share out the tasks of a job.

Waking a thread takes as long as a task may. So between jobs that come in quick succession, the other threads
wait in compiled code. The caller works too, and waits only for tasks that have been claimed, so a thread that
starts late or never holds nothing up. Tasks are numbered on from one job to the next.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import lru_cache
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from symmforce.backends.cpu.compiler.kernel import Array, Call, Declarations, Work, compiled
from symmforce.backends.cpu.compiler.machine import YIELD
from symmforce.backends.cpu.compiler.tracing import (
    INT64,
    Index,
    Variable,
    builder,
    call,
    constant,
    external,
    flag,
    when,
    while_loop,
)
from symmforce.threads import in_background

MAX_TASKS = 4096  # in one job
PATIENCE = 10_000  # A thread yields PATIENCE times, for a few ms, before it goes to sleep.

# The counters, each on a cache line of its own: the tasks that were claimed, posted and finished.
CLAIMED, POSTED, FINISHED = 0, 8, 16
FIRST_OF_JOB = POSTED + 1  # the number of the present job's first task
IS_HELD = POSTED + 2  # 1 while compiled code posts the jobs, which cannot wake a thread

POST, FINISH, HELP = range(3)  # what `serve` is asked to do, in place of a task's number

Task = tuple[Call, int, int]  # with the start and the stop of its work


class Team:
    """Only the thread that made it may use it."""

    def __init__(self, threads: int) -> None:
        self.tasks = np.zeros((MAX_TASKS, 5), np.int64)  # A row is a kernel and its first four arguments.
        self._counters = np.zeros(FINISHED + 8, np.int64)
        self._others: list[Future | None] = [None] * (threads - 1)
        if self._others:
            self.serve = Call(
                compiled(serve, TeamForm(), np.float32), tasks=self.tasks, counters=self._counters
            )

    def run(self, tasks: Sequence[Task], meanwhile: Callable[[], Any] | None = None) -> None:
        """Do all tasks, in any order. The caller does `meanwhile` first, while the others begin."""
        rows = [(call.kernel.address, call.table_address, *work, k) for k, (call, *work) in enumerate(tasks)]
        if not self._others or not 1 < len(tasks) <= MAX_TASKS:
            if meanwhile:
                meanwhile()
            for (job, *_), (_, *row) in zip(tasks, rows, strict=True):
                job.kernel.run(*row, 0)
            return
        self.tasks[: len(rows)] = rows
        try:
            self.serve.kernel.run(self.serve.table_address, 0, len(rows), POST, 0)
            self._wake(len(tasks) - 1)
            if meanwhile:
                meanwhile()
        finally:  # The tasks write to arrays that the caller may be about to drop.
            self.serve.kernel.run(self.serve.table_address, 0, 0, FINISH, 0)

    def run_posting(self, call: Call) -> None:
        """Run a kernel that posts jobs of its own, through `tasks` and `serve`."""
        try:
            self._counters[IS_HELD] = 1
            self._wake(len(self._others))
            call(0, 0)
        finally:
            self._counters[IS_HELD] = 0

    def _wake(self, count: int) -> None:
        for index, other in enumerate(self._others[:count]):
            if other is None or other.done():
                self._others[index] = in_background(self._help, index + 1)

    def _help(self, thread: int) -> None:
        self.serve.kernel.run(self.serve.table_address, 0, 0, HELP, thread)


def team(threads: int) -> Team:
    return _team(threads, get_ident(), os.getpid())


@lru_cache(64)
def _team(threads: int, owner: int, process: int) -> Team:
    return Team(threads)


class TeamForm(NamedTuple):
    def arguments(self) -> Declarations:
        return {"tasks": Array((MAX_TASKS, 5), integer=np.int64), "counters": Array((0,), integer=np.int64)}


def serve(form: TeamForm, given: Any, work: Work) -> None:
    """The owner posts the first `work.stop` tasks. Then any thread claims and runs them."""
    claimed, posted, finished = (given.counters[index:].parts[0] for index in (CLAIMED, POSTED, FINISHED))

    def read(counter: ir.Value) -> Index:
        return Index(builder().load_atomic(counter, "acquire", 8))

    with when(work.task.equals(POST)):
        given.counters[FIRST_OF_JOB] = first = read(posted)
        builder().store_atomic((first + work.stop).value, posted, "release", 8)
    idle = Variable(0)

    def goes_on() -> ir.Value:
        is_unfinished = builder().and_(work.task.equals(FINISH), read(finished) < read(posted))
        return builder().select(work.task.equals(HELP), idle.value < PATIENCE, is_unfinished)

    for _ in while_loop(goes_on):
        number = read(claimed)
        with builder().if_else(number < read(posted)) as (then, otherwise):
            with then:
                outcome = builder().cmpxchg(claimed, number.value, (number + 1).value, "acq_rel", "acquire")
                with when(builder().extract_value(outcome, 1)):
                    row = given.tasks[number - given.counters[FIRST_OF_JOB]]
                    call(*(row[k] for k in range(5)), work.thread)
                    builder().atomic_rmw("add", finished, INT64(1), "acq_rel")
                    idle.value = constant(0)
            with otherwise:
                external(YIELD, ir.IntType(32))
                idle.value += flag(read(given.counters[IS_HELD:].parts[0]).equals(0))
