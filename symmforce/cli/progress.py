"""Showing how training goes: a bar on a terminal, and plain lines elsewhere."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn
from rich.progress import Progress as Bar

from symmforce.cli.terminal import say
from symmforce.training.history import Progress


@contextmanager
def showing_progress() -> Iterator[Callable[[Progress], None]]:
    if not sys.stderr.isatty():
        yield _Lines()
        return
    columns = BarColumn(bar_width=None), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    with Bar(*columns, console=Console(stderr=True), refresh_per_second=2, transient=True) as bar:
        task = bar.add_task("preparing", total=1)
        yield lambda progress: bar.update(task, completed=progress.fraction, description=_describe(progress))


class _Lines:
    """A line for a validation, whenever another twentieth of the run or a minute has passed."""

    def __init__(self) -> None:
        self.shown: Progress | None = None

    def __call__(self, progress: Progress) -> None:
        last = self.shown
        if last is None or (
            progress.latest is not last.latest
            and (
                int(20 * progress.fraction) > int(20 * last.fraction) or progress.seconds > last.seconds + 60
            )
            and progress.latest.seconds == progress.seconds
        ):
            self.shown = progress
            say(
                f"{progress.fraction:4.0%}  epoch {progress.latest.epoch:.0f}  {_describe(progress)}",
                sys.stderr,
            )


def _describe(progress: Progress) -> str:
    record = progress.latest
    errors = (
        ("E", record.energy_rmse, "meV/atom"),
        ("F", record.forces_rmse, "meV/Å"),
        ("S", record.stress_rmse, "GPa"),
    )
    shown = " ".join(f"{name} {value:.3g} {unit}" for name, value, unit in errors if value is not None)
    return f"{timedelta(seconds=round(progress.seconds_left or 0))} left  valid {shown}"
