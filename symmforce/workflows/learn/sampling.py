"""Tasks whose frames are a sample of what the model must know, such as those of dynamics."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from itertools import product

import numpy as np
from ase import Atoms

from symmforce.backends.integrator import Motion
from symmforce.dynamics.simulate import Observer, Simulation
from symmforce.dynamics.thermo import Thermo
from symmforce.errors import SimulationError
from symmforce.inference.guard import largest_uncertainty
from symmforce.inference.selection import most_valuable
from symmforce.model.outputs import Outputs
from symmforce.options.dynamics import DynamicsOptions
from symmforce.teachers.cost import Cost
from symmforce.teachers.query import Query, request
from symmforce.workflows.learn.cutouts import CONTACT, Cutter, is_worth_cutting
from symmforce.workflows.learn.task import (
    CORRECTION,
    SEED,
    TEST,
    UNCERTAIN,
    Attempt,
    Setting,
    Task,
    latest_error,
)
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
KEPT_ATOMS = 300_000  # Fewer frames are kept if they would have more atoms than this in all.
SETTLING_STEPS = 200  # A cut-out's faces get this many steps of dynamics to heal.
ENERGY_LENGTH = 0.15  # An error in the energy counts as a force that acts on each atom over this many Å.
DIPOLE_FIELD = 8.0  # One in the dipole counts as the force of this many V/Å, over the root of the atoms.
MAX_BLOW_UPS = 8  # in a row
WATCH_INTERVAL = 10  # steps between looks at the uncertainty


class Interruption(BaseException):
    """It ends an attempt from inside a force call. No `except Exception` of the user's catches it."""


