"""Tasks whose frames are a sample of what the model must know: dynamics, and the user's own function."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.backends.integrator import Motion
from symmforce.data.formats.extxyz import CutOffError, read_extxyz
from symmforce.data.formats.writing import write_structures
from symmforce.dynamics.run import Watcher, simulate
from symmforce.dynamics.start import as_ase_atoms, refuse_contradictions, repeated
from symmforce.errors import SimulationError
from symmforce.interfaces.calculator import SymmForceCalculator
from symmforce.model.outputs import Outputs
from symmforce.options import ComputeOptions, DynamicsOptions, FieldOptions, choose, options_of
from symmforce.workflows.learning.structures import label_of, request, shaken
from symmforce.workflows.learning.student import quiet
from symmforce.workflows.learning.task import SEED, TEST, UNCERTAIN, Attempt, Setting, Task, latest_error
from symmforce.workflows.select import select

SEEDS = 6  # in all, but at least two of each start
RELATIVE_TOLERANCE, LEAST_TOLERANCE = 0.05, 0.005  # the default, of the RMS force; and in eV/Å
NEW = 10.0  # An atom is new at an uncertainty of so many times the tolerance, and at least the default one.
WILD = 3.0  # With so many times more again, its frame is labelled only if there is no other.
ONE_ATOM = (
    3.0  # A frame is worth a label if its error should pass the tolerance, or an atom's so many times that.
)
BATCH_SHARE = 0.15  # A round asks for up to this share of the labels so far.
EXAM_FRAMES = 4  # drawn at random from the whole task
LEG_FRAMES, TASK_FRAMES = 150, 600  # that are kept as a sample
WATCH_INTERVAL = 10  # steps
FIRST_LEG, LEGS = 100, 6  # A leg is as long as all before it, from so many steps up to this part of the run.
MAX_BLOW_UPS = 8  # in a row


class Interruption(BaseException):
    """It ends an attempt from inside a force call. No `except Exception` of the user's catches it."""


class Reservoir:
    """An even sample of a stream of frames (Vitter's algorithm R). Each comes after its place in it."""

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self.frames: list[tuple[int, Atoms]] = []
        self._size, self._rng, self._seen = size, rng, 0

    def offer(self, atoms: Atoms, start: int) -> None:
        self._seen += 1
        place = len(self.frames) if len(self.frames) < self._size else self._rng.integers(self._seen)
        if place < self._size:
            self.frames[place : place + 1] = [(self._seen, request(atoms, UNCERTAIN, start))]

    def draw(self, count: int) -> list[Atoms]:
        """One at random from each of so many stretches of the stream."""
        ordered = [atoms for _, atoms in sorted(self.frames, key=lambda entry: entry[0])]
        stretches = np.array_split(np.arange(len(ordered)), count)
        return [ordered[self._rng.choice(stretch)] for stretch in stretches if len(stretch)]

    def remove(self, taken: Sequence[Atoms]) -> None:
        self.frames = [entry for entry in self.frames if not any(entry[1] == atoms for atoms in taken)]


