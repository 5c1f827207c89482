"""`learn`: from its arguments to the teacher, the student and the task that `loop.py` works with."""

import logging
import tempfile
import warnings
import zlib
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.compute import Compute
from symmforce.data.checks.bad_frames import bad_frames_warning, find_bad_frames
from symmforce.data.checks.unused import refuse_mixed_states
from symmforce.data.frame import Frame
from symmforce.data.neighbors import find_neighbors
from symmforce.data.reading import Source, listed, load_frames
from symmforce.dynamics.start import starting_atoms
from symmforce.errors import DataWarning, InputError
from symmforce.files import FilePath
from symmforce.inference.evaluator import evaluate_frames
from symmforce.options.declaring import choose
from symmforce.options.dynamics import BiasOptions, DynamicsOptions, FieldOptions, PrecisionOptions
from symmforce.options.free_energy import FreeEnergyOptions
from symmforce.options.learning import LEARNING_GROUPS, FigureOptions, LearnOptions, TeacherOptions
from symmforce.options.reading import DataOptions
from symmforce.options.training import FitOptions, ModelOptions
from symmforce.potential import Potential, load
from symmforce.results import as_plain
from symmforce.runs.journal import refuse_another
from symmforce.runs.resuming import Values, kept_options
from symmforce.teachers.query import Query
from symmforce.teachers.states import in_state
from symmforce.teachers.store import LabelStore
from symmforce.training.charges import without_undefined_dipoles
from symmforce.training.dataset import fingerprint
from symmforce.training.plan import Lineage, Plan, options_of_parent
from symmforce.workflows.borrow.baseline import Baseline
from symmforce.workflows.learn.adsorption import Sites, are_sites, with_references
from symmforce.workflows.learn.barrier import Barrier
from symmforce.workflows.learn.checks import refuse_another_teacher
from symmforce.workflows.learn.conductivity import conduction_task
from symmforce.workflows.learn.crystal.task import Crystal
from symmforce.workflows.learn.dynamics import Dynamics
from symmforce.workflows.learn.engagement import SETTLED, Engagement
from symmforce.workflows.learn.files import LearningFiles
from symmforce.workflows.learn.loop import NO_STRESS, TEACHER_SECONDS, LearningProgress, Loop
from symmforce.workflows.learn.melting import Melting
from symmforce.workflows.learn.molecule import Visits
from symmforce.workflows.learn.own_task import OwnTask
from symmforce.workflows.learn.stationary import Relaxation
from symmforce.workflows.learn.student import Student
from symmforce.workflows.learn.task import Setting, Task
from symmforce.workflows.learn.umbrellas import Umbrellas
from symmforce.workflows.opening import Inputs, Run, open_run
from symmforce.workflows.properties.run import crystal_or_molecule
from symmforce.workflows.structures import Plausibility

logger = logging.getLogger(__name__)


def _properties(setting: Setting) -> Task:
    if len(setting.starts) > 1:
        raise InputError("the task properties takes one crystal or molecule")
    atoms = crystal_or_molecule(setting.starts[0], "the start")
    return Crystal(setting, atoms) if atoms.pbc.any() else Visits(setting, atoms)


TASKS: dict[str, Callable[[Setting], Task]] = {
    "md": Dynamics,
    "relax": Relaxation,
    "neb": Barrier,
    "melt": Melting,
    "properties": _properties,
    "conductivity": conduction_task,
}


def learn(
    start: Source,
    calculator: Any,
    output: FilePath | None = None,
    *,
    task: str | Callable | None = None,
    init: Potential | FilePath | None = None,
    data: Source | None = None,
    baseline: Any = None,
    executor: Executor | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Callable[[LearningProgress], None] | None = None,
    **options: Any,
) -> Potential:
    """Learn a model for a task, from as few calls of an ASE calculator as it needs. See docs/learning.md.

    The options are the flags of `symmforce learn`. `task` is one of `TASKS`, or a function. The model's
    `metadata["learning"]` says why the run stopped. Without `output`, no label and no result is kept.
    """
    if resume and output is None:
        raise InputError("resume needs the output of the run to go on with")
    if options.get("submit") == "later" and output is None:
        raise InputError("submit needs an output, beside which the calls can wait")
    frames = [] if data is None else listed(data)
    with ExitStack() as stack:
        files = LearningFiles(
            Path(output or Path(stack.enter_context(tempfile.TemporaryDirectory()), "model"))
        )
        stored = files.stored_options() if resume else {}
        task = "neb" if task == "barrier" else task or stored.get("task", "md")
        takes_all = bool if task == "neb" else are_sites if task == "relax" else None
        inputs = Inputs(init, listed(start), takes_all, frames)
        run = stack.enter_context(
            open_run(LEARNING_GROUPS, options, inputs, files.of_run(), resume, overwrite)
        )
        learning = Learning(run, files, stored, task, frames, takes_a_list=isinstance(start, list | tuple))
        learning.engage(calculator, baseline, executor)
        if finished := learning.finished_model():
            return finished
        model = learning.learn(progress, keeps_files=bool(output))
    if (record := model.metadata["learning"])["stopped"] == "missed":
        message = "learning has not brought every figure to agree with the teacher; the table says which"
        warnings.warn(message, DataWarning, stacklevel=2)
    elif record["stopped"] != "converged":
        message = f"learning stopped at max_labels = {record['labels']}, before it had converged"
        warnings.warn(f"{message}; --resume with a higher --max-labels goes on", DataWarning, stacklevel=2)
    return model


