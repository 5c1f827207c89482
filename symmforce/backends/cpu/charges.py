"""The derivatives of `model.sharing`, which the CPU takes between the kernels' passes without autograd.

A name that ends in `_bar` is a cotangent: the derivative, in that quantity, of the energy or of a loss.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from symmforce.backends.cpu.coulomb import CoulombSum, Meshes, Structures
from symmforce.model.charges import ChargeHead
from symmforce.model.outputs import Outputs
from symmforce.model.sharing import LOG_SOFTNESS, RAW, RESPONSE, Sharing
from symmforce.model.strain import as_matrix, as_voigt

# f(x + i·STEP·v) = f(x) + i·STEP·f'(x)·v to all digits, so complex numbers serve as dual numbers.
STEP = 1e-30


def pull_back(
    sharing: Sharing, charges_bar: np.ndarray, shift_bar: np.ndarray, spin_bar: np.ndarray
) -> np.ndarray:
    """(atoms, READOUTS) the cotangents of the raw charges and the softnesses, and 0 for the rest."""
    shift_bar = shift_bar + charges_bar
    mean_shift_bar, mean_spin_bar = sharing.total((sharing.share * np.array([shift_bar, spin_bar])).T).T
    bar = np.zeros_like(sharing.readouts)
    bar[:, RAW] = charges_bar - mean_shift_bar
    bar[:, LOG_SOFTNESS] = sharing.shift * (shift_bar - mean_shift_bar) + sharing.spin * (
        spin_bar - mean_spin_bar
    )
    return bar


def pull_back_energy(sharing: Sharing, potentials: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """The readouts' cotangents, given those of the charges and of the site energies."""
    shift, spin = sharing.shift, sharing.spin
    a, b, c, d = sharing.readouts[:, RESPONSE:].T * seeds
    bar = pull_back(sharing, potentials, a + 2 * b * shift, c + 2 * d * spin)
    bar.T[RESPONSE:] = np.array([shift, shift**2, spin, spin**2]) * seeds
    return bar


class Electrostatics:
    """One evaluation. `forces` are those at fixed charges; the pullback of `readouts_bar` gives the rest."""

    def __init__(
        self, head: ChargeHead, structures: Structures, readouts: np.ndarray, meshes: Meshes
    ) -> None:
        self.structures, self._head = structures, head
        self.sharing = sharing = Sharing(structures, readouts.astype(float))
        self._sum = CoulombSum(structures, sharing.charges, meshes)
        self._applied: np.ndarray | float = 0.0  # V, the field's potential
        gradients = self._sum.gradients
        if structures.fields is not None:
            fields = structures.by_atom((structures.fields[:, None] @ structures.open_projectors)[:, 0])
            self._applied = -np.einsum("ix,ix->i", fields, structures.positions)
            gradients = gradients - fields
        self.forces = -sharing.charges[:, None] * gradients
        seeds = np.ones(len(sharing.charges))
        self.readouts_bar = pull_back_energy(sharing, self._sum.potentials + self._applied, seeds)

    @cached_property
    def strain_gradients(self) -> np.ndarray:
        """(frames, 6) eV, at fixed charges."""
        strain = self._sum.strain_gradients(self.forces)
        return as_voigt(strain + strain.transpose(0, 2, 1)) / 2

    def complete(self, outputs: Outputs[np.ndarray]) -> Outputs[np.ndarray]:
        """The kernels' outputs with all that the charges add, but for the forces."""
        sharing, structures = self.sharing, self.structures
        energies = sharing.energies(self._sum.potentials, self._applied, self._head.state_energies.numpy())
        strain = self.strain_gradients
        is_by_atom = len(outputs.strain_gradients) == len(energies)
        strain = outputs.strain_gradients + (structures.mean_share(strain) if is_by_atom else strain.sum(0))
        return replace(
            outputs,
            energies=outputs.energies + energies,
            strain_gradients=strain.astype(outputs.strain_gradients.dtype),
            charges=sharing.charges,
            dipoles=sharing.dipoles(screening_of(self._head, structures)),
        )

    def heat_carriers(self, direction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return what the edges and the site energies do not carry of a crystal's heat current.

        These are its derivatives in the velocities (atoms, 3), and in the charges' rates (atoms,).

        The total charge and spin are shared out over the whole cell, in no direction. So a site's energy
        counts without μ·q + ν·spin, where μ and ν are the derivatives of the energy in those totals.
        """
        sharing, potentials = self.sharing, self._sum.potentials
        a, b, c, d = sharing.readouts[:, RESPONSE:].T
        mu = sharing.share @ (potentials + a + 2 * b * sharing.shift)
        nu = sharing.share @ (c + 2 * d * sharing.spin)
        carried = sharing.charges * (potentials / 2 - mu) - nu * sharing.spin
        of_rates, gradients = self._sum.flow_potentials(direction)
        return np.outer(carried, direction) + sharing.charges[:, None] * gradients, of_rates

    def readouts_bar_tangents(self, tangents: np.ndarray, cotangents: Outputs[np.ndarray]) -> np.ndarray:
        """What the dual pullback needs, given the readouts' tangents and the cotangents of a loss."""
        structures, charges = self.structures, self.sharing.charges
        if structures.fields is not None:
            raise RuntimeError("the fused kernels give no gradient in the weights under an electric field")
        assert cotangents.dipoles is not None
        moved = Sharing(structures, self.sharing.readouts + 1j * STEP * tangents)
        strains = as_matrix(structures.sum_by_frame(cotangents.strain_gradients) / structures.sizes[:, None])
        strains *= (1 + np.eye(3)) / 2
        # A site has half of the energy of each of its pairs, so its cotangent acts on both ends.
        sources = moved.charges.imag / STEP + cotangents.energies * charges / 2
        change = self._sum.tangents(sources, -cotangents.forces, strains)
        change += cotangents.energies * self._sum.potentials / 2 + cotangents.charges
        moments_bar = np.einsum("ix,ix->i", cotangents.dipoles, structures.positions)
        change += screening_of(self._head, structures) * moments_bar
        potentials = self._sum.potentials + 1j * STEP * change
        return pull_back_energy(moved, potentials, 1 + 1j * STEP * cotangents.energies).imag / STEP


def screening_of(head: ChargeHead, structures: Structures) -> np.ndarray:
    """(atoms,) as `Sites.screening`."""
    is_crystal = structures.pbc.all(1)
    return structures.by_atom(np.where(is_crystal, head.screening().item() if is_crystal.any() else 1.0, 1.0))
