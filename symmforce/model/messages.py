"""A round of messages, in which an atom sees what the stage before has found out about its neighbours."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from symmforce.data.batch import Batch
from symmforce.model.architecture import Architecture
from symmforce.model.density import Edges, edge_factors
from symmforce.model.elements import ElementMixing, own_product
from symmforce.model.invariants import Invariants
from symmforce.model.mlp import AtomicMLP
from symmforce.model.radial import RadialFunctions
from symmforce.model.stage import Sites


def limited(parts: Tensor, max_norm: float) -> Tensor:
    """(atoms, orders, K) smoothly held below `max_norm` over the orders, a norm which rotations keep."""
    return parts * (1 + parts.square().sum(1, keepdim=True) / max_norm**2).rsqrt()


def message_density(
    vectors: Tensor, radial: Tensor, u: Tensor, v: Tensor, sender: Tensor, edges: Edges
) -> Tensor:
    """M (atoms, lm, K), from the rows of U and V that each edge's `sender` has."""
    functions, harmonics = edge_factors(vectors, radial, edges)
    center = torch.repeat_interleave(edges.first.diff(), output_size=len(edges.pair))

    def sum_by_center(terms: Tensor) -> Tensor:
        return terms.new_zeros(edges.atoms, *terms.shape[1:]).index_add(0, center, terms)

    weight = (u.index_select(0, sender) * harmonics[:, : u.shape[1], None]).sum(1)
    density = sum_by_center((functions * weight)[:, None] * harmonics[:, :, None])
    passed_on = sum_by_center(functions[:, None] * v.index_select(0, sender))
    return density + nn.functional.pad(passed_on, (0, 0, 1, density.shape[1] - u.shape[1]))


class Round(nn.Module):
    """A network like the local one, and the two matrices that make its messages."""

    def __init__(self, sizes: Architecture, elements: int, stack: int) -> None:
        super().__init__()
        self.radial = RadialFunctions(elements, stack, sizes.radial)
        self.invariants = Invariants(sizes)
        self.mlp = AtomicMLP(sizes, elements, stack)
        rank, radial = sizes.element_rank, sizes.radial
        self.send = nn.Parameter(torch.zeros(rank, sizes.hidden, sizes.sent))
        self.send_angular = nn.Parameter(torch.zeros(rank, 2 * sizes.l_message, radial, radial))


@dataclass(frozen=True)
class MessageStage:
    """The local stage again, on a density in which each neighbour counts by its message.

    An atom j sends two functions on the sphere for each radial function k, U and V, up to l_message:

        M_i[lm, k] = Σ_j R_k(r_ij) · (U_j(r̂_ij)[k] · Y_lm(r̂_ij) + V_j[lm, k])

    They are j's density in the stage before, with its radial functions mixed, and each degree multiplied by a
    gate from j's last hidden layer and then `limited`. At degree 0, U comes from the gate alone and V is 0.
    That hidden layer also gives a context, which j adds to its own first layer in this round.
    """

    sizes: Architecture
    mixing: ElementMixing
    weights: Round
    fade: Tensor  # (pairs,) Å, the same for a pair in either order
    density: Callable[..., Tensor] = message_density  # or a back end's fused form of it

    def __call__(self, batch: Batch, sites: Sites) -> Sites:
        density, features, context = self.receive(batch, sites)
        mlp = self.weights.mlp
        features = mlp.standardized(features, batch.element)
        hidden = mlp.last_hidden(features, batch.element, self.mixing, context)
        energies = mlp.read_out(features, hidden, batch.element, self.mixing)
        return replace(sites.plus(energies), density=density, hidden=hidden)

    def receive(self, batch: Batch, sites: Sites) -> tuple[Tensor, Tensor, Tensor]:
        """The density M, its invariants before they are standardised, and the context."""
        coefficients = self.mixing.low_rank()[batch.element]
        u, v, context = self._send(sites, coefficients)
        edges = Edges(batch.first, batch.pair, self.fade, self.sizes.cutoff, self.sizes.l_max)
        density = self.density(
            batch.vectors, self.weights.radial(self.mixing.own()), u, v, batch.neighbor, edges
        )
        return density, self.weights.invariants(density, coefficients), context

    def _send(self, sites: Sites, coefficients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """U (atoms, lm, K), V without degree 0, and the context (atoms, hidden)."""
        assert sites.density is not None and sites.hidden is not None
        sizes = self.sizes
        sent = own_product(sites.hidden, self.weights.send, coefficients)
        context, gates = sent.tensor_split([sizes.hidden], 1)
        scalar, *gates_by_degree = (1 + gates[:, None]).split(sizes.radial, 2)
        rows = [limited(scalar, sizes.max_message_norm)]
        for index, degree in enumerate(sizes.message_degrees[1:]):
            orders = sites.density[:, degree**2 : (degree + 1) ** 2]
            mixed = own_product(orders, self.weights.send_angular[:, index], coefficients[:, None])
            rows.append(limited(gates_by_degree[index] * mixed, sizes.max_message_norm))
        u, v = torch.cat(rows, 1).tensor_split([(sizes.l_message + 1) ** 2], 1)
        return u, v, context
