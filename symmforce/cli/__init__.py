"""The command line. Commands import torch only when they run, so that `--help` answers at once."""

import signal
import sys
from io import TextIOWrapper
from types import FrameType
from typing import Annotated

import typer

from symmforce import __version__
from symmforce.cli import (
    analyze,
    barrier,
    export,
    inspect,
    learn,
    md,
    melt,
    predict,
    properties,
    relax,
    select,
    selftest,
    test,
    train,
)
from symmforce.cli.terminal import say, showing_messages
from symmforce.errors import InputError, LostProcessError, SimulationError

app = typer.Typer(
    no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
)
for command in (
    train.train,
    learn.learn,
    test.test,
    predict.predict,
    md.md,
    analyze.analyze,
    relax.relax,
    properties.properties,
    barrier.barrier,
    melt.melt,
    select.select,
    export.export,
    inspect.inspect,
    selftest.selftest,
):
    app.command()(command)


@app.callback(invoke_without_command=True)
def about(version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False) -> None:
    """Fit a machine-learning force field to DFT frames, and use it."""
    if version:
        say(f"symmforce {__version__}")
        raise typer.Exit


def main() -> None:
    """Exits with 2 on bad input, with 1 if a run fails, and with 128 + the signal's number when stopped."""
    stopped_by = []

    def stop(number: int, frame: FrameType | None) -> None:
        stopped_by.append(number)
        if len(stopped_by) == 1:  # a second signal must not cut short the saving that the first began
            raise KeyboardInterrupt

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):  # Windows's code pages lack letters such as ε.
            stream.reconfigure(errors="replace")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    try:
        with showing_messages():
            app(prog_name="symmforce")
    except (InputError, SimulationError, LostProcessError) as error:
        say(f"Error: {error}", sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        if stopped_by:
            sys.exit(128 + stopped_by[0])
