"""The heat current, which is the time derivative of Σ r_i·E_i in a form that holds in a periodic cell.

    J = Σ_i E_i·v_i + Σ_i Σ_j (r_i - r_j) · (∂U_i/∂r_j · v_j)

U_i is atom i's potential energy, and E_i adds its kinetic energy. The per-atom stress does not give the
second sum, because it shares each edge evenly between its ends. In that sum, each way from j to i is a chain
of edges. Its first edge gives minus its vector times the power that flows along it. Messages carry that power
further, and the dual kernels weigh it with the way that they take it. Charges pass energy on through the
Coulomb sum, whose part comes from the mesh.
"""

import numpy as np
from ase import Atoms

from symmforce.backends.cpu.batches import FusedModel
from symmforce.backends.weights import is_fused
from symmforce.compute import Compute
from symmforce.data.batch import Batch, element_indices
from symmforce.errors import InputError
from symmforce.model.definition import Model


class HeatCurrent:
    """Energies count from the elements' offsets, since any constant for each element carries no heat."""

    def __init__(self, model: Model, compute: Compute) -> None:
        if not is_fused(model):
            raise InputError("the heat current needs a model with the usual list of stages")
        self._compute = compute.on_cpu()
        self._fused = FusedModel(model.frozen(self._compute), compute.threads)

    def __call__(self, atoms: Atoms, velocities: np.ndarray, site_energies: np.ndarray) -> np.ndarray:
        """(3,) eV·Å in a unit of time, for velocities in Å in that of ASE."""
        offsets = self._fused.offsets[element_indices(atoms, self._fused.model.numbers, "the structure")]
        energies = site_energies - offsets + atoms.get_masses() * np.square(velocities).sum(1) / 2
        return energies @ velocities + np.tensordot(self.virials(atoms, np.eye(3)), velocities, 2)

    def virials(self, atoms: Atoms, directions: np.ndarray) -> np.ndarray:
        """Return (directions, atoms, 3) eV: Σ_i d·(r_i - r_j) · ∂U_i/∂r_j, by direction d and atom j."""
        fused = self._fused
        if fused.model.charges and not atoms.pbc.all():
            raise InputError(
                "the heat current of a model with charges needs a cell that is periodic throughout"
            )
        structure = fused.model.neighborhoods(atoms, self._compute, "the structure")
        batch = Batch.join([structure], self._compute.device)
        inputs, charges = fused.prepare(batch)
        gradients = np.zeros_like(inputs.vectors)
        fused.evaluate_sites(inputs, gradients, charges)

        def summed(ends: np.ndarray, by_edge: np.ndarray) -> np.ndarray:
            return np.transpose([np.bincount(ends, column, len(atoms)) for column in by_edge.T])

        virials = np.zeros((len(directions), len(atoms), 3))
        for own, direction in zip(virials, directions, strict=True):
            of_rates = np.zeros_like(gradients)  # the power that goes with each edge's rate, times its way
            if charges:
                own[:], of_rates = charges.heat_carriers(direction)
            if fused.model.sizes.messages:
                of_rates += fused.edge_curvature(batch, direction.tolist())(0 * batch.vectors).numpy()
            own += summed(structure.neighbor, of_rates - (structure.vectors @ direction)[:, None] * gradients)
            own -= summed(structure.center, of_rates)
        return virials
