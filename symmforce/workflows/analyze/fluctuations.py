"""What follows from a run's fluctuations: the heat capacity, and the density's model error."""

from collections.abc import Sequence

import numpy as np
from ase import Atoms, units

from symmforce.data.geometry import filled_directions
from symmforce.dynamics.logs import Columns
from symmforce.dynamics.start import free_directions
from symmforce.dynamics.trajectory import ensemble_of
from symmforce.inference.committee import scatter
from symmforce.results import Prediction
from symmforce.workflows.analyze.series import mean_of

MOLAR = units._k * units._Nav  # J/(K·mol) in k


def enthalpies(columns: Columns, last: Atoms) -> np.ndarray:
    """eV, without the kinetic energy."""
    pressure = last.info.get("md_pressure")
    return columns["potential_eV"] + (pressure * units.GPa * columns["volume_A3"] if pressure else 0)


def volume_error(volumes: np.ndarray, slopes: Sequence[np.ndarray], temperature: float) -> float:
    """Return the model's error in the mean volume, as a share of it:  δV = -var(V) / kT · ⟨dδE/dV⟩."""
    return float(volumes.var() / volumes.mean() / (units.kB * temperature) * scatter(np.mean(slopes, 0)))


def heat_capacity(history: np.ndarray, last: Atoms, frames: np.ndarray, changes: np.ndarray) -> Prediction:
    """Return C = var(E + P·V) / kT² + 3k/2 for each atom in J/(K·mol), from a history of the `enthalpies`.

    `frames` are those of the frames, and `changes` (frames, draws) what the committee adds to each, if any.
    """
    if ensemble_of(last) in (None, "nve") or not (temperature := last.info.get("md_temperature")):
        return Prediction(note="it needs a run of md with a thermostat")
    thermal_energy, free = units.kB * temperature, free_directions(last)
    variance = mean_of(((history - history.mean()) / thermal_energy) ** 2)
    assert variance.value is not None
    # The centre of mass is held. In bulk matter, a larger cell would have a vibration in its place.
    lacks_a_mode = free.all() and len(last) > 1 and filled_directions(last).any()
    value = variance.value * len(last) / (len(last) - lacks_a_mode) + free.sum() / 2
    unit, model_error = MOLAR / free.any(1).sum(), None
    if changes.size:  # A member changes the energy itself, and the weight of each frame.
        own = (frames - frames.mean()) / thermal_energy
        shifts = (changes - changes.mean(0)) / thermal_energy
        model_error = unit * float(scatter((2 * own - own**2) @ shifts / len(own)))
    return Prediction(
        unit * value, variance.error and unit * variance.error, variance.note, model_error=model_error
    )
