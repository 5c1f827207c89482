"""The model: its weights, and the list of stages that turn a batch into site energies."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, Self

import torch
from ase import Atoms
from ase.data import chemical_symbols
from torch import Tensor, nn

from symmforce.compute import Compute
from symmforce.data.batch import Batch, Neighborhoods
from symmforce.data.electrons import check_electrostatics
from symmforce.errors import InputError
from symmforce.limits import MAX_PARAMETERS
from symmforce.model.architecture import Architecture
from symmforce.model.charges import ChargeHead, ChargeStage
from symmforce.model.density import Density, plain_density
from symmforce.model.elements import ElementMixing
from symmforce.model.invariants import Invariants
from symmforce.model.local import LocalStage
from symmforce.model.lone_atoms import LoneAtomStage, coordination
from symmforce.model.messages import MessageStage, Round
from symmforce.model.mlp import AtomicMLP
from symmforce.model.radial import RadialFunctions
from symmforce.model.repulsion import Repulsion
from symmforce.model.stage import Sites, Stage, run
from symmforce.model.uncertainty import Uncertainty


class Model(nn.Module):
    """A force field in plain PyTorch. Every back end is tested against it.

    An atom's energy is its element's offset plus what each of the `stages` adds.
    """

    rounds: Any  # a ModuleList of `Round`
    offsets: Tensor  # (elements,) eV, in float64 whatever the model's dtype
    isolated: Tensor  # (elements,) eV, an isolated atom's energy above the offset
    lone_range: Tensor  # (elements,) `LoneAtomStage.range`, which is 0 where that energy is unknown

    def __init__(self, sizes: Architecture, numbers: Sequence[int]) -> None:
        super().__init__()
        elements = len(numbers)
        self.sizes = sizes
        self.numbers = tuple(int(number) for number in numbers)
        self.mixing = ElementMixing(elements, sizes.element_rank)
        self.radial = RadialFunctions(elements, self.mixing.stack, sizes.radial)
        self.invariants = Invariants(sizes)
        self.mlp = AtomicMLP(sizes, elements, self.mixing.stack)
        self.rounds = nn.ModuleList(Round(sizes, elements, self.mixing.stack) for _ in range(sizes.messages))
        self.charges = ChargeHead(sizes, self.mixing.stack) if sizes.charges else None
        self.repulsion = Repulsion(self.numbers)
        self.uncertainty: Uncertainty | None = None  # It is set when training ends.
        self.register_buffer("offsets", torch.zeros(elements, dtype=torch.float64))
        self.register_buffer("isolated", torch.zeros(elements))
        self.register_buffer("lone_range", torch.zeros(elements))

    def neighborhoods(self, atoms: Atoms, compute: Compute, location: str) -> Neighborhoods:
        """A structure as the stages take it, or a refusal that calls it by its `location`."""
        if self.charges:
            check_electrostatics(atoms, location)
        return Neighborhoods.around(atoms, self.numbers, self.cutoff, compute, location)

    def stages(self, density: Density = plain_density) -> list[Stage]:
        """The steps from a batch to its site energies, in order."""
        stages = self.learned_stages(density)
        if self.sizes.zbl:
            stages.append(self.repulsion)
        if self.lone_range.any():
            stages.append(LoneAtomStage(self.lone(), self.lone_range, self.cutoff, self.repulsion.fade))
        return stages

    def run_stages(self, batch: Batch, density: Density = plain_density) -> Tensor:
        """(atoms,) the site energies in eV and in float64, differentiable to any order."""
        return self.sites(batch, self.stages(density)).energies

    def sites(self, batch: Batch, stages: Sequence[Stage]) -> Sites:
        """What its `stages` have found, with the offsets added to the energies."""
        sites = run(stages, batch)
        return replace(sites, energies=sites.energies.double() + self.offsets[batch.element])

    def learned_stages(self, density: Density = plain_density) -> list[Stage]:
        charges = [ChargeStage(self.charges, self.mixing)] if self.charges else []
        return [self.local_stage(density), *charges, *self.message_stages()]

    def local_stage(self, density: Density = plain_density) -> LocalStage:
        fade = self.repulsion.fade
        return LocalStage(self.sizes, self.mixing, self.radial, self.invariants, self.mlp, fade, density)

    def message_stages(self) -> list[MessageStage]:
        return [
            MessageStage(self.sizes, self.mixing, weights, self.repulsion.fade) for weights in self.rounds
        ]

    def lone(self) -> Tensor:
        """(elements,) eV, what the networks miss of each isolated atom's energy."""
        if not self.lone_range.any():
            return torch.zeros_like(self.isolated)
        alone = Batch.lone_atoms(len(self.numbers), self.isolated)
        found = run(self.learned_stages(), alone).energies.to(self.isolated)
        return (self.isolated - found) * (self.lone_range > 0)

    def coordination(self, batch: Batch) -> Tensor:
        """(atoms,) the smooth count of neighbours that `lone_range` is measured in."""
        return coordination(batch, self.cutoff, self.repulsion.fade)

    @property
    def cutoff(self) -> float:
        return self.sizes.cutoff

    @property
    def elements(self) -> list[str]:
        return [chemical_symbols[number] for number in self.numbers]

    @property
    def matrices(self) -> dict[str, Tensor]:
        """The stacks of weights that the elements mix their own matrices from."""
        stacks: dict[str, Tensor] = {}
        for depth, network in enumerate(self.networks):
            invariants, mlp = network.invariants, network.mlp
            own = {"embed": invariants.embed, "mix": invariants.mix, "first": mlp.first, "deeper": mlp.deeper}
            if isinstance(network, Round):
                own |= {"send": network.send, "send_angular": network.send_angular}
            stacks |= {f"{name} {depth}" if depth else name: stack for name, stack in own.items()}
        return stacks

    @property
    def networks(self) -> "list[Model | Round]":
        """The owners of `radial`, `invariants` and `mlp`: the model for the local stage, and each round."""
        return [self, *self.rounds]

    @property
    def probe(self) -> Tensor | None:
        """`Uncertainty.probe`, if the model has an uncertainty."""
        return None if self.uncertainty is None else self.uncertainty.probe

    def required_uncertainty(self) -> Uncertainty:
        if self.uncertainty is None:
            raise InputError(
                "this model has no uncertainty; `symmforce train --init` on its data gives it one"
            )
        return self.uncertainty

    def frozen(self, compute: Compute) -> Self:
        """A copy on the device and in the precision, which no training changes."""
        return deepcopy(self).to(compute.device, compute.dtype).requires_grad_(False)

    def _apply(self, fn: Callable, recurse: bool = True) -> Self:
        """`to`, `float` and `cuda` call this.

        Total energies reach 10⁴ eV, so the offsets are never rounded.
        """
        offsets = self.offsets
        super()._apply(fn, recurse)
        self.offsets = offsets.to(self.isolated.device)
        return self


def checked_shapes(sizes: Architecture, numbers: Sequence[int], location: str) -> dict[str, torch.Size]:
    """The shapes of a model's tensors, found without their memory, or a refusal if they are too large."""
    with torch.device("meta"):
        model = Model(sizes, numbers)
    count = sum(tensor.numel() for tensor in model.state_dict().values())
    if sizes.element_rank > 1:  # The kernels then get a set of matrices for each element.
        count += len(numbers) * sum(stack[0].numel() for stack in model.matrices.values())
    if count > MAX_PARAMETERS:
        raise InputError(f"{location}: a model of {count:,} weights is past the limit of {MAX_PARAMETERS:,}")
    return {name: tensor.shape for name, tensor in model.state_dict().items()}
