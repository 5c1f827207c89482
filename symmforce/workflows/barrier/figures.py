"""From the ends and the saddle to the figures of a barrier, with their errors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units

from symmforce.dynamics.modes import StationaryPoint
from symmforce.dynamics.trajectory import with_results
from symmforce.inference.committee import LACKING, Committee, scatter
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.guard import largest_uncertainty, limit_of_data
from symmforce.model.outputs import Outputs
from symmforce.options.relaxation import BarrierOptions
from symmforce.potential import Potential
from symmforce.results import Estimate, Prediction
from symmforce.workflows.barrier.rates import ORDERS, Vibrations, vibrations_errors
from symmforce.workflows.barrier.results import UNITS, Barrier, Profile


class Crossing(NamedTuple):
    """A barrier, with the images of its path."""

    figures: Barrier
    images: list[Atoms]


def crossing_of(
    model: Potential,
    evaluator: Evaluator,
    images: list[Atoms],
    points: Sequence[StationaryPoint],
    settings: BarrierOptions,
    corrections: np.ndarray | None,
    notes: list[str],
) -> Crossing:
    structures, saddle = [point.atoms for point in points], points[1]
    differences = np.array([[-1, 1, 0], [0, 1, -1], [-1, 0, 1]])  # forward, reverse, and from end to end
    energies = differences @ [point.outputs.energy for point in points]
    errors = abs(differences) @ [point.error for point in points]
    vibrations = Vibrations.of(structures, [point.modes for point in points])

    energy_errors = np.full(3, np.nan)
    unsure = Vibrations(np.full(2, np.nan), np.full(2, np.nan), math.nan)
    if committee := Committee.of(evaluator):
        energy_errors = scatter((differences @ [committee.energies(atoms) for atoms in structures]).T)
        unsure = vibrations_errors(evaluator, committee, points)
    else:
        notes.append(LACKING)
    correction = None
    if corrections is not None:  # The part that rests on the model's Hessian is taken as half unknown.
        shifts = differences @ corrections.sum(0)
        energy_errors = abs(differences) @ abs(corrections[1]) / 2
        energies, correction = energies + shifts, Estimate(shifts[0], energy_errors[0])

    thermal_energy = units.kB * settings.temperature
    prefactors = np.exp(vibrations.log_prefactors)
    rates = 1e12 * prefactors * np.exp(-energies[:2] / thermal_energy)
    rate_errors = rates * np.hypot(unsure.log_prefactors, energy_errors[:2] / thermal_energy)
    flaw = _flaw(points)

    def harmonic(values: Any, errors: Any, model_errors: Any) -> list[Prediction]:
        return [Prediction(note=flaw)] * len(values) if flaw else _predictions(values, errors, model_errors)

    outputs = [evaluator.of(atoms) for atoms in images]
    limit = limit_of_data(model)
    is_outside = None if limit is None else max(map(largest_uncertainty, outputs)) > limit
    if is_outside:
        notes.append("The path leaves the model's data; `learn --task neb` teaches it such a path.")
    if flaw:
        notes.append(f"There is no rate, since {flaw}.")
    figures = [
        *_predictions(energies, errors, energy_errors),
        *harmonic(vibrations.zero_point_corrections, [0, 0], unsure.zero_point_corrections),
        *harmonic(prefactors, [0, 0], prefactors * unsure.log_prefactors),
        *harmonic(rates, rates * errors[:2] / thermal_energy, rate_errors),
        *harmonic([vibrations.imaginary_frequency], [0], [unsure.imaginary_frequency]),
    ]
    by_name: dict[str, Any] = dict(zip(UNITS, figures, strict=True))
    found = Barrier(
        **by_name,
        temperature=settings.temperature,
        imaginary_modes=saddle.modes.imaginary,
        converged=not flaw,
        outside_data=is_outside,
        path=_profile(images, outputs),
        teacher_correction=correction,
        notes=notes,
    )
    return Crossing(
        found, [with_results(atoms, each, model) for atoms, each in zip(images, outputs, strict=True)]
    )


def _predictions(values: Any, errors: Any, model_errors: Any) -> list[Prediction]:
    return [
        Prediction(float(value), float(error), model_error=None if math.isnan(unsure) else float(unsure))
        for value, error, unsure in zip(values, errors, model_errors, strict=True)
    ]


def _flaw(points: Sequence[StationaryPoint]) -> str | None:
    """Why the harmonic theory does not apply, if it does not."""
    for name, point, order in zip(("first end", "saddle", "last end"), points, ORDERS, strict=True):
        if point.modes.imaginary != order:
            return f"the {name} has {point.modes.imaginary} imaginary modes, and should have {order}"
        if not point.converged:
            return f"the {name} has not converged"
    if len({len(point.modes.squares) for point in points}) > 1:
        return "the molecule is linear at only some of its stationary points"
    return None


def _profile(images: Sequence[Atoms], outputs: Sequence[Outputs[np.ndarray]]) -> Profile:
    positions = np.reshape([atoms.positions for atoms in images], (len(images), -1))
    distances = np.append(0, np.linalg.norm(np.diff(positions, axis=0), axis=1).cumsum())
    tangents = np.gradient(positions, distances, axis=0)
    slopes = [-tangent @ each.forces.ravel() for tangent, each in zip(tangents, outputs, strict=True)]
    energies = np.array([each.energy for each in outputs])
    return Profile(distances, energies - energies[0], np.array(slopes))
