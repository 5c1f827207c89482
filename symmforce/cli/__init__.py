"""The command line. Commands import torch only when they run, so that `--help` answers at once."""

import gc
import signal
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from io import TextIOWrapper
from itertools import chain
from types import FrameType
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from symmforce import __version__
from symmforce.cli import (
    analyze,
    barrier,
    build,
    conductivity,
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

# The kernels' compiler makes millions of objects and little garbage, so the collector waits for this many.
NEW_OBJECTS = 50_000

COMMANDS = {
    "Make a model": (train.train, learn.learn, select.select),
    "Check it": (inspect.inspect, test.test, predict.predict, selftest.selftest),
    "Simulate": (build.build, md.md, analyze.analyze, relax.relax, export.export),
    "Get a number": (properties.properties, barrier.barrier, melt.melt, conductivity.conductivity),
}


class Grouped(TyperGroup):
    """Its help lists the commands by what they are for."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for purpose, functions in COMMANDS.items():
            with formatter.section(purpose):
                formatter.write_dl(
                    [(each.__name__, str(each.__doc__).split("\n\n")[0]) for each in functions]
                )


app = typer.Typer(
    cls=Grouped,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _after_imports(command: Callable) -> Callable:
    """Keep the garbage collector off the objects of torch and ASE, which saves a fifth of a start."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        if "torch" not in sys.modules:
            gc.disable()
            import_module("symmforce.potential")
            import_module("symmforce.data.reading")
            gc.freeze()
            gc.set_threshold(NEW_OBJECTS)
            gc.enable()
        command(**arguments)

    return run


for command in chain(*COMMANDS.values()):
    app.command()(command if command is inspect.inspect else _after_imports(command))  # That needs no torch.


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
