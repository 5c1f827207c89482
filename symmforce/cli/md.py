from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import ModelFile, Overwrite, Swap, Temperatures, temperatures_in, with_flags
from symmforce.cli.terminal import say
from symmforce.options.compute import ComputeOptions
from symmforce.options.dynamics import (
    BiasOptions,
    DynamicsOptions,
    FieldOptions,
    GuardOptions,
    PrecisionOptions,
)
from symmforce.options.reading import ReadOptions


@with_flags(
    DynamicsOptions, BiasOptions, PrecisionOptions, FieldOptions, GuardOptions, ReadOptions, ComputeOptions
)
def md(
    model: ModelFile,
    start: Annotated[Path, typer.Argument(help="A structure; of several, the last.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The extxyz trajectory to write.")],
    temperature: Temperatures = None,
    swap: Swap = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the output's last frame.")] = False,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Run molecular dynamics, in NVE, NVT or NPT."""
    from symmforce.cli.progress import showing_dynamics
    from symmforce.workflows.md.run import md, output_at

    options |= {"temperature": (temperatures := temperatures_in(temperature)), "swap": swap}
    with showing_dynamics() as progress:
        md(model, start, output, resume=resume, overwrite=overwrite, progress=progress, **options)
    written = (
        [output_at(output, each) for each in temperatures] if isinstance(temperatures, list) else [output]
    )
    say(f"Wrote {', '.join(map(str, written))}")
