"""The start of a fine-tuning: a trained parent, widened to the new data's elements, distances and offsets."""

import numpy as np
import torch
from ase.data import covalent_radii
from torch import Tensor

from symmforce.compute import Compute
from symmforce.model.uncertainty import Uncertainty
from symmforce.potential import Potential
from symmforce.training.charges import GENTLE_START
from symmforce.training.dataset import Dataset
from symmforce.training.offsets import MIN_LONE_RANGE, refit_offsets, set_isolated_atoms
from symmforce.training.plan import Plan
from symmforce.training.start import OUTERMOST, new_model, random_start, standardize

ALIKE = 0.15  # An element whose covalent radius is within this share of another's can start as that one.


def starting_model(dataset: Dataset, plan: Plan) -> Potential:
    """Return the model that a fit begins with, unless it is resumed."""
    if plan.parent:
        model = model_from_parent(plan.parent, dataset, plan.compute, plan.fit.seed)
    else:
        model = new_model(dataset, plan.compute, plan.fit.seed)
    if model.charges and plan.fit.dielectric_constant:
        model.charges.given_dielectric.fill_(plan.fit.dielectric_constant)
    return model


@torch.no_grad()
def model_from_parent(parent: Potential, dataset: Dataset, compute: Compute, seed: int) -> Potential:
    """Return a model that gives the parent's forces for the parent's elements.

    A new element starts as the most similar old one. If it is unlike all, it gets ranges of its own.

    Below, `source` is the parent's element that each element starts as, and `is_new` marks the new ones.
    """
    model = random_start(dataset, compute, seed)
    parent = parent.frozen(compute)
    gaps = abs(covalent_radii[dataset.numbers][:, None] - covalent_radii[list(parent.numbers)])
    source = np.where(np.equal.outer(dataset.numbers, parent.numbers), -1, gaps).argmin(1)
    is_new = torch.from_numpy(~np.isin(dataset.numbers, parent.numbers)).to(compute.device)
    _copy_weights(model, parent, source, is_new)
    radii = covalent_radii[dataset.numbers]
    is_unlike = torch.from_numpy(gaps.min(1) > ALIKE * radii).to(compute.device)
    _copy_gaussians(model, parent, source, is_unlike)
    _copy_repulsion(model, parent, source, is_new, dataset.statistics.shortest)
    if parent.uncertainty is not None:
        model.uncertainty = _widened_uncertainty(parent.uncertainty, source, is_new, model.cutoff)
    for depth, (network, old) in enumerate(zip(model.networks, parent.networks, strict=True)):
        if is_unlike.any():
            standardize(model, depth, dataset, compute, seed)
        for name in ("mlp.mean", "mlp.gain"):
            network.get_buffer(name)[~is_unlike] = old.get_buffer(name)[source][~is_unlike]
    for name in ("offsets", "isolated", "lone_range"):
        model.get_buffer(name)[~is_new] = parent.get_buffer(name)[source][~is_new]

    # New elements take up what they can of the energies, and only then do the old offsets move. An isolated
    # atom that is not in the new data moves along with its offset.
    in_new_data = set_isolated_atoms(model, dataset.training, compute)
    # The new frames may be denser than the parent's, so they cannot say how far an old element's term
    # reaches.
    ranges = parent.lone_range[source].where(parent.lone_range[source] > 0, MIN_LONE_RANGE)
    model.lone_range.copy_(torch.where(is_new | (model.lone_range == 0), model.lone_range, ranges))
    isolated = model.isolated.clone()
    for free in (is_new.cpu().numpy(), None) if is_new.any() else (None,):
        refit_offsets(model, dataset.training, compute, free)
        model.isolated[~in_new_data] = isolated[~in_new_data]
    return model


