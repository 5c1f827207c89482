"""`learn`: from its arguments to the teacher, the student and the task that `loop.py` works with."""

import logging
import tempfile
import warnings
import zlib
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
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
from symmforce.dynamics.start import read_starts
from symmforce.errors import DataWarning, InputError
from symmforce.files import FilePath
from symmforce.inference.evaluator import evaluate_frames
from symmforce.options.declaring import choose, refuse_unknown, without_none
from symmforce.options.dynamics import DynamicsOptions, FieldOptions, PrecisionOptions
from symmforce.options.learning import LEARNING_GROUPS, LearnOptions
from symmforce.options.reading import DataOptions, ReadOptions
from symmforce.options.training import FitOptions, ModelOptions
from symmforce.potential import Potential, as_potential, load
from symmforce.results import as_plain
from symmforce.runs.journal import Journal
from symmforce.runs.resuming import Values, kept_options, resumed_options
from symmforce.teachers.processes import watched
from symmforce.teachers.states import agreed_state, in_state
from symmforce.teachers.store import Calling, LabelStore
from symmforce.teachers.teacher import Teacher
from symmforce.training.charges import without_undefined_dipoles
from symmforce.training.plan import Lineage, Plan, options_of_parent
from symmforce.workflows.borrow.baseline import Baseline
from symmforce.workflows.learn.barrier import Barrier
from symmforce.workflows.learn.checks import heeded_state, refuse_another_teacher
from symmforce.workflows.learn.dynamics import Dynamics
from symmforce.workflows.learn.files import LearningFiles
from symmforce.workflows.learn.loop import NO_STRESS, LearningProgress, Loop
from symmforce.workflows.learn.melting import Melting
from symmforce.workflows.learn.own_task import OwnTask
from symmforce.workflows.learn.properties import properties_task
from symmforce.workflows.learn.stationary import Relaxation
from symmforce.workflows.learn.student import Student
from symmforce.workflows.learn.task import Setting, Task
from symmforce.workflows.structures import Plausibility

logger = logging.getLogger(__name__)

