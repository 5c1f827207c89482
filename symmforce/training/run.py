"""`train`: from data and options to a finished model, and its files."""

import logging
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from symmforce.data.reading import Source, listed
from symmforce.errors import DataWarning
from symmforce.files import FilePath
from symmforce.options.declaring import refuse_unknown, without_none
from symmforce.options.training import TRAINING_GROUPS, read_config
from symmforce.potential import Potential
from symmforce.storage.outcome import shortcomings
from symmforce.threads import torch_threads
from symmforce.training.cross_validation import second_fit
from symmforce.training.dataset import Dataset, load_dataset
from symmforce.training.finish import finish, label_warnings, write_results
from symmforce.training.hardware import with_hardware
from symmforce.training.history import TrainingProgress
from symmforce.training.loop import Loop
from symmforce.training.plan import Plan, make_plan
from symmforce.training.processes import Processes
from symmforce.training.transfer import starting_model

logger = logging.getLogger(__name__)


def train(
    data: Source,
    valid: Source | None = None,
    *,
    output: FilePath | None = None,
    config: FilePath | None = None,
    init: Potential | FilePath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Callable[[TrainingProgress], None] | None = None,
    **options: Any,
) -> Potential:
    """Fit a potential to files or `ase.Atoms`. The options are the flags of `symmforce train`, with _ for -.

    Without `valid`, a seeded share of the frames is held out. `init` is a model to fine-tune. With `output`,
    the model is written there, with a checkpoint, a history and a report beside it, also when a
    KeyboardInterrupt ends the run. With an output and no budget, the run goes on until it has converged.
    Under `torchrun`, every process makes the same call and gets the same model; rank 0 alone writes and
    reports progress.
    """
    refuse_unknown(options, TRAINING_GROUPS)
    processes = Processes.join()
    given = processes.run_on_main(lambda: read_config(config) if config else {})
    given |= without_none(options | {"valid": valid, "output": output, "init": init})
    training, validation = listed(data), listed(given.get("valid", []))
    inputs = [*training, *validation, config, given.get("init")]
    with ExitStack() as locks:
        plan = make_plan(given, processes, resume, overwrite, inputs, locks)
        return _run(plan, load_dataset(training, validation, plan), progress)


def _run(plan: Plan, dataset: Dataset, progress: Callable[[TrainingProgress], None] | None) -> Potential:
    plan = with_hardware(plan, dataset)
    with torch_threads(plan.compute.torch_threads), torch.enable_grad():
        model = _start(plan, dataset)
        loop = Loop(model, dataset, plan)
        try:
            while True:
                loop.fit(progress if plan.processes.is_main else None)
                messages = label_warnings(loop, dataset)
                finish(loop, dataset, second_fit(loop, dataset))
                write_results(model, dataset, plan)
                if not _goes_on(loop):
                    break
                loop.double_time()
            loop.save_checkpoint(finished=True)
        except KeyboardInterrupt:
            _write_best_so_far(loop, dataset, plan)
            raise
    if shortcoming := shortcomings(model.metadata):
        messages.append(f"the model {shortcoming}")
    for message in messages:
        warnings.warn(message, DataWarning, stacklevel=3)
    return model


def _start(plan: Plan, dataset: Dataset) -> Potential:
    """The model that the fit begins with."""
    compute = plan.compute
    if plan.resumed:
        model = plan.resumed.model.to(compute.device, compute.dtype)
    else:
        model = starting_model(dataset, plan)
    model.metadata = {"options": plan.options()}
    logger.info(
        "Training on %d frames, and validating on %d.", dataset.training.size, dataset.validation.size
    )
    logger.info(
        "Elements %s; preset %s; cutoff %g Å.", " ".join(model.elements), plan.model.preset, model.cutoff
    )
    hardware = f"Back end {compute.backend} on {compute.device}, in {compute.numpy_dtype}"
    if plan.processes.count > 1:
        hardware += f", in {plan.processes.count} processes"
    logger.info("%s.", hardware)
    return model


def _goes_on(loop: Loop) -> bool:
    """Whether a run that has just written a model takes another leg."""
    if not loop.plan.is_open_ended or loop.model.metadata["training"]["outcome"] != "improved":
        return False
    if loop.has_converged():
        return False
    if loop.plan.files:
        message = (
            "A finished model is in %s. The fit goes on for %.0f s to improve it; Ctrl-C keeps this one."
        )
        logger.info(message, loop.plan.files.model, loop.plan.fit.time)
    return True


def _write_best_so_far(loop: Loop, dataset: Dataset, plan: Plan) -> None:
    if not plan.files:
        return
    loop.save_checkpoint()
    if loop.is_in_later_leg and plan.files.model.exists():
        logger.warning("Stopped. %s holds the last finished model, and --resume goes on.", plan.files.model)
        return
    # The other processes have stopped, each somewhere else, so this one's frames must do.
    dataset = dataset.shard_alone()
    finish(loop, dataset)
    write_results(loop.model, dataset, plan)
    state = shortcomings(loop.model.metadata) or "is finished"
    logger.warning("Stopped. The model in %s %s.", plan.files.model, state)
