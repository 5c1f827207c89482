"""Checks of the teacher: that a surprising label holds up, and that its labels are of what they claim."""

import warnings
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from symmforce.errors import DataWarning, InputError, SimulationError
from symmforce.teachers.query import Query, repeat_of
from symmforce.teachers.store import LabelStore
from symmforce.workflows.learn.task import SEED

SURPRISE = 8.0  # A label surprises at this many times the usual error, or the seeds' usual difference.
RECENT_LABELS = 10
# A label is checked against a call on its structure with the atoms moved by about NUDGE along each axis.
# The energies must differ by the forces' work, and the forces by no more than the stiffest bond's would.
NUDGE = 0.002  # Å
STIFFEST = 200.0  # eV/Å²
# A calculation that has converged has no more noise than this.
ENERGY_NOISE = 1e-3  # eV/atom
FORCE_NOISE = 0.02  # eV/Å


def surprising(new: Sequence[Query], labels: Sequence[Query], tolerance: float) -> list[Query]:
    """Return the new labels that the model misses by far more than usual, or that stand out as seeds."""
    errors = [label.error for label in labels if label.is_tested and not is_among(label, new)]
    usual = max(tolerance, float(np.median(errors[-RECENT_LABELS:] or [0])))

    def is_surprising(label: Query) -> bool:
        if label.subject:  # The model is to miss such a label, until it is pinned to it.
            return False
        if label.is_tested:
            return label.error > SURPRISE * (usual if errors else max(usual, _force_size(label) / 4))
        alike = [other for other in labels if other.start == label.start and not other.subject]
        return label.reason == SEED and _stands_out(label, alike)

    return list(filter(is_surprising, new))


def is_among(label: Query, labels: Sequence[Query]) -> bool:
    return any(label is other for other in labels)


def _force_size(label: Query) -> float:
    return float(np.sqrt(np.mean(label.forces**2)))


def _stands_out(label: Query, alike: Sequence[Query]) -> bool:
    if len(alike) < 3:
        return False
    energies = np.array([other.energy / len(other) for other in alike])
    force = float(np.median([_force_size(other) for other in alike]))
    spread = max(np.median(abs(energies - np.median(energies))), 10 * ENERGY_NOISE * force, ENERGY_NOISE)
    is_far = abs(label.energy / len(label) - np.median(energies)) > SURPRISE * spread
    return is_far or _force_size(label) > SURPRISE / 2 * max(force, FORCE_NOISE)


def holds_up(label: Query, store: LabelStore) -> bool | None:
    """Ask the teacher nearby, and set the label aside if the two disagree. None means that it must wait."""
    nearby = repeat_of(label)
    nearby.positions += np.random.default_rng(label.call).normal(0, NUDGE, nearby.positions.shape)
    cause = "has failed"
    with suppress(SimulationError):
        if (found := store.check_in_time(nearby)) is None:
            return None
        if _agree(label, found):
            return True
        cause = "contradicts it"
    set_aside(label, store, f"a call on nearly the same structure {cause}")
    return False


def set_aside(label: Query, store: LabelStore, cause: str) -> None:
    warnings.warn(
        f"{store.set_aside(label)}: this label is set aside, since {cause}", DataWarning, stacklevel=3
    )


def _agree(first: Query, second: Query) -> bool:
    moves = second.positions - first.positions
    forces = first.forces, second.forces
    work = np.vdot(moves, forces[0] + forces[1]) / 2
    energy_gap = abs(second.energy - first.energy + work) / len(first)
    force_gap = np.sqrt(np.mean((forces[1] - forces[0]) ** 2))
    return bool(energy_gap < ENERGY_NOISE and force_gap < FORCE_NOISE + STIFFEST * np.sqrt(np.mean(moves**2)))


def refuse_another_teacher(store: LabelStore, run: object) -> None:
    """Check a teacher whose settings have changed. It must still give the last label."""
    label = store.labels[-1]
    again = store.check(repeat_of(label))
    if not _agree(label, again) or abs(again.forces - label.forces).max() > 2 * FORCE_NOISE:
        gap = abs(again.energy - label.energy) / len(label)
        raise InputError(
            f"{run}: was begun with another calculator: this one does not repeat the last label, and is "
            f"{1000 * gap:.3g} meV/atom off; give that one, or start anew with another output"
        )
