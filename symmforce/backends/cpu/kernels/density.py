"""The two kernels of the density alone. They are dual when their vectors and radial parameters are."""

import numpy as np

from symmforce.backends.cpu.kernels.compiling import kernel
from symmforce.backends.cpu.kernels.edges import (
    BLOCK,
    EdgeSpace,
    expand_angles,
    expand_radial,
    pull_radial,
    pull_vectors,
    spread_cotangent,
    sum_density,
)
from symmforce.backends.cpu.kernels.grids import Grid, window
from symmforce.model.density import Edges


@kernel
def density_sums(
    out: Grid, vectors: Grid, radial: Grid, edges: Edges, atoms: np.ndarray, space: EdgeSpace
) -> None:
    """Write out[atom·lm, k] for the given atoms."""
    lm = space.harmonics.shape[-2]
    for start in range(0, len(atoms), BLOCK):
        block = atoms[start : start + BLOCK]
        expand_angles(space, vectors, edges, block)
        expand_radial(space, radial)
        for member in range(len(block)):
            sum_density(window(out, block[member] * lm, 0, 1), space, member)


@kernel
def density_pullback(
    vectors_bar: Grid,
    radial_bar: Grid,
    cotangent: Grid,
    vectors: Grid,
    radial: Grid,
    edges: Edges,
    atoms: np.ndarray,
    space: EdgeSpace,
) -> None:
    """Write the gradient in the given atoms' vectors, and add to the gradient in the radial parameters."""
    lm = space.harmonics.shape[-2]
    for start in range(0, len(atoms), BLOCK):
        block = atoms[start : start + BLOCK]
        expand_angles(space, vectors, edges, block)
        expand_radial(space, radial)
        for member in range(len(block)):
            spread_cotangent(window(cotangent, block[member] * lm, 0, 1), space, member, True)
        pull_radial(space, radial, radial_bar)
        pull_vectors(vectors_bar, space, edges, block)