class SamplingTask(Task):
    """It runs until an atom is new, and asks for the most useful of the frames on the way.

    Once it has run through, frames at random from all of it are the exam.
    """

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._all = Reservoir(TASK_FRAMES, setting.rng)
        self._is_through = False
        self._blow_ups = 0

    @abstractmethod
    def _run(self, again: bool) -> bool:
        """Go on or, if `again`, start over, and show `_see` the frames. Say whether it is through."""

    def seeds(self) -> list[Atoms]:
        starts, rng = self.setting.starts, self.setting.rng
        strengths = np.linspace(0, 1, max(2, math.ceil(SEEDS / len(starts))))
        return [
            request(shaken(atoms, strength, "move_mask" not in atoms.arrays, rng), SEED, index)
            for strength, (index, atoms) in product(strengths, enumerate(starts))
        ]

    def error(self, label: Atoms, outputs: Outputs[np.ndarray]) -> float:
        return label.info["learn_rmse"]

    def tolerance(self, labels: Sequence[Atoms]) -> float:
        return self.setting.learning.tolerance or self._default_tolerance(labels)

    def _default_tolerance(self, labels: Sequence[Atoms]) -> float:
        """The tests tell the task's forces best. Before them, whatever frames there are stand in."""
        tests = [label for label in labels if label.info.get("learn_reason") == TEST]
        forces = [label.arrays["forces"] for label in tests or labels if "forces" in label.arrays]
        scale = np.sqrt(np.mean(np.concatenate(forces) ** 2)) if forces else 1.0
        return max(LEAST_TOLERANCE, RELATIVE_TOLERANCE * float(scale))

    def attempt(self, labels: Sequence[Atoms], room: int) -> Attempt:
        setting, tolerance = self.setting, self.tolerance(labels)
        self._limit = setting.learning.max_uncertainty or NEW * max(
            tolerance, self._default_tolerance(labels)
        )
        self._leg, self._new = Reservoir(LEG_FRAMES, setting.rng), list[Atoms]()
        self._cause: str | None = None  # of a blow-up
        if not self._is_through or len(self._all.frames) < 2 * EXAM_FRAMES:
            self._is_through = self._run(again=self._is_through)
        if any(label_of(atoms, labels) for atoms in self._new):
            self._new, self._cause = [], "a frame is still new once it is labelled; raise --max-uncertainty"
        self._blow_ups = self._blow_ups + 1 if self._cause else 0
        sample = self._all if self._is_through else self._leg
        sample.frames = [entry for entry in sample.frames if not setting.is_wreck(entry[1])]
        if self._blow_ups >= MAX_BLOW_UPS or not (sample.frames or self._new):
            raise SimulationError(
                f"learning makes no headway: {self._cause or 'the task shows no sound frame'}"
            )

        # While the picks turn out no worse than the tolerance, one at a time is enough.
        is_learning = latest_error(labels, np.inf, UNCERTAIN) > tolerance
        count = min(room, max(setting.learning.workers or 1, round(is_learning * BATCH_SHARE * len(labels))))
        is_stopped = bool(self._new or self._cause)
        useful = self._most_useful([atoms for _, atoms in sample.frames], tolerance, count, is_stopped)
        sample.remove(useful)
        # Frames that should be wrong can wait, if the model's errors so far say that it may pass.
        is_exam = self._is_through and (not useful or latest_error(labels, 0.0) < tolerance)
        tests = sample.draw(EXAM_FRAMES if is_exam else 1) if not is_stopped else []
        for atoms in tests:
            atoms.info["learn_reason"] = TEST
        requests = (tests if is_exam else [*useful, *tests])[:room]
        self._all.remove(requests)
        return Attempt(requests, is_exam and len(requests) == len(tests) > 0)

    def _most_useful(
        self, frames: list[Atoms], tolerance: float, count: int, is_stopped: bool
    ) -> list[Atoms]:
        student = self.setting.student
        assert student.model is not None
        # An uncertainty is the length of a force's error, and the tolerance is for its components.
        errors = [np.asarray(outputs.uncertainty) / math.sqrt(3) for outputs in student.predict(frames)]
        doubts = np.array([max(np.sqrt(np.mean(each**2)), each.max() / ONE_ATOM) for each in errors])
        pool = [
            *self._new,
            *(atoms for atoms, doubt in zip(frames, doubts, strict=True) if doubt > tolerance),
        ]
        if not pool:
            return [frames[doubts.argmax()]] if is_stopped else []
        chosen = select(
            student.model, pool, min(count, len(pool)), **options_of(ComputeOptions, self.setting.options)
        )
        return [pool[index] for index in chosen]

    def _see(self, atoms: Atoms, uncertainty: np.ndarray, start: int) -> None:
        if (largest := uncertainty.max()) <= self._limit:
            self._leg.offer(atoms, start)
            self._all.offer(atoms, start)
            return
        if (largest <= WILD * self._limit or not self._leg.frames) and not self.setting.is_wreck(atoms):
            self._new.append(request(atoms, UNCERTAIN, start))
        else:
            self._cause = f"an atom's uncertainty leapt to {largest:.3g} eV/Å; try a shorter timestep"
        raise Interruption


