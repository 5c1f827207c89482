from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import AsJson, Correcting, ModelFile, Overwrite, Page, Resume, with_flags
from symmforce.cli.terminal import run_with_page
from symmforce.options.relaxation import BARRIER_GROUPS


@with_flags(*BARRIER_GROUPS)
def barrier(
    model: ModelFile,
    structures: Annotated[
        list[Path], typer.Argument(help="The two ends, with any images between them; or one file with all.")
    ],
    calculator: Correcting = None,
    as_json: AsJson = False,
    report: Page = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Give the path between two states, its barrier or its free energy, and its rate."""
    from symmforce.runs.journal import own_page
    from symmforce.workflows.barrier.run import barrier

    ends = "-".join(path.stem for path in structures[:: max(1, len(structures) - 1)])
    default = own_page(model.with_name(f"{model.stem}.{ends}.barrier.html"), structures, resume)
    work = partial(barrier, model, structures, None, calculator=calculator, resume=resume, **options)
    run_with_page(work, report, default, overwrite, as_json)