class Learning:
    """An open run. Nothing is written and no call is made before `learn`, so a refusal costs nothing."""

    def __init__(
        self,
        run: Run,
        files: LearningFiles,
        stored: Values,
        task: str | Callable,
        data: list,
        takes_a_list: bool,
    ) -> None:
        self._run, self._files, self._stored = run, files, stored
        self._task, self._takes_a_list = task, takes_a_list
        given = [atoms for _, atoms in run.structures]
        self._sites = (
            [str(atoms.info["site"]) for atoms in given] if task == "relax" and are_sites(given) else []
        )
        located = with_references(run.structures) if self._sites else run.structures
        self._starts = [(location, starting_atoms(atoms, location)) for location, atoms in located]
        if not self._starts:
            raise InputError("learn needs a structure to start from")
        for location, atoms in self._starts:
            find_neighbors(atoms, 2.0, location=location)  # It refuses atoms that coincide.
        # Earlier releases know a run by these, and by `baseline`.
        elements = zlib.crc32(b"".join(atoms.numbers.astype("int64").tobytes() for _, atoms in self._starts))
        name = "own" if callable(task) else task
        self._kept: dict[str, Any] = {
            "start": elements,
            "task": name,
            "init": run.model is not None,
            "data": bool(data),
        }
        refuse_another(self._kept, stored, files.model)
        self._student = _student(run.options, run.model, data)
        run.journal.belongs_to(data=fingerprint(self._student.data))
        # A resumed run must not draw the numbers of its beginning again.
        calls_so_far = len(list(files.calls.glob("*"))) if run.is_resumed else 0
        self._rng = np.random.default_rng([run.choose(FitOptions).seed, calls_so_far])

    def engage(self, calculator: Any, baseline: Any, executor: Executor | None) -> None:
        """Make the teacher and any baseline, and refuse them if they do not suit the run."""
        run, files, student = self._run, self._files, self._student
        refuse_another({"baseline": baseline is not None}, self._stored, files.model)
        self._engagement = Engagement(run, calculator, student, executor, files.calls)
        self._engagement.take_up(self._starts, self._stored)
        traits, timeout = self._engagement.teacher.traits, run.choose(TeacherOptions).timeout
        if self._new_task().needs_stress and not traits.may_have_stress:
            raise InputError(NO_STRESS)
        self._kept |= {"baseline": baseline is not None, "teacher": traits.fingerprint}
        self._kept |= as_plain(kept_options(run.options, LEARNING_GROUPS))
        if baseline is not None:
            cheap = Baseline(baseline, student.compute.threads, files.borrowed, timeout or TEACHER_SECONDS)
            student.borrow_from(run.until_the_end.enter_context(cheap))
            if run.is_resumed:
                cheap.recall()

    def finished_model(self) -> Potential | None:
        """Return the model if it needs no more. Its files are named anew, since the folder may have moved."""
        model = self._saved_model()
        record = model.metadata.get("learning", {}) if model else {}
        if not record.get("stopped") or not self._kept.items() <= self._stored.items():
            return None
        logger.info("%s is finished already.", self._files.model)
        record["files"] = [
            str(self._files.model.with_name(Path(file).name)) for file in record.get("files", [])
        ]
        return model

    def learn(self, progress: Callable[[LearningProgress], None] | None, keeps_files: bool) -> Potential:
        files, engagement = self._files, self._engagement
        if not self._run.is_resumed:
            files.start_anew()
        self._store = store = LabelStore(files.labels, files.calls, engagement.teacher, engagement.is_queued)
        is_same_teacher = self._stored.get("teacher") == engagement.teacher.traits.fingerprint
        settled = {name: self._stored[name] for name in SETTLED if name in self._stored and is_same_teacher}
        if not store.labels:  # A run may stop at its first call, and must then go on.
            files.store_options(self._kept | settled)
        self._run.journal.write()
        store.gather()
        if store.labels and not is_same_teacher:
            refuse_another_teacher(store, files.model)
        if "states" not in self._stored:
            engagement.settle_states([atoms for _, atoms in self._starts], store)
        if store.labels:  # A run of an earlier release goes on with whole cells.
            engagement.cuts_out = self._stored.get("cuts_out", False)
        elif "resolution" not in settled:
            engagement.settle_resolution(self._new_task(), store)
        files.store_options(self._kept | engagement.settled)
        if saved := self._saved_model():
            self._student.recall(saved, store.labels)
        self._loop = Loop(self._new_task(), store, files.model if keeps_files else None, progress)
        model = self._loop.run()
        if keeps_files:
            _write_report(files, self._student, store.labels)
        return model

    def _saved_model(self) -> Potential | None:
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # It may be unfinished.
            return load(self._files.model) if self._run.is_resumed and self._files.model.exists() else None

    def _new_task(self) -> Task:
        run, student = self._run, self._student
        starts = [
            in_state(atoms, state)
            for (_, atoms), state in zip(self._starts, self._engagement.states, strict=True)
        ]
        if "charges" not in run.options and not student.has_charges:
            refuse_mixed_states([*student.data, *(Frame(atoms, file="the starts") for atoms in starts)])
        setting = Setting(
            starts=starts,
            student=student,
            learning=run.choose(LearnOptions),
            dynamics=_dynamics(run.options),
            field=run.choose(FieldOptions),
            stem=self._files.stem,
            rng=self._rng,
            is_unphysical=Plausibility(starts),
            show_progress=lambda: self._loop.show_progress(),
            ask=lambda requests: self._loop.ask(requests),
            check=lambda queries: self._loop.check(queries),
            precision=run.choose(PrecisionOptions).precision,
            journal=run.journal,
            figures=run.choose(FigureOptions),
            bias=run.choose(BiasOptions),
            free_energy=run.choose(FreeEnergyOptions),
            width=self._engagement.width,
            resolution=self._engagement.teacher.resolution,
            cuts_out=self._engagement.cuts_out,
        )
        return Sites(setting, self._sites) if self._sites else _task(self._task, setting, self._takes_a_list)


