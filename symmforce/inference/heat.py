"""The heat current, which is the time derivative of Σ r_i·E_i in a form that holds in a periodic cell.

    J = Σ_i E_i·v_i + Σ_i Σ_j (r_i - r_j) · (∂U_i/∂r_j · v_j)

U_i is atom i's potential energy, and E_i adds its kinetic energy. The per-atom stress does not give the
second sum, because it shares each edge evenly between its ends. In that sum, each way from j to i is a chain
of edges, so it is minus the sum of each edge's vector times the power that flows along the edge.
"""

from dataclasses import replace

import numpy as np
import torch
from ase import Atoms
from torch import Tensor
from torch.autograd import forward_ad

from symmforce.backends.select import get_backend
from symmforce.backends.weights import is_fused, is_local
from symmforce.compute import Compute
from symmforce.data.batch import Batch
from symmforce.errors import InputError
from symmforce.model.definition import Model
from symmforce.model.density import Edges
from symmforce.model.messages import MessageStage, message_density
from symmforce.model.stage import run
from symmforce.threads import torch_threads


class HeatCurrent:
    """Energies count from the elements' offsets, since any constant for each element carries no heat."""

    def __init__(self, model: Model, compute: Compute) -> None:
        if model.charges or not is_fused(model):
            raise InputError(
                "the heat current is not exact for a model with charges, whose energy reaches every atom; "
                "train one without --charges"
            )
        self._model, self._compute = model.frozen(compute), compute
        self._bound = get_backend(compute.backend, compute.device).bind(self._model, compute.threads)

    def __call__(self, atoms: Atoms, velocities: np.ndarray, site_energies: np.ndarray) -> np.ndarray:
        """(3,) eV·Å in a unit of time, for velocities in Å in that of ASE."""
        structure = self._model.neighborhoods(atoms, self._compute, "the structure")
        batch = Batch.join([structure], self._compute.device)
        moves = torch.from_numpy(velocities).to(batch.vectors)
        with torch_threads(self._compute.torch_threads):
            if is_local(self._model):
                power = (self._bound.edge_gradients(batch) * moves[batch.neighbor]).sum(1)
            else:
                power = self._power_with_messages(batch, moves)
            flow = -(power.double() @ batch.vectors.double()).cpu().numpy()
        energies = site_energies - self._model.offsets.cpu().numpy()[structure.element]
        energies += atoms.get_masses() * np.square(velocities).sum(1) / 2
        return energies @ velocities + flow

    def _power_with_messages(self, batch: Batch, velocities: Tensor) -> Tensor:
        """(edges,) An edge also passes on the rate at which its message changes, times its cotangent."""
        delivered: list[Tensor] = []

        def listening(
            vectors: Tensor, radial: Tensor, u: Tensor, v: Tensor, sender: Tensor, edges: Edges
        ) -> Tensor:
            delivered.extend(by_edge := [u[sender], v[sender]])
            return message_density(
                vectors, radial, by_edge[0], by_edge[1], torch.arange(len(sender)).to(sender), edges
            )

        stages = [
            replace(stage, density=listening) if isinstance(stage, MessageStage) else stage
            for stage in self._model.stages()
        ]
        far = velocities[batch.neighbor]
        with torch.enable_grad(), forward_ad.dual_level():
            vectors = forward_ad.make_dual(
                batch.vectors.clone().requires_grad_(), far - velocities[batch.center]
            )
            energy = run(stages, replace(batch, vectors=vectors)).energies.sum()
            rates = [far, *(forward_ad.unpack_dual(messages).tangent for messages in delivered)]
        cotangents = torch.autograd.grad(energy, [vectors, *delivered], materialize_grads=True)
        return (
            torch.stack([(a * b).flatten(1).sum(1) for a, b in zip(cotangents, rates, strict=True)])
            .sum(0)
            .detach()
        )