def _copy_weights(model: Potential, parent: Potential, source: np.ndarray, is_new: Tensor) -> None:
    old_trust = parent.mixing.trust[source]
    trust = torch.where(is_new[:, None], model.mixing.trust, model.mixing.trust.maximum(old_trust))
    model.mixing.trust.copy_(trust)
    ratio = old_trust / trust.clamp(min=1e-6)
    # This takes an old stack to a new one. The shared part stays, and the own parts make up for the new
    # trust.
    conversion = trust.new_zeros(1 + len(trust), 1 + len(parent.numbers))
    conversion[0, 0] = 1
    conversion[1 + np.arange(len(trust)), 1 + source] = ratio[:, 0]
    conversion = conversion[: model.mixing.stack, : parent.mixing.stack]
    for network, old in zip(model.networks, parent.networks, strict=True):
        network.radial.change.copy_(torch.einsum("ac,bd,cdk->abk", conversion, conversion, old.radial.change))
        for name in ("mlp.bias", "mlp.output"):
            network.get_parameter(name).copy_(conversion @ old.get_parameter(name))
        for name in ("radial.scale", "mlp.scale"):
            network.get_buffer(name).copy_(old.get_buffer(name))
    if model.charges and parent.charges:
        readout = conversion @ parent.charges.readout
        model.charges.load_state_dict(parent.charges.state_dict() | {"readout": readout})
    elif model.charges:
        model.charges.readout.mul_(GENTLE_START)
    rank = parent.sizes.element_rank
    for name, stack in model.matrices.items():
        stack.zero_()[:rank] = parent.matrices[name]
    model.mixing.proportions.zero_()[:, : rank - 1] = ratio * parent.mixing.proportions[source]
    if model.sizes.element_rank > rank:
        model.mixing.proportions[is_new, rank - 1 :] = torch.eye(int(is_new.sum())).to(trust)


def _copy_gaussians(model: Potential, parent: Potential, source: np.ndarray, is_unlike: Tensor) -> None:
    """A pair gets those of its source pair. With an unlike element, they start where its own distances do."""
    is_new_pair = is_unlike[:, None] | is_unlike
    inner = model.radial.start[..., 2 * model.sizes.radial, None].clone()
    outer = OUTERMOST * model.cutoff
    for network, old in zip(model.networks, parent.networks, strict=True):
        weight, log_eta, centers = old.radial.start[source][:, source].chunk(3, 2)
        stretch = torch.where(is_new_pair[..., None], (outer - inner) / (outer - centers[..., :1]), 1)
        centers = centers + (1 - stretch) * (outer - centers)
        network.radial.start.copy_(torch.cat([weight, log_eta - 2 * stretch.log(), centers], 2))


def _copy_repulsion(
    model: Potential, parent: Potential, source: np.ndarray, is_new: Tensor, shortest: np.ndarray
) -> None:
    """An old pair keeps its repulsion, moved in if the new data comes closer.

    A new pair has its own already.
    """
    is_old_pair = ~(is_new[:, None] | is_new)

    def of_parent(name: str) -> Tensor:
        return parent.repulsion.get_buffer(name).view(len(parent.numbers), -1)[source][:, source]

    onset = of_parent("onset")
    factor = (torch.from_numpy(shortest).to(onset) / onset).clamp(max=1)
    for name in ("reach", "onset", "fade"):
        model.repulsion.get_buffer(name).view_as(onset)[is_old_pair] = (factor * of_parent(name))[is_old_pair]


def _widened_uncertainty(old: Uncertainty, source: np.ndarray, is_new: Tensor, cutoff: float) -> Uncertainty:
    """Return what the parent knew, for `calibrate` to add to. Of a new element it knew nothing."""
    wide = Uncertainty(len(is_new), old.probe.shape[1]).to(old.probe)
    wide.span[~is_new] = old.span[source][~is_new][..., : wide.span.shape[2]]
    for name in ("factor", "neighbors", "sparsest"):
        wide.get_buffer(name)[~is_new] = old.get_buffer(name)[source][~is_new]
    wide.shortest.copy_(old.shortest[source][:, source].masked_fill(is_new[:, None] | is_new, cutoff))
    return wide
