from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import AsJson, ModelFile, Overwrite, Page, with_flags
from symmforce.cli.terminal import say_findings
from symmforce.options import ComputeOptions, CrystalOptions, ReadOptions


@with_flags(CrystalOptions, ReadOptions, ComputeOptions)
def properties(
    model: ModelFile,
    crystal: Annotated[Path, typer.Argument(help="A crystal; of several, the last.")],
    as_json: AsJson = False,
    report: Page = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Give a crystal's cell, elastic constants, phonons, thermal properties, vacancies and surfaces."""
    from symmforce.report.crystal import summary
    from symmforce.report.html import is_our_page
    from symmforce.workflows.crystal.run import properties

    page = report or model.with_name(f"{model.stem}.{crystal.stem}.html")
    found = properties(
        model, crystal, page, overwrite=overwrite or (not report and is_our_page(page)), **options
    )
    say_findings(found, summary, page, as_json)