TASKS: dict[str, Callable[[Setting], Task]] = {
    "md": Dynamics,
    "relax": Relaxation,
    "neb": Barrier,
    "melt": Melting,
    "properties": properties_task,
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
    """A model for a task, from as few calls of an ASE calculator as it needs. See docs/learning.md.

    The options are the flags of `symmforce learn`. `task` is one of `TASKS`, or a function. The model's
    `metadata["learning"]` says why the run stopped. Without `output`, no label and no result is kept.
    """
    refuse_unknown(options, LEARNING_GROUPS)
    if resume and output is None:
        raise InputError("resume needs the output of the run to go on with")
    sources = listed(start)
    frames = [] if data is None else listed(data)
    with ExitStack() as stack:
        path = output or Path(stack.enter_context(tempfile.TemporaryDirectory()), "model")
        files = LearningFiles(Path(path))
        is_resumed = stack.enter_context(files.claim([*sources, *frames, init], resume, overwrite))
        stored = files.stored_options() if is_resumed else {}
        given = (
            resumed_options(options, stored, LEARNING_GROUPS, files.model)
            if stored
            else without_none(options)
        )
        task = "neb" if task == "barrier" else task
        name = "own" if callable(task) else task or stored.get("task", "md")
        located = _starts(sources, choose(ReadOptions, given), is_path=name == "neb")
        digest = zlib.crc32(b"".join(atoms.numbers.astype("int64").tobytes() for _, atoms in located))
        identity = {"start": digest, "task": name, "init": init is not None, "data": bool(frames)}
        identity["baseline"] = baseline is not None
        _refuse_another_run(identity, stored, files)

        settings = choose(LearnOptions, given)
        student = _student(given, init, frames)
        teacher = Teacher(calculator, student.has_charges, choose(DataOptions, given).free_energy)
        has_workers = executor is None and (settings.workers or 1) > 1
        is_apart = has_workers or settings.timeout is not None
        traits = teacher.examine(travels=is_apart)
        states = stored.get("states") or [
            agreed_state(atoms, traits.state, place) for place, atoms in located
        ]
        # A resumed run must not draw the numbers of its beginning again.
        calls_so_far = len(list(files.calls.glob("*"))) if is_resumed else 0
        rng = np.random.default_rng([choose(FitOptions, given).seed, calls_so_far])

        def task_in(states: list[dict[str, float]]) -> Task:
            starts = [in_state(atoms, state) for (_, atoms), state in zip(located, states, strict=True)]
            if given.get("charges") is None and not student.has_charges:
                refuse_mixed_states([*student.data, *(Frame(atoms, file="the starts") for atoms in starts)])
            setting = Setting(
                starts=starts,
                student=student,
                learning=settings,
                dynamics=_dynamics(given),
                field=choose(FieldOptions, given),
                stem=files.stem,
                rng=rng,
                is_unphysical=Plausibility(starts),
                show_progress=lambda: loop.show_progress(),
                ask=lambda requests: loop.ask(requests),
                precision=choose(PrecisionOptions, given).precision,
                journal=Journal(files.journal, is_resumed and files.journal.exists()),
            )
            return _task(
                task if callable(task) else name, setting, takes_a_list=isinstance(start, list | tuple)
            )

        if task_in(states).needs_stress and not traits.may_have_stress:
            raise InputError(NO_STRESS)
        kept = as_plain(kept_options(given, LEARNING_GROUPS)) | identity | {"teacher": traits.fingerprint}
        if is_resumed and files.model.exists():
            with warnings.catch_warnings(action="ignore", category=DataWarning):  # It may be unfinished.
                model = load(files.model)
            if model.metadata.get("learning", {}).get("stopped") and kept.items() <= stored.items():
                return _finished_already(model, files)

        if baseline is not None:
            cheap = stack.enter_context(Baseline(baseline, student.compute.threads, files.borrowed))
            student.borrow_from(cheap)
            if is_resumed:
                cheap.recall()

        # All that can be refused without a call has been by now.
        if not is_resumed:
            files.start_anew()
        if has_workers:
            executor = stack.enter_context(ThreadPoolExecutor(settings.workers))
        stack.enter_context(watched(files.calls.absolute()))
        store = LabelStore(files.labels, files.calls, teacher, Calling(executor, is_apart, settings.timeout))
        if store.labels and stored.get("teacher") != traits.fingerprint:
            refuse_another_teacher(store, files.model)
        if "states" not in stored:
            states = [
                heeded_state(atoms, state, traits.state, store)
                for (_, atoms), state in zip(located, states, strict=True)
            ]
        files.store_options(kept | {"states": states})
        if is_resumed and files.model.exists():
            student.recall(model, store.labels)
        loop = Loop(task_in(states), store, files.model if output else None, progress)
        model = loop.run()
        if output:
            _write_report(files, student, store.labels)
    if model.metadata["learning"]["stopped"] != "converged":
        message = f"learning stopped at max_labels = {len(store.labels)}, before it had converged"
        warnings.warn(f"{message}; --resume with a higher --max-labels goes on", DataWarning, stacklevel=2)
    return model


def _finished_already(model: Potential, files: LearningFiles) -> Potential:
    """Its files are named as they lie now, since the folder may have moved."""
    logger.info("%s is finished already.", files.model)
    record = model.metadata["learning"]
    record["files"] = [str(files.model.with_name(Path(file).name)) for file in record.get("files", [])]
    return model


def _refuse_another_run(identity: Values, stored: Values, files: LearningFiles) -> None:
    for name, value in identity.items():
        if stored.get(name, value) != value:
            advice = f"give that again, or give {files.labels} as --data with a new output"
            raise InputError(f"{files.model}: was begun with another {name}; {advice}")


def _starts(items: list[FilePath | Atoms], options: ReadOptions, is_path: bool) -> list[tuple[str, Atoms]]:
    """Of each file its last frame, unless it alone holds a path. Each comes after its location."""
    starts = read_starts(items, options, is_path)
    for location, atoms in starts:
        find_neighbors(atoms, 2.0, location=location)  # It refuses atoms that coincide.
    if not starts:
        raise InputError("learn needs a structure to start from")
    return starts


def _dynamics(given: Values) -> list[DynamicsOptions]:
    temperatures = np.array(given.get("temperature"), object).ravel()
    return [choose(DynamicsOptions, {**given, "temperature": temperature}) for temperature in temperatures]


def _student(
    given: dict[str, Any], init: Potential | FilePath | None, data: list[FilePath | Atoms]
) -> Student:
    parent = None if init is None else as_potential(init)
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
    if callable(task):
        return OwnTask(setting, task, takes_a_list)
    if task not in TASKS:
        raise InputError(f"task must be one of {', '.join(TASKS)} or, in Python, a function, not {task!r}")
    if setting.precision and task != "melt":
        raise InputError("in learn, precision is for the task melt; a model's own is --tolerance")
    return TASKS[task](setting)


def _write_report(files: LearningFiles, student: Student, labels: list[Atoms]) -> None:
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
