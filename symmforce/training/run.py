"""A run of `train`: from its data and its plan to a finished model, and its files."""

import logging
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from symmforce.data.frame import Frame
from symmforce.errors import DataWarning
from symmforce.potential import Potential
from symmforce.storage.outcome import shortcomings
from symmforce.threads import torch_threads
from symmforce.training import posterior
from symmforce.training.cross_validation import second_fit, trial_of_baseline, with_chosen_penalty
from symmforce.training.dataset import Dataset, with_training_frames
from symmforce.training.finish import finish, label_warnings, write_results
from symmforce.training.hardware import with_hardware
from symmforce.training.history import TrainingProgress
from symmforce.training.loop import Loop
from symmforce.training.plan import Plan
from symmforce.training.transfer import starting_model

logger = logging.getLogger(__name__)


class Borrowed(NamedTuple):
    """What a fit gets from a baseline.

    Its errors, its offsets and its uncertainty still come from real frames.
    """

    frames: list[Frame]  # real and borrowed ones, to be fitted
    # The `error_sums` of such labels on real frames that were held out. Labels from the model's own kind have
    # none, and teach the uncertainty nothing.
    trial_sums: list[dict[str, np.ndarray]]
    unseen: list[Frame]  # borrowed ones that are not fitted, and show how well the model follows the others


def run(
    plan: Plan,
    dataset: Dataset,
    progress: Callable[[TrainingProgress], None] | None,
    borrowed: Borrowed | None = None,
) -> Potential:
    fitted = with_training_frames(dataset, borrowed.frames, plan) if borrowed else dataset
    plan = with_hardware(plan, fitted)
    with torch_threads(plan.compute.torch_threads), torch.enable_grad():
        plan = plan if borrowed else with_chosen_penalty(plan, dataset)
        model = _start(plan, fitted)
        loop = Loop(model, fitted, plan)
        try:
            while True:
                loop.fit(progress if plan.processes.is_main else None)
                messages = label_warnings(loop, dataset)
                second = (
                    trial_of_baseline(loop, dataset, borrowed.trial_sums, borrowed.unseen)
                    if borrowed and borrowed.trial_sums
                    else second_fit(loop, dataset)
                )
                finish(loop, dataset, second, fitted if borrowed and borrowed.trial_sums else None)
                _draw_committee(model, dataset, plan)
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


def _draw_committee(model: Potential, dataset: Dataset, plan: Plan) -> None:
    frames = dataset.training.thinned(posterior.MAX_ATOMS).map(lambda example: example.frame)
    posterior.draw_committee(model, frames, plan.compute)
    dataset.training.processes.copy_from_main([model.required_uncertainty().committee])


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
    _draw_committee(loop.model, dataset, plan)
    write_results(loop.model, dataset, plan)
    state = shortcomings(loop.model.metadata) or "is finished"
    logger.warning("Stopped. The model in %s %s.", plan.files.model, state)
