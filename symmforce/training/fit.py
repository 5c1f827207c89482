"""A fit for other workflows: from frames and typed options to a model, with no file and no message."""

import torch

from symmforce.data.frame import Frame
from symmforce.potential import Potential
from symmforce.threads import torch_threads
from symmforce.training.dataset import dataset_of
from symmforce.training.finish import finish
from symmforce.training.hardware import with_hardware
from symmforce.training.loop import Loop
from symmforce.training.plan import Plan
from symmforce.training.transfer import starting_model

VALIDATIONS = 20


def fit(frames: list[Frame], plan: Plan, validation: list[Frame] | None = None) -> Potential:
    """The frames are taken as they are, and `plan.fit` must have a budget."""
    dataset = dataset_of(frames, validation or [], plan)
    plan = with_hardware(plan, dataset)
    with torch_threads(plan.compute.torch_threads), torch.enable_grad():
        model = starting_model(dataset, plan)
        model.metadata = {"options": plan.options()}
        loop = Loop(model, dataset, plan, VALIDATIONS)
        loop.fit(progress=None)
        finish(loop, dataset)
    return model
