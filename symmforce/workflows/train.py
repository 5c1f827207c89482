"""`train`: from files and options to a model, which may borrow labels from a baseline."""

import logging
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
from symmforce.options.training import FILE_LISTS, TRAINING_GROUPS, OutputOptions, read_config
from symmforce.potential import Potential
from symmforce.runs.journal import Journal
from symmforce.training.checkpoint import Checkpoint, read_checkpoint
from symmforce.training.dataset import Dataset, fingerprint, load_dataset
from symmforce.training.fit import going_on_from
from symmforce.training.history import TrainingProgress
from symmforce.training.plan import DEFAULT_SCHEDULE, Plan, make_plan
from symmforce.training.processes import Processes
from symmforce.training.run import Borrowed, run
from symmforce.training.run_files import RunFiles
from symmforce.training.split import Split, fold_of
from symmforce.workflows.borrow.baseline import Baseline, read_borrowed, write_borrowed
from symmforce.workflows.borrow.correction import to_hold_out, with_real_frames
from symmforce.workflows.borrow.run import Borrower, Effort, Record
from symmforce.workflows.opening import Files, Inputs, identity_of, open_run

logger = logging.getLogger(__name__)

BORROWING_SECONDS = 720.0  # A run with a baseline takes this long by default.
LAST_FIT_SHARE = 0.15  # The last fit gets at least this share of the time, however slow the baseline is.
MAX_EPOCHS = 300  # Borrowed frames are fitted for at most this many.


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
    has_baseline = "baseline" in given or "baseline_data" in given
    files = RunFiles(given["output"], choose(OutputOptions, given).report) if given.get("output") else None
    with ExitStack() as stack:
        journal = Journal()

        def open_on_main() -> Checkpoint | None:
            nonlocal journal
            replaces = files.may_replace(resume, overwrite) if files else False
            run = stack.enter_context(
                open_run((), {}, Inputs(others=inputs), _files(files, has_baseline), resume, replaces)
            )
            journal = run.journal
            return _checkpoint(files, run.is_resumed, replaces, has_baseline) if files else None

        plan = make_plan(given, processes, files, processes.run_on_main(open_on_main))
        if resume and not plan.resumed:
            logger.info("There is no checkpoint yet, so the run starts from the beginning.")
        dataset = load_dataset(training, sources["valid"], plan)
        if plan.resumed and has_baseline and not plan.borrowing:
            raise InputError(f"{given['output']}: was begun without a baseline; start anew with --overwrite")
        if not has_baseline and not plan.borrowing:
            return run(plan, dataset, progress)
        plan, borrowed = _borrowing(plan, dataset, given, journal, resume)
        return run(plan, dataset, progress, borrowed)


def _files(files: RunFiles | None, has_baseline: bool) -> Files:
    if not files:
        return Files([])
    outputs = [files.model, files.checkpoint, files.history, files.report]
    if not has_baseline:
        return Files(outputs, resumes_from=[files.checkpoint])
    # A run with a baseline has made calls before its first checkpoint.
    resumes_from = [files.checkpoint] if files.model.exists() else [files.checkpoint, files.borrowed]
    return Files([*outputs, files.borrowed], files.journal, resumes_from, stored_options=dict)


def _checkpoint(files: RunFiles, is_resumed: bool, replaces: bool, has_baseline: bool) -> Checkpoint | None:
    files.replaces_a_run = is_resumed or replaces
    if replaces and not is_resumed and has_baseline:
        files.checkpoint.unlink(missing_ok=True)  # It must not be resumed with this run's borrowed frames.
    return read_checkpoint(files.checkpoint) if is_resumed and files.checkpoint.exists() else None


def _refuse_contradictions(given: dict[str, Any], processes: Processes) -> None:
    if "baseline" in given and "baseline_data" in given:
        raise InputError("give a baseline or baseline_data, and not both")
    if "baseline" not in given and (stray := sorted(given.keys() & {"pool_start", "pool_temperature"})):
        raise InputError(f"{stray[0]} is for the frames that a calculator labels, which --baseline names")
    if processes.count > 1 and given.keys() & {"baseline", "baseline_data"}:
        raise InputError("a baseline runs in one process, with a worker for each thread; leave out torchrun")


def _borrowing(
    plan: Plan, dataset: Dataset, given: dict[str, Any], journal: Journal, resume: bool
) -> tuple[Plan, Borrowed | None]:
    """Return the plan of the last fit, and its borrowed frames unless the baseline does not help."""
    file, seconds = plan.files.borrowed if plan.files else None, given.get("time", BORROWING_SECONDS)
    options, real = choose(BorrowOptions, given), dataset.training.map(lambda example: example.frame)
    starts = structures_of(given["pool_start"], plan.reading) if "pool_start" in given else []
    for location, atoms in starts:
        element_indices(atoms, dataset.numbers, location)
    with ExitStack() as stack:
        source: Baseline | list[Frame] = []
        if "baseline" in given:
            source = stack.enter_context(
                Baseline(given["baseline"], plan.compute.threads, file, options.timeout)
            )
            journal.belongs_to(baseline=source.fingerprint)
            journal.belongs_to(set=dataset.digest, pool_start=[identity_of(atoms) for _, atoms in starts])
            if resume:
                source.recall(real)
            else:
                source.start_anew()
        elif "baseline_data" in given:
            source = _cheap_frames(given["baseline_data"], dataset, plan)
            journal.belongs_to(baseline=fingerprint(source))
        journal.write()
        if plan.borrowing:
            record = Record(**plan.borrowing)
            frames, start = read_borrowed(file) if file and record.frames else [], None
        else:
            sized = replace(plan, model=replace(plan.model, cutoff=dataset.sizes.cutoff))
            borrower = Borrower(source, sized, [atoms for _, atoms in starts], options.pool_temperature)
            effort = Effort.within(seconds, dataset.statistics.atoms)
            frames, record, start = borrower.borrow(real, effort, _fold(dataset, real, plan))
            if isinstance(source, list):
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
    unseen = to_hold_out(frames, real) if record.trial and dataset.cross_split else []
    fitted = [frame for frame in frames if frame not in unseen]
    return plan, Borrowed(with_real_frames(fitted, real), record.trial_sums(), unseen)


def _fold(dataset: Dataset, real: list[Frame], plan: Plan) -> Split:
    """Return the frames that a baseline's trial fits and is tested on."""
    if dataset.cross_split:
        return dataset.cross_split.fold
    if dataset.validation.size:
        return Split(real, dataset.validation.map(lambda example: example.frame))
    if not (fold := fold_of(real, plan.fit.seed, dataset.sizes.cutoff)).validation:
        raise InputError(
            "a baseline is judged on real frames that are held out, so it needs at least two alike"
        )
    return fold


def _cheap_frames(source: Source, dataset: Dataset, plan: Plan) -> list[Frame]:
    """A correction exists only for the elements of the real frames."""
    frames = [frame for frame in load_frames(source, plan.reading, refuses_wrong_units=True) if frame.labels]
    for frame in frames:
        element_indices(frame.atoms, dataset.numbers, frame.location)
    if not frames:
        raise InputError("baseline_data has no frame with a label")
    return frames
