"""A phase's free energy against the temperature, and where two of them cross."""

import math
from dataclasses import dataclass, field

import numpy as np
from ase import units
from numpy.polynomial import Polynomial
from scipy.optimize import brentq

from symmforce.errors import SimulationError
from symmforce.workflows.melt.phases import Phase
from symmforce.workflows.melt.switching import Reference, Switch, combined

USUAL_HEAT_CAPACITY = 3.7 * units.kB  # of an atom. It serves until a second temperature has been run.
DISTINCT = 0.02  # Temperatures that differ by less than this share give no slope.


@dataclass
class Curve:
    """G is known at the temperature of the `reference`, and d(G/T)/dT = -H/T² takes it to others.

    Its figures are in eV and for one atom.
    """

    reference: Reference
    pressure: float  # GPa
    phases: list[Phase]
    switches: list[Switch] = field(default_factory=list)

    def enthalpy(self) -> Polynomial:
        temperatures, enthalpies = np.transpose([(each.temperature, each.enthalpy) for each in self.phases])
        if np.ptp(np.log(temperatures)) < DISTINCT:
            return Polynomial([np.mean(enthalpies - USUAL_HEAT_CAPACITY * temperatures), USUAL_HEAT_CAPACITY])
        weights = [1 / each.enthalpy_error for each in self.phases]
        degree = 2 if len(np.unique(np.round(np.log(temperatures) / DISTINCT))) > 3 else 1
        return Polynomial.fit(temperatures, enthalpies, degree, w=weights).convert()

    def free_energy(self, temperature: float) -> float:
        origin, atoms = self.reference.temperature, self.reference.start
        helmholtz = self.reference.free_energy + combined(self.switches, origin)[0]
        known = (helmholtz + self.pressure * units.GPa * atoms.cell.volume) / len(atoms)
        constant, slope, curvature = np.append(self.enthalpy().coef, 0)[:3]
        integral = constant * (1 / origin - 1 / temperature) + slope * math.log(temperature / origin)
        return temperature * (known / origin - integral - curvature * (temperature - origin))

    def switching_error(self, temperature: float) -> float:
        origin = self.reference.temperature
        return combined(self.switches, origin)[1] / len(self.reference.start) * temperature / origin

    def enthalpy_error(self, temperature: float) -> float:
        """What the enthalpies' errors add to that of the free energy."""
        mean_error = sum(each.enthalpy_error**-2 for each in self.phases) ** -0.5
        return mean_error * abs(temperature / self.reference.temperature - 1)

    def nearest(self, temperature: float) -> Phase:
        return min(reversed(self.phases), key=lambda phase: abs(phase.temperature - temperature))


def crossing(solid: Curve, liquid: Curve, shift: float = 0.0) -> float:
    """K, where the free energies are equal once `shift` is added to the liquid's."""

    def gap(temperature: float) -> float:
        return liquid.free_energy(temperature) + shift - solid.free_energy(temperature)

    origin = solid.reference.temperature
    for factor in (1.2, 1.5, 2.5):
        if gap(origin / factor) > 0 > gap(origin * factor):
            return brentq(gap, origin / factor, origin * factor)
    raise SimulationError(
        f"the free energies do not cross near {origin:.0f} K, so this solid is no stable phase"
    )
