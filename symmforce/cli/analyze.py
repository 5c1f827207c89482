from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import AsJson, Overwrite, Page, temperatures_in, with_flags
from symmforce.cli.terminal import run_with_page
from symmforce.options.analysis import AnalysisOptions


@with_flags(AnalysisOptions)
def analyze(
    runs: Annotated[
        list[Path], typer.Argument(help="Trajectories: extxyz, a LAMMPS dump, XDATCAR, .traj or CP2K's.")
    ],
    temperature: Annotated[
        list[str] | None, typer.Option(metavar="K[,K...]", help="Of each run, if its frames do not show it.")
    ] = None,
    as_json: AsJson = False,
    report: Page = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Give a run's density, structure, transport and spectra, or several runs' activation energy."""
    from symmforce.workflows.analyze.run import analyze

    name = f"{runs[0].stem}.analysis" if len(runs) == 1 else f"{runs[0].stem.rsplit('-', 1)[0]}.arrhenius"
    default = runs[0].with_name(f"{name}.html")
    run_with_page(
        partial(analyze, runs, temperature=temperatures_in(temperature), **options),
        report,
        default,
        overwrite,
        as_json,
    )
