"""Machine-learning force fields on fused symmetry-function kernels.

Public names are imported on first use, so that `symmforce --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from symmforce.errors import (
    DataWarning,
    InputError,
    Queued,
    SimulationError,
    UncertaintyError,
    UncertaintyWarning,
)

if TYPE_CHECKING:
    from symmforce.data.reading import read as read
    from symmforce.g1 import G1Layer as G1Layer
    from symmforce.interfaces.calculator import SymmForceCalculator as SymmForceCalculator
    from symmforce.potential import Potential as Potential
    from symmforce.potential import load as load
    from symmforce.workflows.analyze.run import analyze as analyze
    from symmforce.workflows.barrier.run import barrier as barrier
    from symmforce.workflows.build.run import build as build
    from symmforce.workflows.conductivity.run import conductivity as conductivity
    from symmforce.workflows.learn.run import learn as learn
    from symmforce.workflows.md.run import md as md
    from symmforce.workflows.melt.run import melt as melt
    from symmforce.workflows.properties.run import properties as properties
    from symmforce.workflows.relax import relax as relax
    from symmforce.workflows.select import select as select
    from symmforce.workflows.train import train as train

__version__ = "0.1.0"

_MODULES = {
    "G1Layer": "g1",
    "Potential": "potential",
    "SymmForceCalculator": "interfaces.calculator",
    "analyze": "workflows.analyze.run",
    "barrier": "workflows.barrier.run",
    "build": "workflows.build.run",
    "conductivity": "workflows.conductivity.run",
    "learn": "workflows.learn.run",
    "load": "potential",
    "md": "workflows.md.run",
    "melt": "workflows.melt.run",
    "properties": "workflows.properties.run",
    "read": "data.reading",
    "relax": "workflows.relax",
    "select": "workflows.select",
    "train": "workflows.train",
}
__all__ = ["DataWarning", "InputError", "Queued", "SimulationError", "UncertaintyError", "UncertaintyWarning"]
__all__ += list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'symmforce' has no attribute {name!r}")
    return getattr(import_module(f"symmforce.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
