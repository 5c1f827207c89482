"""CPU threads: how many to use, and a pool for work that releases the GIL."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from threading import Event
from typing import Any, TypeVar

import torch

MAX_THREADS = 1024  # The pool starts only as many as are busy at once.

Task = TypeVar("Task")
Result = TypeVar("Result")

_interruption: ContextVar[Event | None] = ContextVar("interruption", default=None)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One per process, because a forked child inherits none of its parent's threads."""
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="symmforce")


def in_background(work: Callable[..., Result], *arguments: Any) -> Future[Result]:
    return _pool(os.getpid()).submit(work, *arguments)


def in_parallel(
    work: Callable[[Task], Result], tasks: Sequence[Task], cancel: Callable[[], None] = lambda: None
) -> list[Result]:
    """Run `work` on every task at once. The calling thread takes the first task.

    After an error or an interruption, `cancel` is called to end tasks that wait for the first.
    """
    if len(tasks) == 1:
        return [work(tasks[0])]
    others = []
    try:
        for task in tasks[1:]:
            others.append(in_background(work, task))
        return [work(task) for task in tasks[:1]] + [other.result() for other in others]
    except BaseException:
        cancel()
        wait(others)  # They write to arrays that the caller is about to drop.
        raise


def side_by_side(work: Callable[[Task, int], Result], tasks: Sequence[Task], threads: int) -> list[Result]:
    """Run long tasks as `work(task, its threads)`, on this many threads in all.

    A task that fails lets the others finish. After Ctrl-C, each ends at its next `stop_if_interrupted`.
    """
    if threads == 1 or len(tasks) == 1:
        return [work(task, threads) for task in tasks]
    interruption = Event()

    def run(task: Task) -> Result:
        _interruption.set(interruption)
        return work(task, max(1, threads // len(tasks)))

    with torch_threads(1), ThreadPoolExecutor(threads) as pool:
        try:
            futures = [pool.submit(run, task) for task in tasks]
            wait(futures)
        except BaseException:
            interruption.set()
            pool.shutdown(cancel_futures=True)
            raise
    return [future.result() for future in futures]


def stop_if_interrupted() -> None:
    if (interruption := _interruption.get()) and interruption.is_set():
        raise KeyboardInterrupt


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    """Run a block with this many torch threads, or with None as it is set, and put the setting back."""
    before = torch.get_num_threads()
    if count in (None, before):
        yield
        return
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
