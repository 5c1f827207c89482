"""`learn`: from its arguments to the teacher, the student and the task that `loop.py` works with."""

import tempfile
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.compute import Compute
from symmforce.data.formats.ase_io import detached
from symmforce.data.neighbors import find_neighbors
from symmforce.data.reading import Source, listed, read, structures_of
from symmforce.dynamics.start import starting_atoms
from symmforce.errors import InputError
from symmforce.files import FilePath, locked
from symmforce.options import (
    LEARNING_GROUPS,
    ComputeOptions,
    DataOptions,
    LearnOptions,
    ModelOptions,
    ReadOptions,
    choose,
    options_of,
    refuse_unknown,
)
from symmforce.potential import Potential, as_potential
from symmforce.workflows.learning.files import LearningFiles
from symmforce.workflows.learning.library import Library
from symmforce.workflows.learning.loop import LearningProgress, Loop
from symmforce.workflows.learning.sampling import Dynamics, OwnTask
from symmforce.workflows.learning.stationary import Band, Relaxation
from symmforce.workflows.learning.structures import WreckTest
from symmforce.workflows.learning.student import Student
from symmforce.workflows.learning.task import Setting, Task
from symmforce.workflows.learning.teacher import Teacher, stop_calls
from symmforce.workflows.plain import as_plain

TASKS: dict[str, Callable[[Setting], Task]] = {"md": Dynamics, "relax": Relaxation, "neb": Band}
OF_THE_MACHINE = "device", "backend", "threads", "workers"  # A resumed run does not inherit these.


def learn(
    start: Source,
    calculator: Any,
    output: FilePath | None = None,
    *,
    task: str | Callable | None = None,
    init: Potential | FilePath | None = None,
    data: Source | None = None,
    executor: Executor | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Callable[[LearningProgress], None] | None = None,
    **options: Any,
) -> Potential:
    """A model for a task, from as few calls of an ASE calculator as it needs. See docs/learning.md.

    The options are the flags of `symmforce learn`. `task` is "md", "relax", "neb" or a function. The model's
    `metadata["learning"]` says why the run stopped. Without `output`, no label and no result is kept.
    """
    refuse_unknown(options, LEARNING_GROUPS)
    if resume and output is None:
        raise InputError("resume needs the output of the run to go on with")
    given = {name: value for name, value in options.items() if value is not None}
    given |= {"task": "own" if callable(task) else task} if task else {}
    with ExitStack() as stack:
        files = LearningFiles(
            Path(output or Path(stack.enter_context(tempfile.TemporaryDirectory()), "model"))
        )
        stack.enter_context(locked(files.model))
        files.check([*listed(start), *listed(data or []), init], resume, overwrite)
        starts = _starts(start, given)
        stored = files.stored_options(starts) if resume else {}
        given = {name: value for name, value in stored.items() if name not in OF_THE_MACHINE} | given
        if stored.get("task", "md") != given.get("task", "md") and stored:
            raise InputError(f"{output}: was begun with another task; give {files.labels} as --data instead")
        settings = choose(LearnOptions, given)
        student = _student(given, init, data)

        teacher = Teacher(calculator, wants_dipoles=bool(given.get("charges")))
        is_apart = settings.timeout is not None or (executor is None and (settings.workers or 1) > 1)
        teacher.check(travels=is_apart)
        if executor is None and (settings.workers or 1) > 1:
            executor = stack.enter_context(ThreadPoolExecutor(settings.workers))
        stack.callback(stop_calls)
        rng = np.random.default_rng(
            [
                given.get("seed", 0),
                *([files.labels.stat().st_size] if resume and files.labels.exists() else []),
            ]
        )
        setting = Setting(
            starts, student, settings, given, files.stem, rng, WreckTest(starts), lambda: loop.show()
        )
        make_task = _task_maker(task, given, isinstance(start, list | tuple))
        if not resume:
            make_task(setting)  # It may refuse its options, which must come before anything is moved.
            files.start_anew()
        chosen = make_task(setting)
        files.store_options(given, starts)
        library = Library(files.labels, files.calls, teacher, executor, is_apart, settings.timeout)
        loop = Loop(chosen, library, files if output else None, progress)
        return loop.run(
            has_new_options=any(
                as_plain(value) != stored.get(name)
                for name, value in given.items()
                if name not in OF_THE_MACHINE
            )
        )


def _starts(source: Source, options: dict[str, Any]) -> list[Atoms]:
    """Of each file its last frame, unless it alone holds a path."""
    items = listed(source)
    found = [structures_of(item, choose(ReadOptions, options)) for item in items]
    is_path = len(items) == 1 and options.get("task") == "neb"
    starts = []
    for location, atoms in found[0] if is_path else [frames[-1] for frames in found]:
        starts.append(starting_atoms(detached(atoms), location))
        find_neighbors(atoms, 2.0, location=location)  # It refuses atoms that coincide.
    if not starts:
        raise InputError("learn needs a structure to start from")
    return starts


def _student(options: dict[str, Any], init: Potential | FilePath | None, data: Source | None) -> Student:
    choose(ModelOptions, options)
    parent = None if init is None else as_potential(init)
    if parent:
        parent.required_uncertainty()
    frames = read(data, **options_of(DataOptions, options)) if data else []
    fitting = (
        options_of(ModelOptions, options)
        | options_of(ComputeOptions, options)
        | {"seed": options.get("seed")}
    )
    return Student(fitting, Compute.choose(**options), parent, frames)


def _task_maker(
    task: str | Callable | None, options: dict[str, Any], takes_a_list: bool
) -> Callable[[Setting], Task]:
    if callable(task):
        return lambda setting: OwnTask(setting, task, takes_a_list)
    if (name := options.get("task", "md")) not in TASKS:
        raise InputError(f"task must be one of {', '.join(TASKS)} or, in Python, a function, not {name!r}")
    return TASKS[name]
