from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import ModelFile, Overwrite, with_flags
from symmforce.cli.terminal import say
from symmforce.options.compute import ComputeOptions
from symmforce.options.dynamics import DynamicsOptions, FieldOptions, GuardOptions
from symmforce.options.reading import ReadOptions


@with_flags(DynamicsOptions, FieldOptions, GuardOptions, ReadOptions, ComputeOptions)
def md(
    model: ModelFile,
    start: Annotated[Path, typer.Argument(help="A structure; of several, the last.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The extxyz trajectory to write.")],
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the output's last frame.")] = False,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Run molecular dynamics, in NVE, NVT or NPT."""
    from symmforce.cli.progress import showing_dynamics
    from symmforce.dynamics import run

    with showing_dynamics() as progress:
        run.md(model, start, output, resume=resume, overwrite=overwrite, progress=progress, **options)
    say(f"Wrote {output}")
