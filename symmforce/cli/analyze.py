from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import AsJson, Overwrite, Page, with_flags
from symmforce.cli.terminal import say_findings
from symmforce.options import AnalysisOptions


@with_flags(AnalysisOptions)
def analyze(
    run: Annotated[Path, typer.Argument(help="An extxyz trajectory, with its logs beside it.")],
    as_json: AsJson = False,
    report: Page = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Give a simulation's density, structure, diffusion, spectra and transport, with error bars."""
    from symmforce.report.analysis import summary
    from symmforce.report.html import is_our_page
    from symmforce.workflows.analysis.run import analyze

    page = report or run.with_name(f"{run.stem}.analysis.html")
    found = analyze(run, page, overwrite=overwrite or (not report and is_our_page(page)), **options)
    say_findings(found, summary, page, as_json)
