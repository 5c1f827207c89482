"""Tasks whose frames are a sample of what the model must know, such as those of dynamics."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from itertools import product

import numpy as np
from ase import Atoms

from symmforce.errors import SimulationError
from symmforce.inference.selection import most_valuable
from symmforce.model.outputs import Outputs
from symmforce.teachers.query import Query, request
from symmforce.workflows.learn.task import SEED, TEST, UNCERTAIN, Attempt, Setting, Task, latest_error
from symmforce.workflows.structures import label_of, shaken, with_stretched_hydrogens

SEEDS = 6  # in all, but at least two of each start
LEAST_TOLERANCE = 0.005  # eV/Å, by default
NEW = 10.0  # An atom is new at an uncertainty of NEW times the tolerance, and at least the default one.
# A frame is worth a label if its error should pass the tolerance, or an atom's this multiple of it.
ONE_ATOM = 3.0
BATCH_SHARE = 0.15  # A round asks for up to this share of the labels so far.
FINAL_TESTS = 4  # drawn at random from the whole task
LEG_FRAMES = 150  # This many are kept as a sample of a leg.
TASK_FRAMES = 600  # This many are kept of the whole task.
ENERGY_LENGTH = 0.15  # An error in the energy counts as a force that acts on each atom over this many Å.
DIPOLE_FIELD = 8.0  # One in the dipole counts as the force of this many V/Å, over the root of the atoms.
MAX_BLOW_UPS = 8  # in a row


class Interruption(BaseException):
    """It ends an attempt from inside a force call. No `except Exception` of the user's catches it."""


class Reservoir:
    """An even sample of a stream of frames (Vitter's algorithm R). Each comes after its place in it."""

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self.frames: list[tuple[int, Query]] = []
        self._size, self._rng, self._seen = size, rng, 0

    def offer(self, atoms: Atoms, start: int) -> None:
        self._seen += 1
        place = len(self.frames) if len(self.frames) < self._size else self._rng.integers(self._seen)
        if place < self._size:
            self.frames[place : place + 1] = [(self._seen, request(atoms, UNCERTAIN, start))]

    def draw(self, count: int) -> list[Query]:
        """One at random from each of `count` stretches of the stream."""
        ordered = [atoms for _, atoms in sorted(self.frames, key=lambda entry: entry[0])]
        stretches = np.array_split(np.arange(len(ordered)), count)
        return [ordered[self._rng.choice(stretch)] for stretch in stretches if len(stretch)]

    def remove(self, taken: Sequence[Atoms]) -> None:
        self.frames = [entry for entry in self.frames if not any(entry[1] == atoms for atoms in taken)]


def _as_tests(frames: list[Query]) -> list[Query]:
    for atoms in frames:
        atoms.reason = TEST
    return frames


