"""Checks of the teacher: that a surprising label holds up, and that its labels are of what they claim."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
from ase import Atoms

from symmforce.data.electrons import State, declared_state
from symmforce.errors import DataWarning, InputError, SimulationError
from symmforce.teachers.states import in_state
from symmforce.teachers.store import LabelStore
from symmforce.workflows.learn.task import SEED
from symmforce.workflows.structures import request

SURPRISE = 8.0  # times the usual error, or times the seeds' usual difference from each other
RECENT_LABELS = 10
# A label is checked against a call on its structure with the atoms moved by about NUDGE along each axis.
# The energies must differ by the forces' work, and the forces by no more than the stiffest bond's would.
NUDGE, STIFFEST = 0.002, 200.0  # Å, eV/Å²
ENERGY_NOISE = 1e-3  # eV/atom, of a calculation that has converged
FORCE_NOISE = 0.02  # eV/Å


def surprising(new: Sequence[Atoms], labels: Sequence[Atoms], tolerance: float) -> list[Atoms]:
    """The new labels that the model misses by far more than usual, or that stand out among the seeds."""
    errors = [
        label.info["learn_error"]
        for label in labels
        if "learn_error" in label.info and not _is_among(label, new)
    ]
    usual = max(tolerance, float(np.median(errors[-RECENT_LABELS:] or [0])))

    def is_surprising(label: Atoms) -> bool:
        if "learn_error" in label.info:
            return label.info["learn_error"] > SURPRISE * (
                usual if errors else max(usual, _force_size(label) / 4)
            )
        alike = [other for other in labels if other.info.get("learn_start") == label.info.get("learn_start")]
        return label.info.get("learn_reason") == SEED and _stands_out(label, alike)

    return list(filter(is_surprising, new))


def _is_among(label: Atoms, labels: Sequence[Atoms]) -> bool:
    return any(label is other for other in labels)


def _force_size(label: Atoms) -> float:
    return float(np.sqrt(np.mean(label.arrays["forces"] ** 2)))


def _stands_out(label: Atoms, alike: Sequence[Atoms]) -> bool:
    if len(alike) < 3:
        return False
    energies = np.array([other.info["energy"] / len(other) for other in alike])
    force = float(np.median([_force_size(other) for other in alike]))
    spread = max(np.median(abs(energies - np.median(energies))), 10 * ENERGY_NOISE * force, ENERGY_NOISE)
    is_far = abs(label.info["energy"] / len(label) - np.median(energies)) > SURPRISE * spread
    return is_far or _force_size(label) > SURPRISE / 2 * max(force, FORCE_NOISE)


def set_aside_if_wrong(label: Atoms, store: LabelStore, rng: np.random.Generator) -> bool:
    """Ask the teacher nearby, and say whether the label was set aside because the two do not agree."""
    nearby = request(label, "check", label.info.get("learn_start", 0))
    nearby.positions += rng.normal(0, NUDGE, nearby.positions.shape)
    second = store.check(nearby)
    if second is not None and _agree(label, second):
        return False
    path = store.set_aside(label)
    cause = "a call on nearly the same structure " + ("has failed" if second is None else "contradicts it")
    warnings.warn(f"{path}: this label is set aside, since {cause}", DataWarning, stacklevel=2)
    return True


def _agree(first: Atoms, second: Atoms) -> bool:
    moves = second.positions - first.positions
    forces = first.arrays["forces"], second.arrays["forces"]
    work = np.vdot(moves, forces[0] + forces[1]) / 2
    energy_gap = abs(second.info["energy"] - first.info["energy"] + work) / len(first)
    force_gap = np.sqrt(np.mean((forces[1] - forces[0]) ** 2))
    return bool(energy_gap < ENERGY_NOISE and force_gap < FORCE_NOISE + STIFFEST * np.sqrt(np.mean(moves**2)))


def refuse_another_teacher(store: LabelStore, run: object) -> None:
    """For a teacher whose settings have changed: it must still give the last label."""
    label = store.labels[-1]
    again = _checked(store, request(label, "check"))
    if (
        not _agree(label, again)
        or abs(again.arrays["forces"] - label.arrays["forces"]).max() > 2 * FORCE_NOISE
    ):
        gap = abs(again.info["energy"] - label.info["energy"]) / len(label)
        raise InputError(
            f"{run}: was begun with another calculator: this one does not repeat the last label, and is "
            f"{1000 * gap:.3g} meV/atom off; give that one, or start anew with another output"
        )


def heeded_state(
    start: Atoms, state: Mapping[str, float], own: Mapping[str, float], store: LabelStore
) -> dict[str, float]:
    """The part of a state that the teacher computes. It must not ignore what the start declares.

    Unless its `own` arguments settle it, the teacher labels the start with and without the charge or spin.
    """
    doubted = [name for name, value in state.items() if name not in own and value != getattr(State(), name)]
    if not doubted:
        return dict(state)
    plain = in_state(
        request(start, "check"), {name: value for name, value in state.items() if name not in doubted}
    )
    for column in ("initial_charges", "initial_magmoms"):
        plain.arrays.pop(column, None)
    with_state = _checked(store, in_state(request(start, "check"), state))
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # An odd electron count may fail.
        without = store.check(plain)
    if without is None or abs(without.info["energy"] - with_state.info["energy"]) > ENERGY_NOISE:
        return dict(state)
    if declared := [name for name in doubted if name in declared_state(start)]:
        raise InputError(
            f"the calculator ignores the start's {declared[0]} of {state[declared[0]]:g}, and gives the "
            "same energy without; set it in the calculator's own arguments, or take it out of the start"
        )
    return {name: value for name, value in state.items() if name not in doubted}


def _checked(store: LabelStore, atoms: Atoms) -> Atoms:
    if (result := store.check(atoms)) is None:
        raise SimulationError(
            f"the teacher's call failed: {store.last_failure}. Mend it, and go on with --resume."
        )
    return result
