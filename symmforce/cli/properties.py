from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import AsJson, ModelFile, Overwrite, Page, with_flags
from symmforce.cli.terminal import run_with_page
from symmforce.options.compute import ComputeOptions
from symmforce.options.reading import ReadOptions
from symmforce.options.relaxation import CrystalOptions, MoleculeOptions


@with_flags(CrystalOptions, MoleculeOptions, ReadOptions, ComputeOptions)
def properties(
    model: ModelFile,
    structure: Annotated[Path, typer.Argument(help="A crystal or a molecule; of several, the last.")],
    as_json: AsJson = False,
    report: Page = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Give a crystal's elastic constants, phonons and defects, or a molecule's conformers and spectrum."""
    from symmforce.workflows.properties.run import properties

    default = model.with_name(f"{model.stem}.{structure.stem}.html")
    run_with_page(partial(properties, model, structure, **options), report, default, overwrite, as_json)
