import sys
from typing import Any

from symmforce.cli.flags import AsJson, DataFiles, ModelFile, with_flags
from symmforce.cli.terminal import say, say_errors, say_json
from symmforce.options import ComputeOptions, DataOptions


@with_flags(DataOptions, ComputeOptions)
def test(model: ModelFile, files: DataFiles, as_json: AsJson = False, **options: Any) -> None:
    """Show a model's errors on labelled frames."""
    from symmforce.data.frames import describe_keys
    from symmforce.simulation.apply import score

    frames, errors = score(model, files, **options)
    for line in describe_keys(frames):
        say(line, sys.stderr)
    if as_json:
        say_json(errors)
    else:
        say_errors({"test": errors})
