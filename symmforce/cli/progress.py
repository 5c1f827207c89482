"""Showing how a long job goes: a bar on a terminal, and plain lines elsewhere."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from symmforce.cli.terminal import is_silent_process, say
from symmforce.labels import LABELS

if TYPE_CHECKING:
    from symmforce.dynamics.simulate import DynamicsProgress
    from symmforce.training.history import TrainingProgress
    from symmforce.workflows.learn.loop import LearningProgress


@contextmanager
def showing_training() -> Iterator[Callable[["TrainingProgress"], None]]:
    def report(progress: "TrainingProgress") -> None:
        record = progress.latest
        shown = " ".join(
            f"{name[0].upper()} {rmse:.3g} {label.error_unit}"
            for name, label in LABELS.items()
            if (rmse := record.rmse(name)) is not None
        )
        left = timedelta(seconds=round(progress.seconds_left or 0))
        text = f"epoch {record.epoch:.0f}  {left} left  valid {shown}"
        show(progress.fraction, text, record.seconds == progress.seconds)

    with _showing() as show:
        yield report


@contextmanager
def showing_dynamics() -> Iterator[Callable[["DynamicsProgress"], None]]:
    def report(progress: "DynamicsProgress") -> None:
        now = progress.latest
        text = f"{now.time_fs / 1000:.3f} ps  {now.temperature_K:.0f} K  total {now.total_eV:.4f} eV"
        show(progress.fraction, f"{text}  {progress.ns_per_day:,.3f} ns/day", True)

    with _showing() as show:
        yield report


@contextmanager
def showing_learning() -> Iterator[Callable[["LearningProgress"], None]]:
    def report(progress: "LearningProgress") -> None:
        text = f"{progress.labels} labels"
        if progress.error is not None:
            text += f"  last error {progress.error:.3g} eV/Å, tolerance {progress.tolerance:.3g}"
        if progress.simulated_fs is not None:
            text += f"  {progress.simulated_fs / 1000:.3f} ps"
        if progress.teacher_seconds >= 1:
            text += f"  teacher {timedelta(seconds=round(progress.teacher_seconds))}"
            if progress.teacher_seconds_left is not None:
                text += f", about {timedelta(seconds=round(progress.teacher_seconds_left))} left"
        text += f"  to come: {progress.remaining}"
        show(progress.fraction, text, True)

    with _showing() as show:
        yield report


@contextmanager
def showing_fraction(text: str) -> Iterator[Callable[[float], None]]:
    with _showing() as show:
        yield lambda fraction: show(fraction, text, True)


@contextmanager
def _showing() -> Iterator[Callable[[float, str, bool], None]]:
    """Yields a function of the fraction done, a text, and whether that text has new figures."""
    if is_silent_process() or not sys.stderr.isatty():
        yield _Lines()
        return
    columns = BarColumn(bar_width=None), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2, transient=True) as bar:
        task = bar.add_task("preparing", total=1)
        yield lambda fraction, text, _: bar.update(task, completed=fraction, description=text)


class _Lines:
    """It prints the first line, and then one for each twentieth of the job, or at least each minute."""

    def __init__(self) -> None:
        self.twentieth, self.due = -1, 0.0

    def __call__(self, fraction: float, text: str, is_new: bool) -> None:
        if self.twentieth < 0 or (is_new and (int(20 * fraction) > self.twentieth or monotonic() > self.due)):
            self.twentieth = int(20 * fraction)
            self.due = monotonic() + 60
            say(f"{fraction:4.0%}  {text}", sys.stderr)