class Dynamics(SamplingTask):
    """One run of `md` for each start and temperature. Its last frame on disk is its last trusted state."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        shared = options_of(DynamicsOptions, setting.options) | options_of(FieldOptions, setting.options)
        pairs = list(product(range(len(setting.starts)), np.array(shared.get("temperature"), object).ravel()))
        self._runs = []
        for number, (start, temperature) in enumerate(pairs, 1):
            options = shared | {"temperature": temperature, "seed": (shared.get("seed") or 0) + number - 1}
            self._settings = choose(DynamicsOptions, options)
            refuse_contradictions(self._settings, setting.starts[start], "the start")
            repeated(setting.starts[start], self._settings.repeat, "the start")
            path = setting.file("md.xyz" if len(pairs) == 1 else f"md-{number}.xyz")
            self._runs.append((start, options | options_of(ComputeOptions, setting.options), path))
        self._steps = [0] * len(self._runs)

    def recall(self) -> None:
        for run, (start, _, path) in enumerate(self._runs):
            with suppress(CutOffError):
                for atoms in read_extxyz(str(path)) if path.exists() else ():
                    self._all.offer(atoms, start)
                    self._steps[run] = int(atoms.info.get("step", 0))

    def seeds(self) -> list[Atoms]:
        return [repeated(atoms, self._settings.repeat, "the start") for atoms in super().seeds()]

    def _run(self, again: bool) -> bool:
        total, interval = self._settings.steps, self._settings.interval
        through = []
        for run, (start, options, path) in enumerate(self._runs):
            if again:
                options["seed"], self._steps[run] = int(self.setting.rng.integers(2**62)), 0
            done = self._steps[run]
            end = done + interval * math.ceil(max(FIRST_LEG, min(done, total // LEGS)) / interval)

            def watch(motion: Motion, run: int = run, start: int = start, end: int = end) -> None:
                if motion.step > end:
                    raise Interruption
                assert motion.outputs.uncertainty is not None
                self._see(motion.atoms, motion.outputs.uncertainty, start)
                if motion.step % interval == 0 or motion.step == total:
                    self._steps[run] = motion.step
                    self.fraction = sum(self._steps) / max(1, total * len(self._runs))
                    self.simulated_fs = sum(self._steps) * self._settings.timestep
                    self.setting.show()

            model, atoms = self.setting.student.model, self.setting.starts[start]
            assert model is not None
            try:
                with quiet(), suppress(Interruption):
                    simulate(
                        model, atoms, path, not again, again, options, watcher=Watcher(WATCH_INTERVAL, watch)
                    )
                    through.append(run)
            except SimulationError as error:
                self._cause = str(error)
        return len(through) == len(self._runs)

    def finish(self, labels: Sequence[Atoms]) -> dict[str, Any]:
        simulated = sum(self._steps) * self._settings.timestep
        return {"files": [str(path) for _, _, path in self._runs if path.exists()], "simulated_fs": simulated}


class WatchedCalculator(SymmForceCalculator):
    """It shows each structure to `see`, as do its copies."""

    see: Callable[[Atoms, np.ndarray], None]

    def calculate(self, *arguments: Any, **keywords: Any) -> None:
        super().calculate(*arguments, **keywords)
        assert self.atoms is not None
        self.see(self.atoms, self.results["uncertainty"])


class OwnTask(SamplingTask):
    """The user's function, which starts over in each attempt. Structures that it returns are its result."""

    def __init__(self, setting: Setting, function: Callable, takes_a_list: bool) -> None:
        super().__init__(setting)
        self._function, self._takes_a_list = function, takes_a_list
        self._result: Any = None

    def _run(self, again: bool) -> bool:
        setting = self.setting
        assert setting.student.model is not None
        options = options_of(ComputeOptions, setting.options) | options_of(FieldOptions, setting.options)
        structures = [as_ase_atoms(atoms.copy()) for atoms in setting.starts]
        for index, atoms in enumerate(structures):
            atoms.calc = WatchedCalculator(setting.student.model, **options)
            atoms.calc.see = lambda atoms, uncertainty, index=index: self._see(atoms, uncertainty, index)
        arguments = structures if self._takes_a_list else structures[0], structures[0].calc
        self._all = Reservoir(TASK_FRAMES, setting.rng)
        with suppress(Interruption):
            self._result = self._function(*arguments[: len(inspect.signature(self._function).parameters)])
            self.fraction = 1.0
            return True
        return False

    def attempt(self, labels: Sequence[Atoms], room: int) -> Attempt:
        self._is_through = False  # What it does may depend on the model.
        return super().attempt(labels, room)

    def finish(self, labels: Sequence[Atoms]) -> dict[str, Any]:
        frames = [self._result] if isinstance(self._result, Atoms) else self._result
        if (
            not isinstance(frames, list | tuple)
            or not frames
            or not all(isinstance(each, Atoms) for each in frames)
        ):
            return {"files": []}
        write_structures(path := self.setting.file("task.xyz"), [atoms.copy() for atoms in frames])
        return {"files": [str(path)]}
