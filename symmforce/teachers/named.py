"""The calculators that go by a name, and those that an input file stands for."""

import re
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from symmforce.data.formats.text import read_text
from symmforce.errors import InputError
from symmforce.teachers.codes.cp2k import Cp2k
from symmforce.teachers.codes.espresso import Espresso
from symmforce.teachers.codes.gpaw import Gpaw
from symmforce.teachers.codes.pyscf import Pyscf
from symmforce.teachers.codes.template import Template
from symmforce.teachers.codes.vasp import Vasp

# An input file is of the first code whose pattern it has.
TEMPLATES: dict[str, type[Template]] = {
    r"(?im)^\s*&FORCE_EVAL": Cp2k,
    r"(?im)^\s*&SYSTEM": Espresso,
    r"(?im)(^|;)\s*(ENCUT|PREC|ISMEAR|EDIFF|ALGO|GGA|IBRION|ISPIN|SYSTEM)\s*=": Vasp,
}


class Named(NamedTuple):
    package: str
    credit: str  # what it is, with its licence
    make: Callable[..., Any]  # It takes the user's settings.


def _xtb(**settings: Any) -> Any:
    from tblite.ase import TBLite

    settings.setdefault("verbosity", 0)
    return TBLite(**settings)


def _sevennet(model: str, **settings: Any) -> Any:
    from sevenn.calculator import SevenNetCalculator

    settings.setdefault("device", "cpu")
    with warnings.catch_warnings(action="ignore"):  # It advises accelerators that a CPU cannot use.
        return SevenNetCalculator(model, **settings)


def _chgnet() -> Any:
    from chgnet.model import CHGNet, CHGNetCalculator

    return CHGNetCalculator(CHGNet.load(use_device="cpu", verbose=False), use_device="cpu")


def _emt(**settings: Any) -> Any:
    from ase.calculators.emt import EMT

    return EMT(**settings)


NAMED = {
    "gpaw": Named("gpaw", "GPAW, under the GPL 3.0 or later", Gpaw),
    "pyscf": Named("pyscf", "PySCF, under the Apache licence 2.0", Pyscf),
    "xtb": Named("tblite", "GFN2-xTB from tblite, under the LGPL 3.0 or later", _xtb),
    "sevennet": Named(
        "sevenn", "the model 7net-0 of SevenNet, under the MIT licence", partial(_sevennet, "7net-0")
    ),
    "sevennet-l3i5": Named(
        "sevenn",
        "the model 7net-l3i5 of SevenNet, under the MIT licence in its wheel, and elsewhere the GPL 3.0",
        partial(_sevennet, "7net-l3i5"),
    ),
    "chgnet": Named("chgnet", "CHGNet, under a modified BSD licence", _chgnet),
    "emt": Named("ase", "ASE's effective medium theory, under the LGPL 2.1 or later", _emt),
}


def named_calculator(name: str) -> Callable[..., Any]:
    """Return the function that makes it, or refuse it with the command that installs it."""
    if not find_spec(package := NAMED[name].package):
        raise InputError(f"the calculator {name} is not installed; run: pip install {package}")
    return NAMED[name].make


def template_calculator(path: Path, command: str | None) -> Callable[..., Any]:
    """Return the function that makes the calculator which runs a DFT code on this input file."""
    text = read_text(str(path))
    for pattern, code in TEMPLATES.items():
        if re.search(pattern, text):
            return partial(code, path, command)
    raise InputError(
        f"{path}: is no input of pw.x, VASP or CP2K; name a Python file's calculator as FILE.py:NAME"
    )
