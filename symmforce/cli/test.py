import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import AsJson, DataFiles, ModelFile, Overwrite, with_flags
from symmforce.cli.terminal import say, say_errors, say_json
from symmforce.options.compute import ComputeOptions
from symmforce.options.reading import DataOptions


@with_flags(DataOptions, ComputeOptions)
def test(
    model: ModelFile,
    files: DataFiles,
    as_json: AsJson = False,
    report: Annotated[Path | None, typer.Option(help="An HTML page of errors and plots to write.")] = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Show a model's errors on labelled frames."""
    from symmforce.data.reading import describe_keys
    from symmforce.workflows.test import score

    frames, errors = score(model, files, report, overwrite, **options)
    for line in describe_keys(frames):
        say(line, sys.stderr)
    if as_json:
        say_json(errors)
    else:
        say_errors({"test": errors})
