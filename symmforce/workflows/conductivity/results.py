"""What `conductivity` finds. Values are in W/(m·K), and tensors in the axes of the given structure."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from symmforce.options.conductivity import Method
from symmforce.results import Estimate, Figure, Prediction, Result, Shown, declared_figures, optional

UNIT = "W/(m·K)"
COMPONENTS = {"xx": (0, 0), "yy": (1, 1), "zz": (2, 2), "yz": (1, 2), "xz": (0, 2), "xy": (0, 1)}
SAME = 1e-3  # Components that differ by less than this share of the mean are shown as one.


@dataclass(frozen=True)
class Trial:
    """One calculation on the way to the answer. Phonons have a `mesh`, and dynamics has a `drive`."""

    atoms: int
    value: float
    mesh: list[int] | None = optional()
    drive: float | None = optional()  # 1/Å
    error: float | None = optional()
    time_ps: float | None = optional()


@dataclass(frozen=True)
class Shares:
    """The share of the conductivity that the vibrations up to each frequency carry."""

    frequencies: np.ndarray  # THz
    cumulative: np.ndarray


@dataclass(frozen=True, kw_only=True)
class ThermalConductivity(Prediction):
    """The `value` is the mean of the tensor's diagonal."""

    temperature: float
    tensor: np.ndarray  # (3, 3)
    tensor_error: np.ndarray
    method: Method
    reason: str  # for the method, as a sentence
    density: float  # g/cm³
    relaxation_time_value: Annotated[Estimate | None, Shown("  with relaxation times alone", UNIT)] = (
        optional()
    )
    classical_value: Annotated[Estimate | None, Shown("  with classical statistics", UNIT)] = optional()
    shares: Shares
    trials: list[Trial]

    def figures(self, path: tuple) -> Iterator[Figure]:
        label = f"thermal conductivity at {self.temperature:g} K"
        yield Figure(
            label, self, UNIT, path=path, note="; ".join(filter(None, [f"by {self.method}", self.note]))
        )
        mean = self.tensor.trace() / 3
        if abs(self.tensor - mean * np.eye(3)).max() > SAME * abs(mean):
            for name, index in COMPONENTS.items():
                if abs(self.tensor[index]) > SAME * abs(mean):
                    yield Figure(f"  {name}", Estimate(self.tensor[index], self.tensor_error[index]), UNIT)
        yield from declared_figures(self)


@dataclass(frozen=True, eq=False, kw_only=True)
class Conduction(Result):
    formula: str
    thermal_conductivity: ThermalConductivity | list[ThermalConductivity]  # a list for several temperatures

    @property
    def by_temperature(self) -> list[ThermalConductivity]:
        found = self.thermal_conductivity
        return found if isinstance(found, list) else [found]

    def figures(self) -> Iterator[Figure]:
        for each in self.by_temperature:
            yield from each.figures(("thermal_conductivity",))
