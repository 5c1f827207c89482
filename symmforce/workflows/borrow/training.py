"""Borrowing for `train`: from its options to the frames and the plan of the last fit."""

from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

from symmforce.data.batch import element_indices
from symmforce.data.frame import Frame
from symmforce.data.reading import Source, load_frames, structures_of
from symmforce.errors import InputError
from symmforce.options.borrowing import BorrowOptions
from symmforce.options.declaring import choose
from symmforce.runs.journal import Journal
from symmforce.training.dataset import Dataset, fingerprint
from symmforce.training.fit import going_on_from
from symmforce.training.plan import DEFAULT_SCHEDULE, Plan
from symmforce.training.run import Borrowed
from symmforce.training.split import Split, fold_of
from symmforce.workflows.borrow.baseline import Baseline, read_borrowed, write_borrowed
from symmforce.workflows.borrow.correction import to_hold_out, with_real_frames
from symmforce.workflows.borrow.run import Borrower, Effort, Record
from symmforce.workflows.opening import identity_of

BORROWING_SECONDS = 720.0  # A run with a baseline takes this long by default.
LAST_FIT_SHARE = 0.15  # The last fit gets at least this share of the time, however slow the baseline is.
LEAST_TIMEOUT = 20.0  # By default a baseline's call may take the whole run's time, and at least this long.
MAX_EPOCHS = 300  # Borrowed frames are fitted for at most this many.


def with_borrowed_frames(
    plan: Plan, dataset: Dataset, given: dict[str, Any], journal: Journal, resume: bool
) -> tuple[Plan, Borrowed | None]:
    """Return the plan of the last fit, and its borrowed frames unless the baseline does not help."""
    file, seconds = plan.files.borrowed if plan.files else None, given.get("time", BORROWING_SECONDS)
    options, real = choose(BorrowOptions, given), dataset.training.map(lambda example: example.frame)
    starts = structures_of(given["pool_start"], plan.reading) if "pool_start" in given else []
    for location, atoms in starts:
        element_indices(atoms, dataset.numbers, location)
    timeout = options.timeout or max(seconds, LEAST_TIMEOUT)
    with ExitStack() as stack:
        source: Baseline | list[Frame] = []
        if "baseline" in given:
            source = stack.enter_context(Baseline(given["baseline"], plan.compute.threads, file, timeout))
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
