from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import ModelFile, Overwrite, with_flags
from symmforce.cli.terminal import say
from symmforce.options.compute import ComputeOptions
from symmforce.options.learning import SelectOptions
from symmforce.options.reading import ReadOptions


@with_flags(ReadOptions, ComputeOptions)
def select(
    model: ModelFile,
    pool: Annotated[list[Path], typer.Argument(help="Structures to pick from, such as a trajectory.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The extxyz file to write.")],
    count: Annotated[int, typer.Option("--count", "-n", help="Frames to pick.")] = SelectOptions.count,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Pick frames to label: uncertain ones that are unlike each other, the most valuable first."""
    from symmforce.workflows.select import select

    say(f"Wrote {len(select(model, pool, count, output, overwrite, **options))} frames to {output}")
