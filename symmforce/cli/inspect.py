from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import AsJson, with_flags
from symmforce.cli.terminal import say, say_errors, say_json, say_table
from symmforce.errors import InputError
from symmforce.files import is_safetensors
from symmforce.options.declaring import choose
from symmforce.options.reading import DataOptions
from symmforce.options.training import ModelOptions

SHOWN = 10  # entries of a long list; --json has them all


@with_flags(DataOptions)
def inspect(
    files: Annotated[list[Path], typer.Argument(help="Data files, or one model.")],
    as_json: AsJson = False,
    cutoff: Annotated[
        float | None, typer.Option(help="For counting neighbours. Default: as in training.")
    ] = None,
    **options: Any,
) -> None:
    """Describe a data set or a model."""
    if any(map(is_safetensors, files)):
        if len(files) > 1:
            raise InputError("inspect takes data files or one model, not both")
        from symmforce.potential import load

        description = load(files[0]).summary()
    else:
        from symmforce.data.checks.summary import summarize
        from symmforce.data.reading import load_frames
        from symmforce.results import as_plain

        frames = load_frames(files, choose(DataOptions, options))
        description = as_plain(summarize(frames, choose(ModelOptions, {"cutoff": cutoff}).cutoff))
    if as_json:
        say_json(description)
        return
    errors = description.pop("errors", None)
    say_table([row for name, value in description.items() for row in _rows(name.replace("_", " "), value)])
    if errors:
        say("")
        say_errors(errors)


def _rows(name: str, value: Any) -> list[list[str]]:
    """One row for a plain entry, and one for each member of a nested entry."""
    if isinstance(value, Mapping) and any(isinstance(member, Mapping | list) for member in value.values()):
        lines = [f"{key}: {_text(member)}" for key, member in value.items()]
    elif isinstance(value, list) and value and not isinstance(value[0], str):
        lines = [_text(member) for member in value[:SHOWN]]
        if len(value) > SHOWN:
            lines.append(f"and {len(value) - SHOWN} more")
    else:
        lines = [_text(value)]
    return [["" if index else name, line] for index, line in enumerate(lines)]


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return (
            ", ".join(f"{key} {_text(member)}" for key, member in value.items() if member is not None)
            or "none"
        )
    if isinstance(value, list):
        return "; ".join(map(_text, value)) or "none"
    return f"{value:.5g}" if isinstance(value, float) else str(value)
