from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import AsJson, ModelFile, Overwrite, Page, with_flags
from symmforce.cli.terminal import run_with_page
from symmforce.options.compute import ComputeOptions
from symmforce.options.reading import ReadOptions
from symmforce.options.relaxation import CrystalOptions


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
    from symmforce.workflows.properties.run import properties

    default = model.with_name(f"{model.stem}.{crystal.stem}.html")
    run_with_page(partial(properties, model, crystal, **options), report, default, overwrite, as_json)