class SamplingTask(Task):
    """It runs until an atom is new, and asks for the most useful of the frames on the way.

    Once it has run through, frames at random from all of it are the final test.
    """

    ends_with_long_fit = True
    relative_tolerance = 0.05  # the default, as a share of the RMS force
    wild = 3.0  # At this many times the limit of what is new, a frame is labelled only if there is no other.

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._all = Reservoir(TASK_FRAMES, setting.rng)
        self._is_through = False
        self._blow_ups = 0
        self._new: list[Query] = []  # frames with an atom that is new, which have ended this leg
        self._cause: str | None = None  # of a blow-up in this leg

    @abstractmethod
    def _run(self) -> bool:
        """Go on, show `_see` the frames, and say whether the task is through."""

    def _vary(self) -> None:
        """Start over for new frames, since nearly all have been labelled."""
        self.start_over()

    def seeds(self) -> list[Query]:
        starts, rng = self.setting.starts, self.setting.rng
        strengths = np.linspace(0, 1, max(2, math.ceil(SEEDS / len(starts))))
        seeds = [
            request(shaken(atoms, strength, "move_mask" not in atoms.arrays, rng), SEED, index)
            for strength, (index, atoms) in product(strengths, enumerate(starts))
        ]
        for index, atoms in enumerate(starts):
            if self.setting.student.has_charges and not atoms.pbc.any():
                seeds += [request(each, SEED, index) for each in with_stretched_hydrogens(atoms)]
        return seeds

    def error(self, label: Query, outputs: Outputs[np.ndarray]) -> float:
        errors = [
            label.rmse,
            abs(outputs.energy - label.energy) / (len(label) * ENERGY_LENGTH),
        ]
        if "dipole" in label.info and outputs.dipoles is not None:
            wrong = outputs.dipoles.sum(0) - label.info["dipole"]
            errors.append(DIPOLE_FIELD * float(np.sqrt(np.mean(wrong**2) / len(label))))
        return max(errors)

    def start_over(self) -> None:
        self._all, self._is_through = Reservoir(TASK_FRAMES, self.setting.rng), False

    def other_tests(self, count: int) -> list[Query]:
        tests = _as_tests(self._all.draw(count)) if count else []
        self._all.remove(tests)
        return tests

    def tolerance(self, labels: Sequence[Query]) -> float:
        return self.setting.learning.tolerance or self._default_tolerance(labels)

    def _default_tolerance(self, labels: Sequence[Query]) -> float:
        """The tests tell the task's forces best. Before them, whatever frames there are stand in."""
        tests = [label for label in labels if label.reason == TEST]
        forces = [label.forces for label in tests or labels if "forces" in label.arrays]
        scale = np.sqrt(np.mean(np.concatenate(forces) ** 2)) if forces else 1.0
        return max(LEAST_TOLERANCE, self.relative_tolerance * float(scale))

    def attempt(self, labels: Sequence[Query], labels_left: int) -> Attempt:
        setting, tolerance = self.setting, self.tolerance(labels)
        self._begin_leg(labels)
        if self._is_through and len(self._all.frames) < 2 * FINAL_TESTS:
            self._vary()
        if not self._is_through:
            self._is_through = self._run()
        if any(label_of(atoms, labels) for atoms in self._new):
            self._new, self._cause = [], "a frame is still new once it is labelled; raise --max-uncertainty"
        self._blow_ups = self._blow_ups + 1 if self._cause else 0
        sample = self._all if self._is_through else self._leg
        sample.frames = [entry for entry in sample.frames if not setting.is_unphysical(entry[1])]
        if self._blow_ups >= MAX_BLOW_UPS or not (sample.frames or self._new):
            raise SimulationError(
                f"learning makes no headway: {self._cause or 'the task shows no sound frame'}"
            )

        # While the picks turn out no worse than the tolerance, one at a time is enough.
        count = setting.learning.workers or 1
        if latest_error(labels, np.inf, UNCERTAIN) > tolerance:
            count = max(count, round(BATCH_SHARE * len(labels)))
        count = min(count, labels_left)
        is_stopped = bool(self._new or self._cause)
        useful = self._most_useful([atoms for _, atoms in sample.frames], tolerance, count, is_stopped)
        sample.remove(useful)
        # Frames that should be wrong can wait, if the model's errors so far say that it may pass.
        is_final_test = self._is_through and (not useful or latest_error(labels, 0.0) < tolerance)
        tests = _as_tests(sample.draw(FINAL_TESTS if is_final_test else 1)) if not is_stopped else []
        requests = (tests if is_final_test else [*useful, *tests])[:labels_left]
        self._all.remove(requests)
        return Attempt(requests, is_final_test and len(requests) == len(tests) > 0)

    def _begin_leg(self, labels: Sequence[Query]) -> None:
        usual = max(self.tolerance(labels), self._default_tolerance(labels))
        self._limit = self.setting.learning.max_uncertainty or NEW * usual
        self._leg, self._new, self._cause = Reservoir(LEG_FRAMES, self.setting.rng), [], None

    def _most_useful(
        self, frames: list[Query], tolerance: float, count: int, is_stopped: bool
    ) -> list[Query]:
        student = self.setting.student
        # An uncertainty is the length of a force's error, and the tolerance is for its components.
        errors = [np.asarray(outputs.uncertainty) / math.sqrt(3) for outputs in student.predict(frames)]
        doubts = np.array([max(np.sqrt(np.mean(each**2)), each.max() / ONE_ATOM) for each in errors])
        pool = [
            *self._new,
            *(atoms for atoms, doubt in zip(frames, doubts, strict=True) if doubt > tolerance),
        ]
        if not pool:
            return [frames[doubts.argmax()]] if is_stopped else []
        chosen, _ = most_valuable(
            student.evaluator, [("a frame", atoms) for atoms in pool], min(count, len(pool))
        )
        return [pool[index] for index in chosen]

    def _see(self, atoms: Atoms, uncertainty: np.ndarray, start: int) -> None:
        if (largest := uncertainty.max()) <= self._limit:
            self._leg.offer(atoms, start)
            self._all.offer(atoms, start)
            return
        is_tame = largest <= self.wild * self._limit
        if (is_tame or not self._leg.frames) and not self.setting.is_unphysical(atoms):
            self._new.append(request(atoms, UNCERTAIN, start))
        else:
            self._cause = f"an atom's uncertainty leapt to {largest:.3g} eV/Å; try a shorter timestep"
        raise Interruption
