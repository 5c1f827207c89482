"""A fit for other workflows: from frames and typed options to a model, with no file and no message."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

import torch

from symmforce.data.frame import Frame
from symmforce.potential import Potential
from symmforce.threads import torch_threads
from symmforce.training.dataset import dataset_of, with_training_frames
from symmforce.training.finish import finish
from symmforce.training.hardware import with_hardware
from symmforce.training.loop import Loop
from symmforce.training.plan import FINE_TUNING_LEARNING_RATE, Plan
from symmforce.training.trainer import BATCH_ATOMS, MIN_STEPS_PER_EPOCH
from symmforce.training.transfer import starting_model

VALIDATIONS = 20


def fit(frames: list[Frame], plan: Plan, with_borrowed: Sequence[Frame] = ()) -> Potential:
    """The frames are taken as they are, and `plan.fit` must have a budget.

    If there are frames `with_borrowed` labels, those are fitted, and the real ones finish the model.
    """
    dataset = dataset_of(frames, [], plan)
    fitted = with_training_frames(dataset, with_borrowed, plan) if with_borrowed else dataset
    plan = with_hardware(plan, fitted)
    with torch_threads(plan.compute.torch_threads), torch.enable_grad():
        model = starting_model(fitted, plan)
        model.metadata = {"options": plan.options()}
        loop = Loop(model, fitted, plan, VALIDATIONS)
        loop.fit(progress=None)
        finish(loop, dataset)
    return model


def usual_steps_per_epoch(frames: Sequence[Frame]) -> float:
    atoms = sum(frame.size for frame in frames)
    return min(len(frames), max(MIN_STEPS_PER_EPOCH, atoms / BATCH_ATOMS))


def with_steps(plan: Plan, frames: Sequence[Frame], steps: float, seconds: float | None = None) -> Plan:
    """The plan of a fit to all these frames, which ends after about these steps or seconds."""
    epochs = math.ceil(steps / usual_steps_per_epoch(frames))
    options = replace(plan.fit, epochs=epochs, time=seconds, valid_fraction=0, batch_size=None)
    return Plan(plan.model, options, plan.compute, plan.parent, plan.lineage)


def going_on_from(model: Potential, plan: Plan) -> Plan:
    """The plan of a fit that starts from a model's weights, and is not held to them or to what it knew."""
    parent = deepcopy(model)
    parent.uncertainty = None
    return replace(plan, parent=parent, fit=replace(plan.fit, learning_rate=FINE_TUNING_LEARNING_RATE))
