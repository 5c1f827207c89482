"""`train`: from files and options to a model, which may borrow labels from a baseline."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from symmforce.data.reading import Source, listed
from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.options.declaring import choose, refuse_unknown, without_none
from symmforce.options.training import FILE_LISTS, TRAINING_GROUPS, OutputOptions, read_config
from symmforce.potential import Potential
from symmforce.runs.journal import Journal
from symmforce.training.checkpoint import Checkpoint, read_checkpoint
from symmforce.training.dataset import load_dataset
from symmforce.training.history import TrainingProgress
from symmforce.training.plan import make_plan
from symmforce.training.processes import Processes
from symmforce.training.run import run
from symmforce.training.run_files import RunFiles
from symmforce.workflows.opening import Files, Inputs, open_run

logger = logging.getLogger(__name__)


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
            opened = stack.enter_context(
                open_run((), {}, Inputs(others=inputs), _files(files, has_baseline), resume, replaces)
            )
            journal = opened.journal
            return _checkpoint(files, opened.is_resumed, replaces, has_baseline) if files else None

        plan = make_plan(given, processes, files, processes.run_on_main(open_on_main))
        if resume and not plan.resumed:
            logger.info("There is no checkpoint yet, so the run starts from the beginning.")
        dataset = load_dataset(training, sources["valid"], plan)
        if plan.resumed and has_baseline and not plan.borrowing:
            raise InputError(f"{given['output']}: was begun without a baseline; start anew with --overwrite")
        if not has_baseline and not plan.borrowing:
            return run(plan, dataset, progress)
        # This brings the dynamics, which a plain fit does without.
        from symmforce.workflows.borrow.training import with_borrowed_frames

        plan, borrowed = with_borrowed_frames(plan, dataset, given, journal, resume)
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