class Reservoir:
    """An even sample of a stream of frames (Vitter's algorithm R). Each comes after its place in it."""

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self.frames: list[tuple[int, Query]] = []
        self._size, self._rng, self._seen = size, rng, 0

    def offer(self, atoms: Atoms, start: int) -> None:
        self._seen += 1
        self._size = min(self._size, max(KEPT_ATOMS // len(atoms), 4 * FINAL_TESTS))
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
    # At this many times the limit of what is new, a frame is labelled only if no other is worth a label.
    wild = 3.0

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._all = Reservoir(TASK_FRAMES, setting.rng)
        self._is_through = False
        self._blow_ups = 0
        self._seeds_cut = 0
        self._temperature = max(each.temperature or 0 for each in setting.dynamics) or 300.0  # of a cut-out
        self.needs_long_fits = setting.is_queued  # Any round may then be the final test.
        self._new: list[Query] = []  # frames with an atom that is new, which have ended this leg
        self._wild: list[Query] = []  # frames that have ended it far outside the data, but are physical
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
            request(
                shaken(self._for_seed(index), strength, "move_mask" not in atoms.arrays, rng), SEED, index
            )
            for strength, (index, atoms) in product(strengths, enumerate(starts))
        ]
        for index, atoms in enumerate(starts):
            if self.setting.student.has_charges and not atoms.pbc.any():
                seeds += [request(each, SEED, index) for each in with_stretched_hydrogens(atoms)]
        return seeds

    def _for_seed(self, index: int) -> Atoms:
        """Return a start, or a cut-out around an atom of any of its elements."""
        atoms, rng = self._whole_start(index), self.setting.rng
        if not self._is_cut(atoms):
            return atoms
        elements = np.unique(atoms.numbers)
        self._seeds_cut += 1
        center = rng.choice(np.flatnonzero(atoms.numbers == elements[self._seeds_cut % len(elements)]))
        return Cutter(atoms, rng).around(center)

    def _whole_start(self, index: int) -> Atoms:
        return self.setting.starts[index]

    def _is_cut(self, atoms: Atoms) -> bool:
        return self.setting.cuts_out and is_worth_cutting(atoms)

    def _cut_out(self, frame: Query, count: int) -> list[Query]:
        """Return a small frame itself. Of a large one, return cut-outs around its most uncertain atoms.

        A test's is around any atom. The model lets the faces heal, while the centre keeps its shape.
        """
        if not self._is_cut(frame):
            return [frame]
        student, rng = self.setting.student, self.setting.rng
        centers = np.argsort(-np.asarray(student.evaluator.of(frame).uncertainty))[:count]
        cutter = Cutter(frame, rng)
        cuts = (
            cutter.around(center)
            for center in (rng.choice(len(frame), count) if frame.reason == TEST else centers)
        )
        return [request(self._healed(atoms, frame), frame.reason, frame.start) for atoms in cuts]

    def _healed(self, cut: Atoms, frame: Query) -> Atoms:
        """Return the last state of a short run that the model knows as well as it knows the cut-out."""
        student, atoms = self.setting.student, cut.copy()
        if frame.reason != TEST:
            atoms.arrays["move_mask"] = cut.get_distances(0, range(len(cut)), mic=True) > CONTACT
        states = [cut]
        limit = max(self._limit, largest_uncertainty(student.evaluator.of(cut)))

        def watch(motion: Motion, _: Thermo) -> None:
            if not largest_uncertainty(motion.outputs) <= limit or self.setting.is_unphysical(motion.atoms):
                raise Interruption
            states.append(motion.atoms.copy())

        seed = int(self.setting.rng.integers(2**62))
        options = DynamicsOptions(
            SETTLING_STEPS, temperature=self._temperature, ensemble="langevin", friction=0.05, seed=seed
        )
        with suppress(Interruption, SimulationError):
            Simulation(student.model, atoms, options, student.compute).run([Observer.every(10, watch)])
        return states[-1]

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
        return [self._cut_out(test, 1)[0] for test in tests]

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
        count = setting.width
        if latest_error(labels, np.inf, UNCERTAIN) > tolerance:
            count = max(count, round(BATCH_SHARE * len(labels)))
        is_stopped = bool(self._new or self._cause)
        if not setting.is_queued:  # The picks and a test, if there is one, keep all workers busy.
            count = setting.width * math.ceil(count / setting.width) - (not is_stopped and setting.width > 1)
        count = min(count, labels_left)
        useful = self._most_useful([atoms for _, atoms in sample.frames], labels, count, is_stopped)
        sample.remove(useful)
        # Frames that should be wrong can wait, if the model's errors so far say that it may pass.
        may_pass = setting.is_queued or not useful or latest_error(labels, 0.0) < tolerance
        is_final_test = self._is_through and may_pass
        idle_workers = 1 if setting.is_queued else setting.width - len(useful) % setting.width
        tests = [] if is_stopped else _as_tests(sample.draw(FINAL_TESTS if is_final_test else idle_workers))
        self._all.remove(tests + useful if setting.is_queued or not is_final_test else tests)
        tests = [self._cut_out(test, 1)[0] for test in tests]
        is_wide = setting.is_queued or not is_final_test
        requests = [*useful, *tests] if is_wide else tests
        return Attempt(
            requests[:labels_left], is_final_test and 0 < len(tests) <= len(requests) <= labels_left
        )

    def _correcting_energies(self, labels: Sequence[Query], frames: Sequence[Atoms]) -> list[float]:
        """Return the teacher's, and NaN for a call that has failed. In a queue, a few such are let go."""
        lacking = [request(atoms, CORRECTION) for atoms in frames if not label_of(atoms, labels)]
        if not self.setting.is_queued or len(lacking) > len(frames) // 4:
            self.setting.ask(lacking)
        return [label.info["energy"] if (label := label_of(atoms, labels)) else np.nan for atoms in frames]

    def _begin_leg(self, labels: Sequence[Query]) -> None:
        usual = max(self.tolerance(labels), self._default_tolerance(labels))
        self._limit = self.setting.learning.max_uncertainty or NEW * usual
        self._leg = Reservoir(LEG_FRAMES, self.setting.rng)
        self._new, self._wild, self._cause = [], [], None

    def _most_useful(
        self, frames: list[Query], labels: Sequence[Query], count: int, is_stopped: bool
    ) -> list[Query]:
        student, tolerance = self.setting.student, self.tolerance(labels)
        # An uncertainty is the length of a force's error, and the tolerance is for its components.
        errors = [np.asarray(outputs.uncertainty) / math.sqrt(3) for outputs in student.predict(frames)]
        doubts = np.array([max(np.sqrt(np.mean(each**2)), each.max() / ONE_ATOM) for each in errors])
        least = 0 if self.setting.is_queued and is_stopped else tolerance
        pool = [*self._new, *(frames[index] for index in np.argsort(-doubts) if doubts[index] > least)]
        if not pool and is_stopped:
            pool = self._wild or [frames[doubts.argmax()]]
        large = [frame for frame in pool if self._is_cut(frame)][:count]
        pool = [frame for frame in pool if not self._is_cut(frame)]
        pool += [
            atoms for frame in large for atoms in self._cut_out(frame, math.ceil(2 * count / len(large)))
        ]
        if not pool:
            return []
        located, worth = [("a frame", atoms) for atoms in pool], Cost.of(labels).atoms_per_second(pool)
        chosen, _ = most_valuable(student.evaluator, located, min(count, len(pool)), worth)
        return [pool[index] for index in chosen]

    def _collector(self, _: Simulation) -> Observer:
        """Return an observer that shows `_see` the frames of a run from the first start."""

        def see(motion: Motion, _: Thermo) -> None:
            assert motion.outputs.uncertainty is not None
            self._see(motion.atoms, motion.outputs.uncertainty, 0)

        self.setting.show_progress()
        return Observer.every(WATCH_INTERVAL, see)

    def _see(self, atoms: Atoms, uncertainty: np.ndarray, start: int) -> None:
        if (largest := uncertainty.max()) <= self._limit:
            self._leg.offer(atoms, start)
            self._all.offer(atoms, start)
            return
        is_tame = largest <= self.wild * self._limit
        is_physical = not self.setting.is_unphysical(atoms)
        if is_physical and (is_tame or not self._leg.frames):
            self._new.append(request(atoms, UNCERTAIN, start))
            raise Interruption
        if is_physical:
            self._wild.append(request(atoms, UNCERTAIN, start))
        self._cause = f"an atom's uncertainty leapt to {largest:.3g} eV/Å; try a shorter timestep"
        raise Interruption
