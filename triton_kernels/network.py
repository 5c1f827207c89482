"""The network kernel, in its plain and its dual form.

Each step of `invariants` and `mlp` is written once, and takes a constant D. With D = 0 it computes values.
Otherwise it computes their tangents, which lie D numbers further on in the scratch memory, from the values
that the plain kernel has left there.
"""

import triton
import triton.language as tl

from symmforce.triton_kernels.invariants import (
    add_invariants_gradients,
    invariants_backward,
    invariants_forward,
)
from symmforce.triton_kernels.mlp import add_mlp_gradients, mlp_backward, mlp_forward, novelty, read_out


@triton.jit
def network_kernel(
    energies: tl.tensor,
    novelties: tl.tensor,
    density_bar: tl.tensor,
    density: tl.tensor,
    scratch: tl.tensor,
    order: tl.tensor,
    elements: tl.tensor,
    weights: tl.tuple,
    constants: tl.tuple,
    offsets: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    """The learned energy of each atom, and its gradient in the density: invariants, MLP, and the way back.

    A program takes one block of `order`, whose atoms are of one element and end in -1 as padding. It writes
    their `energies` and, with a probe, `novelties` in float64, and the cotangent of their `density`
    (blocks, lm, atom, K), which may take the density's place.

    With one element, every layer is a matrix product. The steps hand their results on through the program's
    own part of `scratch`, which it reads back while the cache still holds it. So the registers hold only one
    step at a time, and a wider model takes more turns of the same loops.
    """
    order += tl.program_id(0) * LAYOUT.atoms
    if tl.load(order) < 0:
        return
    rows, scratch, element, stack = locate(scratch, order, elements, LAYOUT)
    embed, mix = matrices_of(weights, stack, LAYOUT)
    invariants_forward(scratch, density + rows, embed, mix, 0, LAYOUT)
    mlp_forward(scratch, weights, constants, element, stack, 0, LAYOUT)
    atom = tl.load(order + tl.arange(0, LAYOUT.atoms))
    tl.store(
        energies + atom, read_out(scratch, weights, element, LAYOUT) + tl.load(offsets + element), atom >= 0
    )
    if LAYOUT.heads > 0:
        probe = constants.probe + element * LAYOUT.features * LAYOUT.heads
        tl.store(novelties + atom, novelty(scratch, probe, LAYOUT).to(tl.float64), atom >= 0)
    seed = tl.full((LAYOUT.atoms, 1), 1, scratch.dtype.element_ty)
    mlp_backward(scratch, weights, constants, element, stack, seed, 0, LAYOUT)
    invariants_backward(scratch, density_bar + rows, embed, mix, 0, LAYOUT)


@triton.jit
def dual_network_kernel(
    gradients: tl.tuple,
    d_density_bar: tl.tensor,
    density: tl.tensor,
    d_density: tl.tensor,
    seeds: tl.tensor,
    scratch: tl.tensor,
    order: tl.tensor,
    elements: tl.tensor,
    weights: tl.tuple,
    constants: tl.tuple,
    LAYOUT: tl.constexpr,
) -> None:
    """Add the gradient of Σ_i seed_i·E_i + Ė_i in the network's weights, with Ė the rate along `d_density`.

    That is the tangent of the weights' cotangents, if the energy's own has the tangent `seeds`. The kernel
    also writes the tangent of the density's cotangent, from which the radial functions get their gradient.
    A block's sum over its atoms is a matrix product, so each weight takes one atomic for 16 atoms.
    """
    D: tl.constexpr = LAYOUT.at.size
    order += tl.program_id(0) * LAYOUT.atoms
    if tl.load(order) < 0:
        return
    rows, scratch, element, stack = locate(scratch, order, elements, LAYOUT)
    embed, mix = matrices_of(weights, stack, LAYOUT)
    atom = tl.load(order + tl.arange(0, LAYOUT.atoms)[:, None])
    seed = tl.load(seeds + atom, atom >= 0, 0).to(scratch.dtype.element_ty)
    invariants_forward(scratch, d_density + rows, embed, mix, D, LAYOUT)
    mlp_forward(scratch, weights, constants, element, stack, D, LAYOUT)
    mlp_backward(scratch, weights, constants, element, stack, seed, D, LAYOUT)
    invariants_backward(scratch, d_density_bar + rows, embed, mix, D, LAYOUT)
    add_mlp_gradients(gradients, scratch, element, stack, seed, D, LAYOUT)
    embed_bar, mix_bar = matrices_of(gradients, stack, LAYOUT)
    add_invariants_gradients(embed_bar, mix_bar, scratch, density + rows, d_density + rows, D, LAYOUT)


@triton.jit
def locate(scratch: tl.tensor, order: tl.tensor, elements: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """Where the block's density starts, its scratch, its element, and that element's set of matrices."""
    block = tl.program_id(0).to(tl.int64)
    rows = block * (LAYOUT.l_max + 1) * (LAYOUT.l_max + 1) * LAYOUT.atoms * LAYOUT.radial
    element = tl.load(elements + tl.load(order))
    stack = element if LAYOUT.own_matrices else 0 * element
    return rows, scratch + block * LAYOUT.parts * LAYOUT.at.size, element, stack


@triton.jit
def matrices_of(weights: tl.tuple, stack: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    C: tl.constexpr = LAYOUT.channels
    embed = weights.embed + stack * (LAYOUT.l_max + 1) * LAYOUT.radial * C
    return embed, weights.mix + stack * 3 * LAYOUT.products * (LAYOUT.l_product + 1) * C * C