def _dynamics(given: Values) -> list[DynamicsOptions]:
    temperatures = np.array(given.get("temperature"), object).ravel()
    return [choose(DynamicsOptions, {**given, "temperature": temperature}) for temperature in temperatures]


def _student(given: dict[str, Any], parent: Potential | None, data: list[FilePath | Atoms]) -> Student:
    if parent:
        parent.required_uncertainty()
    model = choose(ModelOptions, options_of_parent(given, parent) if parent else given)
    fitting = choose(FitOptions, {name: given.get(name) for name in ("seed", "dielectric_constant")})
    plan = Plan(
        model,
        fitting,
        Compute.choose(**given),
        parent,
        Lineage.of(parent) if parent else None,
        choose(DataOptions, given),
    )
    frames = (
        load_frames(data, plan.reading, charges=plan.has_charges, refuses_wrong_units=True) if data else []
    )
    frames = [frame for frame in without_undefined_dipoles(frames) if frame.labels]
    if frames and not given.get("keep_bad_frames") and (bad := find_bad_frames(frames)):
        warnings.warn(bad_frames_warning(frames, bad, False), DataWarning, stacklevel=3)
        frames = [frame for index, frame in enumerate(frames) if index not in bad]
    return Student(plan, frames)


def _task(task: str | Callable, setting: Setting, takes_a_list: bool) -> Task:
    if setting.bias.plumed and task != "md":
        raise InputError("plumed is for the task md")
    if task == "neb" and setting.free_energy.is_wanted:
        return Umbrellas(setting)
    if setting.free_energy.along or setting.free_energy.between:
        raise InputError("along and between are for the task neb")
    if callable(task):
        return OwnTask(setting, task, takes_a_list)
    if task not in TASKS:
        raise InputError(f"task must be one of {', '.join(TASKS)} or, in Python, a function, not {task!r}")
    if setting.precision and task not in ("melt", "conductivity"):
        raise InputError(
            "in learn, precision is for melt, conductivity and free_energy; a model's own is --tolerance"
        )
    if setting.figures.figures and not (task == "properties" and setting.starts[0].pbc.any()):
        raise InputError("figures is for the task properties of a crystal")
    return TASKS[task](setting)


def _write_report(files: LearningFiles, student: Student, labels: list[Query]) -> None:
    from symmforce.report.page import write_report  # It brings matplotlib, which is slow to import.

    frames = student.data + student.frames_of(labels)
    if frames:
        evaluated = list(
            zip(frames, evaluate_frames(student.model, student.compute, frames, lambda _: True), strict=True)
        )
        seen = len(student.data) + student.trained_on
        sets = {
            name: part for name, part in (("train", evaluated[:seen]), ("test", evaluated[seen:])) if part
        }
        write_report(files.report, files.model.name, student.model, sets, student.compute)
