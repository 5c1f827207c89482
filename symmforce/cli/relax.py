from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import DataFiles, ModelFile, Overwrite, with_flags
from symmforce.cli.terminal import say
from symmforce.options.compute import ComputeOptions
from symmforce.options.dynamics import GuardOptions
from symmforce.options.reading import ReadOptions
from symmforce.options.relaxation import RelaxOptions


@with_flags(RelaxOptions, GuardOptions, ReadOptions, ComputeOptions)
def relax(
    model: ModelFile,
    files: DataFiles,
    output: Annotated[Path, typer.Option("--output", "-o", help="The extxyz file to write.")],
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Relax every frame to its nearest minimum, many at once."""
    from symmforce.cli.progress import showing_fraction
    from symmforce.workflows.relax import relax

    with showing_fraction("relaxed") as progress:
        frames = relax(model, files, output, overwrite=overwrite, progress=progress, **options)
    converged = sum(atoms.info["converged"] for atoms in frames)
    say(f"Wrote {len(frames)} frames to {output}, of which {converged} converged")
    if all(atoms.info["outside_data"] for atoms in frames):
        raise typer.Exit(1)
