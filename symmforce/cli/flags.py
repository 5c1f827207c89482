"""Flags made from the declarations in `symmforce.options`."""

import re
from collections.abc import Callable
from dataclasses import Field, fields
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin

import typer

from symmforce.errors import InputError
from symmforce.options.declaring import Counts, Vector, value_type

ModelFile = Annotated[Path, typer.Argument(help="A model from `symmforce train`.")]
BASELINE_HELP = "A cheap calculator to borrow labels from: xtb, sevennet, chgnet, emt or FILE.py:NAME."
DataFiles = Annotated[
    list[Path], typer.Argument(help="Files or folders: extxyz, outputs of DFT codes, and more.")
]
Page = Annotated[Path | None, typer.Option("--report", "-o", help="The HTML page to write.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from the parts that are finished.")]
Correcting = Annotated[
    str | None,
    typer.Option(help="A teacher, a few calls of which correct the result. Name it as in learn."),
]
Temperatures = Annotated[
    list[str] | None,
    typer.Option(
        metavar="K[,K...]", help="Of the thermostat, or in NVE of the start. Several give a run for each."
    ),
]
Swap = Annotated[
    tuple[str, str] | None,
    typer.Option(metavar="A B", help="Elements that trade places by Monte Carlo; more as Cu Ag,Au."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing output.")]


def temperatures_in(texts: list[str] | None) -> float | list[float] | None:
    """The value of `Temperatures`, which is a list only if it has several."""
    for text in texts or ():
        if re.search(r"(^|,)[1-9],\d{3}(,|$)|,0\d|^\d{3,},\d{1,2}$", text):
            advice = (
                "write one without a comma, as 1000 or 298.15, or several with decimal points, as 4.0,300.0"
            )
            raise InputError(f"temperature {text} could be one number or a list of them; {advice}")
    try:
        values = [float(word) for text in texts or () for word in text.split(",")]
    except ValueError:
        raise InputError(f"temperature must be numbers with commas between them, not {texts}") from None
    return values[0] if len(values) == 1 else values or None


def with_flags(*groups: type) -> Callable[[Callable], Callable]:
    """Give a command's `**options` one flag for each field. A flag that is not given arrives as None."""

    def add(command: Callable) -> Callable:
        declared = signature(command)
        own = [
            parameter for parameter in declared.parameters.values() if parameter.kind != Parameter.VAR_KEYWORD
        ]
        flags = [
            _flag(entry)
            for group in groups
            for entry in fields(group)
            if entry.name not in declared.parameters
        ]
        command.__signature__ = declared.replace(parameters=own + flags)  # type: ignore[attr-defined]
        command.__annotations__ |= {flag.name: flag.annotation for flag in flags}
        return command

    return add


def _flag(entry: Field) -> Parameter:
    kind, text = value_type(entry), entry.metadata["help"]
    choices = "|".join(get_args(kind)) if get_origin(kind) is Literal else None
    if entry.default is not None:
        text += f"  [default: {entry.default}]"
    metavar = {Vector: "X Y Z", Counts: "A B C", dict: "NAME=VALUE"}.get(kind, choices)
    option = typer.Option(help=text, metavar=metavar, show_default=False)
    kind = str if choices else list[str] if kind is dict else kind
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return Parameter(entry.name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
