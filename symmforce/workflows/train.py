"""`train`: from files and options to a model, which may borrow labels from a baseline."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

from symmforce.data.batch import element_indices
from symmforce.data.frame import Frame
from symmforce.data.reading import Source, listed, load_frames, structures_of
from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.options.borrowing import BorrowOptions
from symmforce.options.declaring import choose, refuse_unknown, without_none
from symmforce.options.training import FILE_LISTS, TRAINING_GROUPS, read_config
from symmforce.potential import Potential
from symmforce.training.dataset import Dataset, load_dataset
from symmforce.training.fit import going_on_from
from symmforce.training.history import TrainingProgress
from symmforce.training.plan import DEFAULT_SCHEDULE, Plan, make_plan
from symmforce.training.processes import Processes
from symmforce.training.run import Borrowed, run

BORROWING_SECONDS = 720.0  # the default time of a run with a baseline
LAST_FIT_SHARE = 0.15  # of the time, at least, however long the baseline has taken
# With no baseline, a set of up to this many atoms borrows from the mean of its own fits, if it is given this
# many seconds for each thousand atoms.
FEW_ATOMS, SPARE_SECONDS = 2500, 120.0
MAX_EPOCHS = 300  # over borrowed frames


def train(
    data: Source,
    valid: Source | None = None,
    *,
    output: FilePath | None = None,
    config: FilePath | None = None,
    init: Potential | FilePath | None = None,
    baseline: Any = None,
    baseline_data: Source | None = None,
    pool_start: Source | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Callable[[TrainingProgress], None] | None = None,
    **options: Any,
) -> Potential:
    """Fit a potential to files or `ase.Atoms`. The options are the flags of `symmforce train`, with _ for -.

    Without `valid`, a seeded share of the frames is held out. `init` is a model to fine-tune. With `output`,
    the model is written there, with a checkpoint, a history and a report beside it, also when a
    KeyboardInterrupt ends the run. With an output and no budget, the run goes on until it has converged.
    `baseline` is a cheap calculator to borrow labels from, as docs/borrowing.md describes. Under `torchrun`,
    every process makes the same call and gets the same model; rank 0 alone writes and reports progress.
    """
    refuse_unknown(options, TRAINING_GROUPS)
    processes = Processes.join()
    given = processes.run_on_main(lambda: read_config(config) if config else {})
    given |= without_none(options | {"valid": valid, "output": output, "init": init})
    given |= without_none({"baseline": baseline, "baseline_data": baseline_data, "pool_start": pool_start})
    _refuse_contradictions(given, processes)
    training = listed(data)
    sources = {name: listed(given.get(name, [])) for name in FILE_LISTS}
    inputs = [*training, *(item for items in sources.values() for item in items), config, given.get("init")]
    with ExitStack() as stack:
        plan = make_plan(given, processes, resume, overwrite, inputs, stack)
        dataset = load_dataset(training, sources["valid"], plan)
        has_baseline = "baseline" in given or "baseline_data" in given
        if plan.resumed and has_baseline and not plan.borrowing:
            raise InputError(f"{given['output']}: was begun without a baseline; start anew with --overwrite")
        if not has_baseline and not plan.borrowing and not _has_time_to_spare(plan, dataset, given):
            return run(plan, dataset, progress)
        plan, borrowed = _borrowing(plan, dataset, given, resume)
        return run(plan, dataset, progress, borrowed)


def _refuse_contradictions(given: dict[str, Any], processes: Processes) -> None:
    if "baseline" in given and "baseline_data" in given:
        raise InputError("give a baseline or baseline_data, and not both")
    if "baseline" not in given and (stray := sorted(given.keys() & {"pool_start", "pool_temperature"})):
        raise InputError(f"{stray[0]} is for the frames that a calculator labels, which --baseline names")
    if processes.count > 1 and given.keys() & {"baseline", "baseline_data"}:
        raise InputError("a baseline runs in one process, with a worker for each thread; leave out torchrun")


def _has_time_to_spare(plan: Plan, dataset: Dataset, given: dict[str, Any]) -> bool:
    """Whether a plain fit would have learned all that its frames tell long before its `time` is up."""
    atoms = dataset.statistics.atoms
    is_plain = not (plan.resumed or plan.parent or plan.has_charges or plan.processes.count > 1)
    is_few = dataset.statistics.has_forces and atoms <= FEW_ATOMS and "epochs" not in given
    return is_plain and is_few and given.get("time", 0) >= SPARE_SECONDS * max(1, atoms / 1000)


def _borrowing(
    plan: Plan, dataset: Dataset, given: dict[str, Any], resume: bool
) -> tuple[Plan, Borrowed | None]:
    """The plan of the last fit, and its borrowed frames unless the baseline does not help."""
    # These bring the dynamics, which a plain fit does without.
    from symmforce.workflows.borrow.averaging import borrow_from_the_mean
    from symmforce.workflows.borrow.baseline import Baseline, read_borrowed, write_borrowed
    from symmforce.workflows.borrow.correction import to_hold_out, with_real_frames
    from symmforce.workflows.borrow.run import Budget, Record, borrow

    file, seconds = plan.files.borrowed if plan.files else None, given.get("time", BORROWING_SECONDS)
    if plan.borrowing:
        record = Record(**plan.borrowing)
        frames, start = read_borrowed(file) if file and record.frames else [], None
    else:
        starts = structures_of(given["pool_start"], plan.reading) if "pool_start" in given else []
        for location, atoms in starts:
            element_indices(atoms, dataset.numbers, location)
        budget = Budget(seconds, choose(BorrowOptions, given).pool_temperature)
        sized = replace(plan, model=replace(plan.model, cutoff=dataset.sizes.cutoff))
        if "baseline" in given:
            with Baseline(given["baseline"], plan.compute.threads, file) as baseline:
                if resume:
                    baseline.recall()
                else:
                    baseline.start_anew()
                frames, record, start = borrow(
                    dataset, baseline, [atoms for _, atoms in starts], budget, sized
                )
        elif "baseline_data" in given:
            cheap = _cheap_frames(given["baseline_data"], dataset, plan)
            frames, record, start = borrow(dataset, cheap, [], budget, sized)
            write_borrowed(file, frames)
        else:
            frames, record, start = borrow_from_the_mean(dataset, seconds, sized)
            write_borrowed(file, frames)

    fit = plan.fit
    if "time" in given or (frames and not plan.resumed and "epochs" not in given):
        epochs = given.get("epochs", MAX_EPOCHS if frames else DEFAULT_SCHEDULE["epochs"])
        fit = replace(fit, time=max(seconds - record.seconds, LAST_FIT_SHARE * seconds), epochs=epochs)
    plan = replace(plan, fit=fit, borrowing=asdict(record), is_open_ended=plan.is_open_ended and not frames)
    if not frames:
        return plan, None
    if start and not plan.parent and start.sizes == dataset.sizes:
        plan = going_on_from(start, plan)
        plan = replace(plan, fit=fit) if "learning_rate" in given else plan
    real = dataset.training.map(lambda example: example.frame)
    unseen = to_hold_out(frames, real) if record.trial and dataset.cross_split else []
    fitted = [frame for frame in frames if frame not in unseen]
    return plan, Borrowed(with_real_frames(fitted, real), record.trial_sums(), unseen)


def _cheap_frames(source: Source, dataset: Dataset, plan: Plan) -> list[Frame]:
    """A correction exists only for the elements of the real frames."""
    frames = [frame for frame in load_frames(source, plan.reading, refuses_wrong_units=True) if frame.labels]
    for frame in frames:
        element_indices(frame.atoms, dataset.numbers, frame.location)
    if not frames:
        raise InputError("baseline_data has no frame with a label")
    return frames
