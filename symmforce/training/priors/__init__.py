"""Priors: what we know of physics where the data is silent.

Each prior adds a few structures without labels to every batch, and demands something of their forces.
"""

from symmforce.model.definition import Model
from symmforce.training.dataset import Dataset
from symmforce.training.plan import Plan
from symmforce.training.priors.bonds import BondPrior
from symmforce.training.priors.demand import Prior
from symmforce.training.priors.dimers import DimerPrior


def choose_priors(plan: Plan, model: Model, dataset: Dataset) -> list[Prior]:
    """The priors that are switched on. A switch that is not given follows `zbl`."""

    def is_on(switch: bool | None) -> bool:
        return model.sizes.zbl if switch is None else switch

    priors: list[Prior] = []
    if is_on(plan.fit.bond_prior):
        priors.append(BondPrior(dataset.training, model.numbers))
    if is_on(plan.fit.dimer_prior):
        priors.append(DimerPrior(model, plan.compute))
    return priors
