"""The stage that gives each atom a charge, and adds their electrostatic energy."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from symmforce.data.batch import Batch
from symmforce.model.architecture import Architecture
from symmforce.model.coulomb import coulomb_potentials, open_projectors
from symmforce.model.elements import ElementMixing, per_element
from symmforce.model.sharing import READOUTS, Sharing
from symmforce.model.stage import Sites

READOUT_UNITS = 1.0, 1.0, 5.0, 20.0, 5.0, 20.0  # e, 1, and eV for the rest
# No readout passes this many of its units, however far a structure lies from the data.
READOUT_BOUND = 4.0


class ChargeHead(nn.Module):
    """The weights of `ChargeStage`."""

    state_energies: Tensor  # (2,) eV for each unit of a structure's charge, and for each unpaired electron
    given_dielectric: Tensor  # ε∞ as the user gave it, or 0 if it is learned

    def __init__(self, sizes: Architecture, stack: int) -> None:
        super().__init__()
        self.scale, self.smearing = sizes.readout_scale, sizes.smearing
        self.readout = nn.Parameter(torch.zeros(READOUTS, stack, sizes.hidden + 1))
        self.log_screening = nn.Parameter(torch.zeros(1, 1))
        self.register_buffer("state_energies", torch.zeros(2))
        self.register_buffer("given_dielectric", torch.zeros(()))

    def screening(self) -> Tensor:
        """√ε∞, by which the electrons of a crystal or a liquid weaken the charges that act at a distance."""
        return torch.where(
            self.given_dielectric > 0, self.given_dielectric.sqrt(), self.log_screening[0, 0].exp()
        )

    @property
    def knows_dielectric(self) -> bool:
        """Whether ε∞ was given, or labels of periodic frames have moved it from its start at 1."""
        return bool(self.given_dielectric > 0 or self.log_screening.any())

    def forward(self, hidden: Tensor, element: Tensor, mixing: ElementMixing) -> Tensor:
        """(atoms, READOUTS), from the local stage's last hidden layer."""
        weights = per_element(mixing.own(), self.readout.transpose(0, 1))[element]
        x = self.scale * (weights[..., :-1] * hidden[:, None]).sum(2) + weights[..., -1]
        return x.new_tensor(READOUT_UNITS) * x * (1 + (x / READOUT_BOUND) ** 2).rsqrt()


@dataclass(frozen=True)
class ChargeStage:
    """It reads charges out of the hidden layer, and adds their energies.

    The field enters only along open directions, since it has no energy along periodic ones. `differentiate`
    adds its forces there.
    """

    head: ChargeHead
    mixing: ElementMixing
    potentials: Callable[[Batch, Tensor, float], Tensor] = coulomb_potentials  # or its fused form

    def __call__(self, batch: Batch, sites: Sites) -> Sites:
        assert sites.hidden is not None
        sharing = Sharing(batch, self.head(sites.hidden, batch.element, self.mixing).double())
        own = self.potentials(batch, sharing.charges, self.head.smearing)
        energies = sharing.energies(own, _applied_potentials(batch), self.head.state_energies.double())
        screening = batch.by_atom(torch.where(batch.pbc.all(1), self.head.screening().double(), 1))
        return replace(sites.plus(energies), sharing=sharing, screening=screening)


def _applied_potentials(batch: Batch) -> Tensor | float:
    """(atoms,) V, of the field's part along the open directions."""
    if batch.fields is None:
        return 0.0
    projectors = open_projectors(batch)
    # A strain that tilts a slab takes the field along, so that the stress does not depend on the origin.
    fields = batch.fields[:, None] @ projectors.detach() @ projectors
    return -(fields[batch.frame, 0] * batch.positions).sum(1)
