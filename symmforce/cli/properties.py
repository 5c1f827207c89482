from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import AsJson, ModelFile, Overwrite, Page, Resume, with_flags
from symmforce.cli.terminal import run_with_page
from symmforce.options.relaxation import PROPERTIES_GROUPS


@with_flags(*PROPERTIES_GROUPS)
def properties(
    model: ModelFile,
    structure: Annotated[Path, typer.Argument(help="A crystal or a molecule; of several, the last.")],
    as_json: AsJson = False,
    report: Page = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Give a crystal's elastic constants, phonons and defects, or a molecule's conformers and spectrum."""
    from symmforce.runs.journal import own_page
    from symmforce.workflows.properties.run import properties

    default = own_page(model.with_name(f"{model.stem}.{structure.stem}.html"), [structure], resume)
    work = partial(properties, model, structure, resume=resume, **options)
    run_with_page(work, report, default, overwrite, as_json)
