from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import ModelFile, Overwrite, with_flags
from symmforce.cli.terminal import say
from symmforce.options.compute import ComputeOptions
from symmforce.options.dynamics import DielectricOptions
from symmforce.options.reading import DataOptions


@with_flags(DielectricOptions, DataOptions, ComputeOptions)
def predict(
    model: ModelFile,
    file: Annotated[Path, typer.Argument(help="Structures, with or without labels.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The extxyz file to write.")],
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Copy structures, with the model's results added.

    The results are symmforce_energy, _energies, _forces, _stress and _uncertainty, in eV and Å.
    """
    from symmforce.workflows.predict import predict

    say(f"Wrote {predict(model, file, output, overwrite, **options)} frames to {output}")
