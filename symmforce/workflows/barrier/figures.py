"""From the ends and the saddle to the figures of a barrier, with their errors."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units

from symmforce.dynamics.modes import HBAR, TERAHERTZ, StationaryPoint
from symmforce.dynamics.trajectory import with_results
from symmforce.inference.committee import Committee, left_open
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.guard import largest_uncertainty, limit_of_data
from symmforce.model.outputs import Outputs
from symmforce.options.relaxation import BarrierOptions
from symmforce.potential import Potential
from symmforce.results import Estimate, Prediction
from symmforce.workflows.barrier.matching import Matching
from symmforce.workflows.barrier.rates import (
    DIFFERENCES,
    ORDERS,
    Vibrations,
    log_tunnelling,
    vibrations_errors,
)
from symmforce.workflows.barrier.results import Barrier, Profile


class Crossing(NamedTuple):
    """A barrier, with the images of its path."""

    figures: Barrier
    images: list[Atoms]


def crossing_of(
    model: Potential,
    evaluator: Evaluator,
    matching: Matching,
    images: list[Atoms],
    points: Sequence[StationaryPoint],
    settings: BarrierOptions,
    corrections: np.ndarray | None,
    notes: list[str],
) -> Crossing:
    structures, saddle = [point.atoms for point in points], points[1]
    energies = DIFFERENCES @ [point.outputs.energy for point in points]
    errors = abs(DIFFERENCES) @ [point.error for point in points]
    vibrations = Vibrations.of(structures, [point.modes for point in points], settings.temperature)

    committee = Committee(evaluator)
    notes += committee.notes
    energy_errors = committee.error_of_energy(zip(DIFFERENCES.T, structures, strict=True))
    unsure = vibrations_errors(committee, points, settings.temperature)
    correction = None
    if corrections is not None:  # The part that rests on the model's Hessian is taken as half unknown.
        shifts = DIFFERENCES @ corrections.sum(0)
        energy_errors = abs(DIFFERENCES) @ abs(corrections[1]) / 2
        energies, correction = energies + shifts, Estimate(shifts[0], energy_errors[0])

    barriers = _predictions(energies, errors, energy_errors)
    figures: dict[str, Any] = _thermal_figures(barriers[:2], vibrations, unsure, settings.temperature)
    if flaw := _flaw(points):
        figures = dict.fromkeys(figures, Prediction(note=flaw))
    figures |= dict(zip(("barrier", "reverse_barrier", "reaction_energy"), barriers, strict=True))
    for prefix, height, error in zip(("", "reverse_"), energies, energy_errors, strict=False):
        if corrections is None and committee.leaves_open(height, error, structures):
            notes.append(f"There is no {prefix.replace('_', ' ')}barrier, since {left_open('neb')}.")
            names = [prefix + name for name in ("barrier", "free_energy_barrier", "classical_rate", "rate")]
            figures |= dict.fromkeys(names, Prediction(note="the model cannot tell"))

    outputs = [evaluator.of(atoms) for atoms in images]
    limit = limit_of_data(model)
    is_outside = None if limit is None else max(map(largest_uncertainty, outputs)) > limit
    if is_outside:
        notes.append("The path leaves the model's data; `learn --task neb` teaches it such a path.")
    if flaw:
        notes.append(f"There is no rate, since {flaw}.")
    found = Barrier(
        **figures,
        temperature=settings.temperature,
        imaginary_modes=saddle.modes.imaginary,
        converged=not flaw,
        outside_data=is_outside,
        path=_profile(images, outputs),
        mechanism=matching.description(),
        matching=matching.order,
        teacher_correction=correction,
        notes=notes,
    )
    return Crossing(
        found, [with_results(atoms, each, model) for atoms, each in zip(images, outputs, strict=True)]
    )


def _thermal_figures(
    barriers: Sequence[Prediction], vibrations: Vibrations, unsure: Vibrations, temperature: float
) -> dict[str, Prediction]:
    """Return the figures that rest on the vibrations, from the forward and the reverse barrier."""
    rows = [(each.value, each.error, each.model_error) for each in barriers]
    heights, errors, model_errors = np.array(rows, float).T
    thermal_energy, frequency = units.kB * temperature, vibrations.imaginary_frequency
    prefactors = np.exp(vibrations.log_prefactors)
    classical = 1e12 * np.exp(vibrations.log_prefactors - heights / thermal_energy)
    classical_spread = np.hypot(unsure.log_prefactors, model_errors / thermal_energy)

    adiabatic = heights + vibrations.zero_point_corrections
    log_factor = log_tunnelling(adiabatic, frequency, temperature)
    factor_spread = math.nan
    if math.isfinite(stiffer := frequency + unsure.imaginary_frequency):
        factor_spread = log_tunnelling(adiabatic, stiffer, temperature) - log_factor
    free_energies = heights + vibrations.free_energy_corrections
    free_errors = np.hypot(model_errors, unsure.free_energy_corrections)
    attempts = 1e12 * thermal_energy / (HBAR * TERAHERTZ)  # kT/h in 1/s
    rates = attempts * np.exp(log_factor - free_energies / thermal_energy)
    spread = np.hypot(free_errors / thermal_energy, factor_spread)
    factor = math.exp(min(log_factor, math.log(sys.float_info.max) / 2))

    pairs = {
        "zero_point_correction": (vibrations.zero_point_corrections, [0, 0], unsure.zero_point_corrections),
        "free_energy_barrier": (free_energies, errors, free_errors),
        "prefactor": (prefactors, [0, 0], prefactors * unsure.log_prefactors),
        "classical_rate": (classical, classical * errors / thermal_energy, classical * classical_spread),
        "rate": (rates, rates * errors / thermal_energy, rates * spread),
    }
    figures = {}
    for name, columns in pairs.items():
        figures[name], figures[f"reverse_{name}"] = _predictions(*columns)
    figures["tunnelling_factor"], figures["imaginary_frequency"] = _predictions(
        [factor, frequency], [0, 0], [factor * factor_spread, unsure.imaginary_frequency]
    )
    return figures


def _predictions(values: Any, errors: Any, model_errors: Any) -> list[Prediction]:
    return [
        Prediction(float(value), float(error), model_error=unsure)
        for value, error, unsure in zip(values, errors, model_errors, strict=True)
    ]


def _flaw(points: Sequence[StationaryPoint]) -> str | None:
    """Why the harmonic theory does not apply, if it does not."""
    for name, point, order in zip(("first end", "saddle", "last end"), points, ORDERS, strict=True):
        if point.modes.imaginary != order:
            return f"the {name} has {point.modes.imaginary} imaginary modes, and should have {order}"
        if not point.converged:
            return f"the {name} has not converged"
    return None


def _profile(images: Sequence[Atoms], outputs: Sequence[Outputs[np.ndarray]]) -> Profile:
    positions = np.reshape([atoms.positions for atoms in images], (len(images), -1))
    distances = np.append(0, np.linalg.norm(np.diff(positions, axis=0), axis=1).cumsum())
    tangents = np.gradient(positions, distances, axis=0)
    slopes = [-tangent @ each.forces.ravel() for tangent, each in zip(tangents, outputs, strict=True)]
    energies = np.array([each.energy for each in outputs])
    return Profile(distances, energies - energies[0], np.array(slopes))
