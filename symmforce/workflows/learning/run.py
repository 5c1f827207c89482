"""`learn`: from its arguments to the teacher, the student and the task that `loop.py` works with."""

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
from symmforce.data.formats.ase_io import detached
from symmforce.data.neighbors import find_neighbors
from symmforce.data.reading import Source, listed, load_frames, read, structures_of
from symmforce.dynamics.start import starting_atoms
from symmforce.errors import DataWarning, InputError
from symmforce.files import FilePath, locked
from symmforce.options import (
    LEARNING_GROUPS,
    ComputeOptions,
    DataOptions,
    FitOptions,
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
    if task:
        given["task"] = "own" if callable(task) else task
    sources, frames = listed(start), [] if data is None else listed(data)
    with ExitStack() as stack:
        files = LearningFiles(
            Path(output or Path(stack.enter_context(tempfile.TemporaryDirectory()), "model"))
        )
        stack.enter_context(locked(files.model))
        is_resumed = files.check([*sources, *frames, init], resume, overwrite)
        stored = files.stored_options() if is_resumed else {}
        given = {name: value for name, value in stored.items() if name not in OF_THE_MACHINE} | given
        starts = _starts(sources, given)
        given |= _identity(starts, given, init is not None, bool(frames), stored, files)
        settings = choose(LearnOptions, given)

        teacher = Teacher(calculator, wants_dipoles=bool(given.get("charges")))
        has_workers = executor is None and (settings.workers or 1) > 1
        is_apart = has_workers or settings.timeout is not None
        teacher.check(travels=is_apart)
        if has_workers:
            executor = stack.enter_context(ThreadPoolExecutor(settings.workers))
        stack.callback(stop_calls)

        # A resumed run must not draw the numbers of its beginning again.
        rng = np.random.default_rng(
            [choose(FitOptions, given).seed, len(list(files.calls.glob("*"))) * is_resumed]
        )
        student = _student(given, init, frames)
        setting = Setting(
            starts, student, settings, given, files.stem, rng, WreckTest(starts), lambda: loop.show()
        )
        chosen = _task(task, setting, takes_a_list=isinstance(start, list | tuple))

        if not is_resumed:  # All that can be refused has been by now.
            files.start_anew()
        files.store_options(given)
        library = Library(files.labels, files.calls, teacher, executor, is_apart, settings.timeout)
        loop = Loop(chosen, library, files if output else None, progress)
        changed = {name for name, value in given.items() if as_plain(value) != stored.get(name)}
        return loop.run(has_new_options=bool(changed.difference(OF_THE_MACHINE)))


def _identity(
    starts: list[Atoms],
    options: dict[str, Any],
    has_init: bool,
    has_data: bool,
    stored: dict[str, Any],
    files: LearningFiles,
) -> dict[str, Any]:
    """What a resumed run must have in common with its beginning."""
    digest = zlib.crc32(b"".join(atoms.numbers.astype("int64").tobytes() for atoms in starts))
    identity = {"start": digest, "task": options.get("task", "md"), "init": has_init, "data": has_data}
    for name, value in identity.items():
        if stored.get(name, value) != value:
            advice = f"give that again, or give {files.labels} as --data with a new output"
            raise InputError(f"{files.model}: was begun with another {name}; {advice}")
    return identity


def _starts(items: list[FilePath | Atoms], options: dict[str, Any]) -> list[Atoms]:
    """Of each file its last frame, unless it alone holds a path."""
    found = [structures_of(item, choose(ReadOptions, options)) for item in items]
    is_path = len(items) == 1 and options.get("task") == "neb"
    starts = []
    for location, atoms in found[0] if is_path else [frames[-1] for frames in found]:
        starts.append(starting_atoms(detached(atoms), location))
        find_neighbors(atoms, 2.0, location=location)  # It refuses atoms that coincide.
    if not starts:
        raise InputError("learn needs a structure to start from")
    return starts


def _student(
    options: dict[str, Any], init: Potential | FilePath | None, data: list[FilePath | Atoms]
) -> Student:
    choose(ModelOptions, options)
    parent = None if init is None else as_potential(init)
    if parent:
        parent.required_uncertainty()
    frames = read(data, **options_of(DataOptions, options)) if data else []
    if frames and not options.get("keep_bad_frames"):
        frames = _sound(frames)
    fitting = (
        options_of(ModelOptions, options)
        | options_of(ComputeOptions, options)
        | {"seed": options.get("seed")}
    )
    return Student(fitting, Compute.choose(**options), parent, frames)


def _sound(structures: list[Atoms]) -> list[Atoms]:
    """Without the bad frames, as `train` would leave them out."""
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # Reading has warned already.
        frames = load_frames(structures)
    if bad := find_bad_frames(frames):
        warnings.warn(bad_frames_warning(frames, bad, False), DataWarning, stacklevel=4)
    return [atoms for index, atoms in enumerate(structures) if index not in bad]


def _task(task: str | Callable | None, setting: Setting, takes_a_list: bool) -> Task:
    if callable(task):
        return OwnTask(setting, task, takes_a_list)
    if (name := setting.options["task"]) not in TASKS:
        raise InputError(f"task must be one of {', '.join(TASKS)} or, in Python, a function, not {name!r}")
    return TASKS[name](setting)
