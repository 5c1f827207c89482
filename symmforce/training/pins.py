"""Pinning a model to a few labels, far more closely than a fit by gradients comes.

A change w to the last layer adds δE = Σ_i (φ_i·w + c) to the energy, which is linear in w, and so are its
forces and stresses. So the likeliest w that meets some labels follows from least squares, with the spread
that the model's data leave to w as its prior.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from ase import Atoms

from symmforce.data.batch import Neighborhoods
from symmforce.inference.evaluator import Evaluator
from symmforce.model.outputs import Outputs
from symmforce.model.strain import as_matrix, as_voigt

STEP = 1e-6  # Slopes of the features are taken over this many Å, or this strain, in float64.
MOST_ATOMS = 64  # Of a larger structure, only the atoms with the largest forces are pinned.
STRAINS = as_matrix(np.eye(6) * [1, 1, 1, 0.5, 0.5, 0.5])


class Pin(NamedTuple):
    """How closely a label must be met. What is infinite is left free."""

    label: Atoms  # It has its results in `info` and `arrays`.
    force: float = np.inf  # eV/Å
    virial: float = np.inf  # eV for each atom
    energy: float = np.inf  # eV
    reference: Atoms | None = None  # The energy then counts above that of as many atoms of this label.
    direction: np.ndarray | None = None  # (atoms, 3) The work along this move is met as the `energy`.


class Rows(NamedTuple):
    """The equations slopes·w = misses, each in units of how closely it must be met."""

    slopes: np.ndarray  # (rows, elements, features + 1)
    misses: np.ndarray  # (rows,)


class Slopes(NamedTuple):
    """How a label's results change with w. Each ends in the axes (elements, features + 1)."""

    energy: np.ndarray
    virial: np.ndarray  # (6, ...)
    forces: np.ndarray  # (atoms, 3, ...) of the `pinned` atoms
    pinned: np.ndarray


class Pinning:
    """The evaluator must be in float64."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._known: dict[int, Slopes] = {}

    def rows(self, pins: list[Pin]) -> Rows:
        """Return the equations for a change to the model."""
        parts = [
            (
                np.reshape(slopes, (np.size(miss), *self._slopes(pin.label).energy.shape)),
                np.ravel(miss),
                error,
            )
            for pin in pins
            for slopes, miss, error in self._equations(pin)
            if error < np.inf
        ]
        return Rows(
            np.concatenate([slopes / error for slopes, _, error in parts]),
            np.concatenate([miss / error for _, miss, error in parts]),
        )

    def _equations(self, pin: Pin) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
        label, slopes, outputs = pin.label, self._slopes(pin.label), self._evaluator.of(pin.label)
        force_misses = (label.arrays["forces"] - outputs.forces)[slopes.pinned]
        yield slopes.forces, force_misses, pin.force
        if "stress" in label.info:
            yield slopes.virial, virial_miss(label, outputs), pin.virial * len(label)
        if pin.direction is not None:
            move = pin.direction[slopes.pinned]
            yield np.tensordot(move, slopes.forces, 2), np.vdot(move, force_misses), pin.energy
            return
        slope, miss = slopes.energy, label.info["energy"] - outputs.energy
        if (reference := pin.reference) is not None:
            copies = len(label) / len(reference)
            slope = slope - copies * self._slopes(reference).energy
            miss -= copies * (reference.info["energy"] - self._evaluator.of(reference).energy)
        yield slope, miss, pin.energy

    def _slopes(self, label: Atoms) -> Slopes:
        if id(label) not in self._known:
            self._known[id(label)] = self._new_slopes(label)
        return self._known[id(label)]

    def _new_slopes(self, label: Atoms) -> Slopes:
        structure = self._evaluator.prepare(label, "a label")
        pinned = np.argsort(-np.linalg.norm(label.arrays["forces"], axis=1))[:MOST_ATOMS]
        features = self._features(structure)
        whole = np.zeros(len(label), int)
        strained = [self._changes(structure, features, structure.vectors @ strain) for strain in STRAINS]
        virial = np.concatenate([self._sums(each, structure.element, whole, 1) for each in strained])
        forces = np.zeros((len(pinned), 3, *virial.shape[1:]))
        for copies, site, row, signs in structure.sites_that_feel(pinned):
            for axis, unit in enumerate(np.eye(3)):
                changes = self._changes(copies, features[site], np.outer(signs, unit))
                forces[:, axis] -= self._sums(changes, copies.element, row, len(pinned))
        return Slopes(self._sums(features, structure.element, whole, 1)[0], virial, forces, pinned)

    def _features(self, structure: Neighborhoods) -> np.ndarray:
        """Return (atoms, features + 1), whose last column counts the atoms."""
        return np.pad(self._evaluator.standard_features(structure), [(0, 0), (0, 1)], constant_values=1)

    def _changes(self, structure: Neighborhoods, features: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """Return the slopes of its `features` when the edges' vectors move in this direction."""
        moved = replace(structure, vectors=structure.vectors + STEP * direction)
        return (self._features(moved) - features) / STEP

    def _sums(self, values: np.ndarray, element: np.ndarray, group: np.ndarray, groups: int) -> np.ndarray:
        """Return (groups, elements, features + 1) the sums of the sites' values."""
        elements = len(self._evaluator.model.numbers)
        is_member = group * elements + element == np.arange(groups * elements)[:, None]
        return (is_member @ values).reshape(groups, elements, -1)


def virial_of(label: Atoms) -> np.ndarray:
    """Return (6,) eV: a label's stress times its volume."""
    stress = np.asarray(label.info["stress"])
    return (stress if stress.size == 6 else as_voigt(stress.reshape(3, 3))) * label.cell.volume


def virial_miss(label: Atoms, outputs: Outputs[np.ndarray]) -> np.ndarray:
    return virial_of(label) - outputs.strain_gradients.sum(0)
