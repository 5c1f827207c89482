"""A model's weights as the CPU and GPU kernels read them, with each element's parts summed up."""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from symmforce.model.charges import ChargeStage
from symmforce.model.definition import Model
from symmforce.model.density import Array
from symmforce.model.elements import per_element
from symmforce.model.local import LocalStage
from symmforce.model.lone_atoms import LoneAtomStage
from symmforce.model.messages import MessageStage
from symmforce.model.repulsion import Repulsion
from symmforce.model.stage import Stage

# The columns of `Constants.repulsion`. ZBL has four terms, each with an amplitude and a decay.
AMPLITUDES, DECAYS, REACH, ONSET, WALL_START, WALL, REPULSION_COLUMNS = 0, 4, 8, 9, 10, 11, 12


class Weights(NamedTuple, Generic[Array]):
    """All that training changes. Matrices come as a set for each element, or as one set that all share."""

    embed: Array  # (sets, l_max + 1, radial, channels)
    mix: Array  # (sets, 3·products, l_product + 1, channels, channels)
    first: Array  # (sets, features, hidden)
    deeper: Array  # (sets, layers - 1, hidden, hidden)
    radial: Array  # (3, pairs, radial) weight, eta and Fs
    bias: Array  # (elements, layers, hidden)
    head: Array  # (elements, hidden)
    skip: Array  # (elements, features)
    constant: Array  # (elements, 1) eV, which the network adds to the offset
    lone: Array  # (elements, 1) `LoneAtomStage.energy`


class Constants(NamedTuple, Generic[Array]):
    """All that stays as it is during training."""

    mean: Array  # (elements, features)
    gain: Array  # (elements, features), 0 for a feature that does not exist
    probe: Array  # (elements, features, heads), with no heads if the model has no uncertainty
    fade: Array  # (pairs,) Å
    repulsion: Array  # (pairs, REPULSION_COLUMNS)
    lone_range: Array  # (elements,)


def is_fused(model: Model) -> bool:
    """Whether a model's stages are exactly those that the kernels compute, and in their order.

    If not, its stages run under autograd, and only its density on kernels.
    """
    expected: list[tuple[type, object]] = [(LocalStage, model.mlp)]
    expected += [(ChargeStage, model.charges)] if model.charges else []
    expected += [(MessageStage, weights) for weights in model.rounds]
    expected += [(Repulsion, model.repulsion)] if model.sizes.zbl else []
    expected += [(LoneAtomStage, None)] if model.lone_range.any() else []
    return [(type(stage), _weights_of(stage)) for stage in model.stages()] == expected


def is_local(model: Model) -> bool:
    """Whether a site's energy depends on its own edges alone. The GPU fuses only such a model as a whole."""
    return not model.sizes.messages and not model.charges and is_fused(model)


def _weights_of(stage: Stage) -> object:
    match stage:
        case LocalStage(mlp=weights):
            return weights
        case ChargeStage(head=head):
            return head
        case MessageStage(weights=round_weights):
            return round_weights
    return stage if isinstance(stage, Repulsion) else None


def pack_weights(model: Model) -> Weights[Tensor]:
    """The weights of a local model as kernels read them. The packing kernels are tested against this."""
    own = model.mixing.own()
    matrices = model.matrices
    if model.sizes.element_rank > 1:
        low_rank = model.mixing.low_rank()
        matrices = {name: per_element(low_rank, stack) for name, stack in matrices.items()}
    bias, head, skip, constant = model.mlp.small_weights(own)
    small = {
        "bias": bias,
        "head": head,
        "skip": skip,
        "constant": constant[:, None],
        "lone": model.lone()[:, None],
    }
    return Weights(**matrices, radial=model.radial(own), **small)


def pack_constants(model: Model, depth: int = 0) -> Constants[Tensor]:
    """Return the constants, with the mean and the gain of the network at that depth."""
    mlp, repulsion = model.networks[depth].mlp, model.repulsion
    wall_start = repulsion.onset - repulsion.setback
    ranges = torch.stack([repulsion.reach.clamp(min=1e-3), repulsion.onset, wall_start, repulsion.wall], 1)
    return Constants(
        mean=mlp.mean,
        gain=mlp.gain * mlp.live,
        probe=mlp.mean.new_zeros(*mlp.mean.shape, 0) if model.probe is None else model.probe,
        fade=repulsion.fade,
        repulsion=torch.cat([*repulsion.terms(), ranges], 1),
        lone_range=model.lone_range,
    )
