from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import Overwrite, with_flags
from symmforce.cli.terminal import say
from symmforce.errors import InputError
from symmforce.options.compute import ExportOptions


@with_flags(ExportOptions)
def export(
    model: Annotated[Path | None, typer.Argument(help="A model from `symmforce train`.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="[default: model.so, or symmforceplugin.so]")
    ] = None,
    twin: Annotated[
        Path | None, typer.Option(help="The twin that `md` wrote beside a trajectory, for run_style respa.")
    ] = None,
    plugin: Annotated[
        bool, typer.Option("--plugin", help="In place of a model, write LAMMPS's pair style.")
    ] = False,
    lammps_source: Annotated[
        Path | None, typer.Option(help="The folder of LAMMPS's pair.h, to build the plugin with.")
    ] = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Write a model as a library for LAMMPS, C or Fortran, and print the lines of LAMMPS's input."""
    from symmforce.interfaces.lammps.script import PLUGIN
    from symmforce.workflows.export import export, export_plugin

    if plugin == bool(model) or (lammps_source and not plugin) or (twin and plugin):
        raise InputError("export takes a model, or else --plugin with --lammps-source")
    if model:
        say(export(model, output or "model.so", overwrite, twin, **options))
        return
    say(f"Wrote {', '.join(map(str, export_plugin(output or PLUGIN, lammps_source, overwrite)))}")
    if not lammps_source:
        say("Put them into LAMMPS's src/ and build it, or give --lammps-source for a plugin.")
