from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import AsJson, Correcting, ModelFile, Overwrite, Page, Resume, with_flags
from symmforce.cli.terminal import run_with_page
from symmforce.options.melting import MELT_GROUPS


@with_flags(*MELT_GROUPS)
def melt(
    model: ModelFile,
    crystal: Annotated[Path, typer.Argument(help="A crystal; of several, the last.")],
    calculator: Correcting = None,
    as_json: AsJson = False,
    report: Page = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Give a crystal's melting point, its latent heat and the free energies."""
    from symmforce.runs.journal import own_page
    from symmforce.workflows.melt.run import melt

    default = own_page(model.with_name(f"{model.stem}.{crystal.stem}.melt.html"), [crystal], resume)
    work = partial(melt, model, crystal, calculator=calculator, resume=resume, **options)
    run_with_page(work, report, default, overwrite, as_json)
