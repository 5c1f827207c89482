from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import AsJson, Overwrite, Page, with_flags
from symmforce.cli.terminal import run_with_page
from symmforce.options.analysis import AnalysisOptions


@with_flags(AnalysisOptions)
def analyze(
    run: Annotated[
        Path, typer.Argument(help="A trajectory: extxyz, a LAMMPS dump, XDATCAR, .traj or CP2K's.")
    ],
    as_json: AsJson = False,
    report: Page = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Give a simulation's density, structure, diffusion, spectra and transport, with error bars."""
    from symmforce.workflows.analyze.run import analyze

    default = run.with_name(f"{run.stem}.analysis.html")
    run_with_page(partial(analyze, run, **options), report, default, overwrite, as_json)
