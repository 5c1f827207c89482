"""The stage that gives each atom a charge, and adds their electrostatic energy."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from symmforce.data.batch import Batch
from symmforce.model.architecture import Architecture
from symmforce.model.coulomb import coulomb_potentials, open_projectors
from symmforce.model.elements import ElementMixing, per_element
from symmforce.model.stage import Charges, Sites

# What is read out of each atom's hidden layer: its raw charge, the logarithm of its softness, and the
# coefficients of its energy in its shift, the shift's square, its spin and the spin's square.
RAW, LOG_SOFTNESS, RESPONSE, READOUTS = 0, 1, 2, 6
READOUT_UNITS = 1.0, 1.0, 5.0, 20.0, 5.0, 20.0  # e, 1, and eV for the rest
# No readout passes this many of its units, however far a structure lies from the data.
READOUT_BOUND = 4.0
HEAD_SCALE = 0.3  # on the hidden layer, so that the charges move more slowly than the energies


class ChargeHead(nn.Module):
    """The weights of `ChargeStage`."""

    state_energies: Tensor  # (2,) eV for each unit of a structure's charge, and for each unpaired electron
    given_dielectric: Tensor  # ε∞ as the user gave it, or 0 if it is learned

    def __init__(self, sizes: Architecture, stack: int) -> None:
        super().__init__()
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
        x = HEAD_SCALE * (weights[..., :-1] * hidden[:, None]).sum(2) + weights[..., -1]
        return x.new_tensor(READOUT_UNITS) * x * (1 + (x / READOUT_BOUND) ** 2).rsqrt()


@dataclass(frozen=True)
class ChargeStage:
    """Charges that add up to the structure's total Q. No linear system is solved.

        share_i = softness_i / Σ softness        shift_i = share_i · (Q - Σ raw)        q_i = raw_i + shift_i
        spin_i = share_i · unpaired electrons

        E_i = q_i · (φ_i / 2 - field · r_i) + a_i·shift_i + b_i·shift_i² + c_i·spin_i + d_i·spin_i²

    The last four terms let a charge or a spin anywhere in the structure change a bond. The field enters only
    along open directions, since it has no energy along periodic ones. `differentiate` adds its forces there.
    """

    head: ChargeHead
    mixing: ElementMixing
    potentials: Callable[[Batch, Tensor], Tensor] = coulomb_potentials  # or a back end's fused form of it

    def __call__(self, batch: Batch, sites: Sites) -> Sites:
        assert sites.hidden is not None and batch.states is not None and batch.pbc is not None
        readouts = self.head(sites.hidden, batch.element, self.mixing).double()
        raw, softness = readouts[:, RAW], readouts[:, LOG_SOFTNESS].exp()
        total, unpaired = batch.states[batch.frame].T
        share = softness / batch.sum_by_frame(softness)[batch.frame]
        shift = share * (total - batch.sum_by_frame(raw)[batch.frame])
        spin = share * unpaired
        charges = raw + shift

        energies = charges * (self.potentials(batch, charges) / 2 + _applied_potentials(batch))
        powers = torch.stack([shift, shift**2, spin, spin**2], 1)
        energies = energies + (readouts[:, RESPONSE:] * powers).sum(1)
        energies = energies + batch.mean_share(batch.states @ self.head.state_energies.double())

        screening = torch.where(batch.pbc.all(1), self.head.screening().double(), 1)[batch.frame]
        found = Charges(charges, readouts, share, shift, screening)
        return replace(sites.plus(energies), charges=found)


def _applied_potentials(batch: Batch) -> Tensor | float:
    """(atoms,) V, of the field's part along the open directions."""
    if batch.fields is None:
        return 0.0
    assert batch.positions is not None
    projectors = open_projectors(batch)
    # A strain that tilts a slab takes the field along, so that the stress does not depend on the origin.
    fields = batch.fields[:, None] @ projectors.detach() @ projectors
    return -(fields[batch.frame, 0] * batch.positions).sum(1)
