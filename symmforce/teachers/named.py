"""The calculators that go by a name. Each but EMT comes with the package's extra of that name."""

import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

from symmforce.errors import InputError


class Named(NamedTuple):
    package: str
    credit: str  # what it is, with its licence
    make: Callable[[], Any]


def _xtb() -> Any:
    from tblite.ase import TBLite

    return TBLite(verbosity=0)


def _sevennet() -> Any:
    from sevenn.calculator import SevenNetCalculator

    with warnings.catch_warnings(action="ignore"):  # It advises accelerators that a CPU cannot use.
        return SevenNetCalculator("7net-0", device="cpu")


def _chgnet() -> Any:
    from chgnet.model import CHGNet, CHGNetCalculator

    return CHGNetCalculator(CHGNet.load(use_device="cpu", verbose=False), use_device="cpu")


def _emt() -> Any:
    from ase.calculators.emt import EMT

    return EMT()


NAMED = {
    "xtb": Named("tblite", "GFN2-xTB from tblite, under the LGPL 3.0 or later", _xtb),
    "sevennet": Named("sevenn", "the model 7net-0 of SevenNet, under the MIT licence", _sevennet),
    "chgnet": Named("chgnet", "CHGNet, under a modified BSD licence", _chgnet),
    "emt": Named("ase", "ASE's effective medium theory, under the LGPL 2.1 or later", _emt),
}


def named_calculator(name: str) -> Callable[[], Any]:
    """The function that makes it, or a refusal with the command that installs it."""
    if not find_spec(package := NAMED[name].package):
        raise InputError(f"the calculator {name} is not installed; run: pip install {package}")
    return NAMED[name].make
