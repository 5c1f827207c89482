"""Machine-learning force fields on fused symmetry-function kernels.

Public names are imported on first use, so that `symmforce --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from symmforce.errors import DataWarning, InputError, SimulationError, UncertaintyError, UncertaintyWarning

if TYPE_CHECKING:
    from symmforce.data.reading import read
    from symmforce.dynamics.run import md
    from symmforce.g1 import G1Layer
    from symmforce.interfaces.calculator import SymmForceCalculator
    from symmforce.potential import Potential, load
    from symmforce.workflows.analyze.run import analyze
    from symmforce.workflows.learn.run import learn
    from symmforce.workflows.properties.run import properties
    from symmforce.workflows.relax import relax
    from symmforce.workflows.select import select
    from symmforce.workflows.train import train

__version__ = "0.1.0"
__all__ = [
    "DataWarning",
    "G1Layer",
    "InputError",
    "Potential",
    "SimulationError",
    "SymmForceCalculator",
    "UncertaintyError",
    "UncertaintyWarning",
    "analyze",
    "learn",
    "load",
    "md",
    "properties",
    "read",
    "relax",
    "select",
    "train",
]

_MODULES = {
    "G1Layer": "g1",
    "Potential": "potential",
    "SymmForceCalculator": "interfaces.calculator",
    "analyze": "workflows.analyze.run",
    "learn": "workflows.learn.run",
    "load": "potential",
    "md": "dynamics.run",
    "properties": "workflows.properties.run",
    "read": "data.reading",
    "relax": "workflows.relax",
    "select": "workflows.select",
    "train": "workflows.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'symmforce' has no attribute {name!r}")
    return getattr(import_module(f"symmforce.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
