"""From the gradients g = ∂E/∂(edge vector) to forces and strain gradients, and back."""

import numpy as np

from symmforce.backends.cpu.kernels.compiling import kernel, subroutine


@kernel
def sum_forces(
    forces: np.ndarray,
    strain: np.ndarray,
    gradient: np.ndarray,
    vectors: np.ndarray,
    first: np.ndarray,
    neighbor: np.ndarray,
) -> None:
    """Add each edge's part to the forces and strain gradients of its two atoms, in a fixed order."""
    for i in range(len(forces)):
        # Unsigned indices spare numba its test for negative ones.
        for edge in range(np.uint64(first[i]), np.uint64(first[i + 1])):
            j = np.uint32(neighbor[edge])
            for axis in range(3):
                forces[i, axis] += gradient[edge, axis]
                forces[j, axis] -= gradient[edge, axis]
            add_edge_strain(strain, i, j, vectors, gradient, edge)


@subroutine
def add_edge_strain(
    strain: np.ndarray, i: int, j: int, vectors: np.ndarray, gradient: np.ndarray, edge: int
) -> None:
    """Give each end of an edge half of the symmetric part of its r ⊗ g."""
    gx, gy, gz = gradient[edge, 0], gradient[edge, 1], gradient[edge, 2]
    x, y, z = vectors[edge, 0] / 4, vectors[edge, 1] / 4, vectors[edge, 2] / 4
    half = 2 * x * gx, 2 * y * gy, 2 * z * gz, y * gz + z * gy, x * gz + z * gx, x * gy + y * gx
    for component in range(6):
        strain[i, component] += half[component]
        strain[j, component] += half[component]


@kernel
def spread_forces(
    gradient_bar: np.ndarray,
    forces_bar: np.ndarray,
    strain_bar: np.ndarray,
    vectors: np.ndarray,
    first: np.ndarray,
    neighbor: np.ndarray,
) -> None:
    """The transpose of `sum_forces`. It writes the derivative of a loss in each edge's g."""
    for i in range(len(forces_bar)):
        for edge in range(np.uint64(first[i]), np.uint64(first[i + 1])):
            j = np.uint32(neighbor[edge])
            for axis in range(3):
                value = forces_bar[i, axis] - forces_bar[j, axis]
                for other in range(3):
                    component = axis if other == axis else 6 - axis - other
                    factor = 0.5 if other == axis else 0.25
                    value += (
                        factor * (strain_bar[i, component] + strain_bar[j, component]) * vectors[edge, other]
                    )
                gradient_bar[edge, axis] = value
