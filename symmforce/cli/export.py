from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import ModelFile, Overwrite, with_flags
from symmforce.cli.terminal import say
from symmforce.options.compute import ExportOptions


@with_flags(ExportOptions)
def export(
    model: ModelFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file for LAMMPS.")] = Path(
        "model.lammps"
    ),
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Write a model for LAMMPS's `pair_style mliap unified`, and print the input lines that use it."""
    from symmforce.interfaces.lammps_export import export

    say(export(model, output, overwrite, **options))
