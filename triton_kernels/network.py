"""The network kernel."""

import triton
import triton.language as tl

from symmforce.triton_kernels.invariants import invariants_backward, invariants_forward
from symmforce.triton_kernels.mlp import mlp_backward, mlp_forward, novelty


@triton.jit
def network_kernel(
    energies: tl.tensor,
    novelties: tl.tensor,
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
    their `energies` and, with a probe, `novelties` in float64, and replaces their `density`
    (blocks, lm, atom, K) by its cotangent.

    With one element, every layer is a matrix product. The steps hand their results on through the program's
    own part of `scratch`, which it reads back while the cache still holds it. So the registers hold only one
    step at a time, and a wider model takes more turns of the same loops.
    """
    K: tl.constexpr = LAYOUT.radial
    C: tl.constexpr = LAYOUT.channels
    DEGREES: tl.constexpr = LAYOUT.l_max + 1
    block = tl.program_id(0)
    order += block * LAYOUT.atoms
    density += block * DEGREES * DEGREES * LAYOUT.atoms * K
    scratch += block * LAYOUT.at.size
    element = tl.load(elements + tl.load(order))
    stack = element if LAYOUT.own_matrices else 0
    embed = weights.embed + stack * DEGREES * K * C
    mix = weights.mix + stack * 3 * LAYOUT.products * (LAYOUT.l_product + 1) * C * C

    invariants_forward(scratch, density, embed, mix, LAYOUT)
    energy = mlp_forward(scratch, weights, constants, element, stack, LAYOUT)
    atom = tl.load(order + tl.arange(0, LAYOUT.atoms))
    tl.store(energies + atom, energy.to(tl.float64) + tl.load(offsets + element), atom >= 0)
    if LAYOUT.heads > 0:
        probe = constants.probe + element * LAYOUT.features * LAYOUT.heads
        tl.store(novelties + atom, novelty(scratch, probe, LAYOUT).to(tl.float64), atom >= 0)
    mlp_backward(scratch, weights, constants, element, stack, LAYOUT)
    invariants_backward(scratch, density, embed, mix, LAYOUT)
