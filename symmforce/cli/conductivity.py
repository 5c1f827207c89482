from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import AsJson, ModelFile, Overwrite, Page, Resume, temperatures_in, with_flags
from symmforce.cli.terminal import run_with_page
from symmforce.options.conductivity import CONDUCTIVITY_GROUPS


@with_flags(*CONDUCTIVITY_GROUPS)
def conductivity(
    model: ModelFile,
    structure: Annotated[Path, typer.Argument(help="A crystal, a glass or a liquid; of several, the last.")],
    temperature: Annotated[
        list[str] | None, typer.Option(metavar="K[,K...]", help="One or several.  [default: 300]")
    ] = None,
    as_json: AsJson = False,
    report: Page = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Give the thermal conductivity of a crystal, a glass or a liquid."""
    from symmforce.runs.journal import own_page
    from symmforce.workflows.conductivity.run import conductivity

    name = f"{model.stem}.{structure.stem}.conductivity.html"
    default = own_page(model.with_name(name), [structure], resume)
    options["temperature"] = temperatures_in(temperature)
    work = partial(conductivity, model, structure, resume=resume, **options)
    run_with_page(work, report, default, overwrite, as_json)
