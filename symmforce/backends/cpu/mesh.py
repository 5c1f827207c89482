"""The Coulomb sum on a mesh, in N log N steps: smooth particle-mesh Ewald with no real-space part.

Every boundary is a periodic box with its own interaction in reciprocal space. That of a slab or a cluster
ends before it reaches the next image.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import fft

from symmforce.backends.cpu.compiler.kernel import Call, compiled
from symmforce.backends.cpu.kernels.coulomb import MeshForm, gather, spread
from symmforce.backends.splines import RESOLUTIONS, mesh_shape, spline_table
from symmforce.model.coulomb import COULOMB, TAIL

THREADED_POINTS = 200_000  # A smaller transform is done before other threads have woken.
SIZE_STEP = 2.0  # Å. An open direction's extent is rounded up to this, so that a box lasts for many steps.


class Box(NamedTuple):
    """The periodic box that a structure is summed in."""

    vectors: tuple[float, ...]  # Å, the rows of a 3×3 matrix. A slab's last row is its normal.
    dimensions: int  # in which the structure itself is periodic: 0, 2 or 3
    reach: float = 0.0  # Å, where the interaction of a cluster ends, or that of a slab along its normal

    @classmethod
    def around(cls, positions: np.ndarray, periodic: np.ndarray, smearing: float) -> "Box":
        """`periodic` has the cell vectors that are periodic."""

        def padded(extent: np.ndarray) -> np.ndarray:
            return SIZE_STEP * np.ceil(extent / SIZE_STEP) + TAIL * smearing

        if len(periodic) == 3:
            return cls(tuple(periodic.ravel().tolist()), 3)
        if len(periodic) == 2:
            normal = np.cross(*periodic)
            normal /= np.linalg.norm(normal)
            reach = float(padded(np.ptp(positions @ normal)))
            return cls((*periodic.ravel().tolist(), *(2 * reach * normal).tolist()), 2, reach)
        low, high = positions.min(0), positions.max(0)
        reach = float(padded(2 * np.linalg.norm(positions - (low + high) / 2, axis=1).max()))
        return cls(tuple(np.diag(padded(high - low) + reach).ravel().tolist()), 0, reach)

    @property
    def matrix(self) -> np.ndarray:
        return np.reshape(self.vectors, (3, 3))


class Placement(NamedTuple):
    """Where atoms lie on a mesh, under the names of `MeshForm`."""

    atoms: np.ndarray
    corner: np.ndarray
    fraction: np.ndarray


class Mesh:
    """A box with its points, and with the weight of each wave in E = ½ Σ_k weight(k) · |spectrum(k)|²."""

    def __init__(self, box: Box, smearing: float, dtype: np.dtype, threads: int) -> None:
        self.box, self._smearing, self._dtype = box, smearing, dtype
        self._order = RESOLUTIONS[dtype.name][0]
        self._shape = mesh_shape(box.matrix, dtype.name, smearing)
        self._threads = threads if self._shape.prod() > THREADED_POINTS else 1
        inverse = np.linalg.inv(box.matrix)
        self._to_points = inverse * self._shape
        self._reciprocal = 2 * math.pi * inverse  # k = reciprocal @ indices
        x, y, z = self._shape
        indices = np.ix_(fft.fftfreq(x, 1 / x), fft.fftfreq(y, 1 / y), fft.rfftfreq(z, 1 / z))
        self._indices = [index.astype(dtype) for index in indices]
        self._calls: dict[tuple[Callable, int], Call] = {}
        self._weights, self._slopes = self._weights_and_slopes()

    def place(self, positions: np.ndarray) -> Placement:
        points = positions @ self._to_points
        whole = np.floor(points)
        corner = (whole.astype(np.int64) % self._shape).astype(np.int32)
        column = corner[:, 0] // self._order * 256 + corner[:, 1] // self._order
        atoms = column.astype(np.uint16).argsort(kind="stable")  # NumPy sorts these in linear time.
        return Placement(atoms, corner, (points - whole).astype(self._dtype))

    def spectrum(self, placement: Placement, charges: np.ndarray) -> np.ndarray:
        return self._transform(placement, fraction=placement.fraction, charges=charges.astype(self._dtype))

    def potentials(self, placement: Placement, spectrum: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(atoms,) V with each atom's own included, and its gradient (atoms, 3) in V/Å."""
        results = self._at_atoms(placement, spectrum * self._weights)
        return results[:, 0], results[:, 1:] @ self._to_points.T

    def strain_gradient(self, spectrum: np.ndarray) -> np.ndarray:
        """(3, 3) eV. Only its part in the periodic directions has a meaning."""
        power = np.square(spectrum.real) + np.square(spectrum.imag)
        power[:, :, 1:] *= 2  # These also stand for the opposite waves.
        energy = (power * self._weights).sum(dtype=float) / 2
        power *= self._slopes
        moments = np.zeros((3, 3))
        for a, b in ((0, 1), (1, 2), (2, 0)):
            plane = power.sum(3 - a - b, dtype=float, keepdims=True) * self._indices[a]
            moments[a, a] = (plane * self._indices[a]).sum()
            moments[a, b] = moments[b, a] = (plane * self._indices[b]).sum()
        return self._reciprocal @ moments @ self._reciprocal.T / 2 - energy * np.eye(3)

    def tangents(
        self,
        placement: Placement,
        spectrum: np.ndarray,
        charges: tuple[np.ndarray, np.ndarray],
        moves: np.ndarray,
        strain: np.ndarray,
    ) -> np.ndarray:
        """(atoms,) how the potentials at fixed places change, given the charges with their tangents.

        The charges also go along `moves`, and the periodic directions of the box along `strain`.
        """
        waves = self._spectrum_tangent(placement, charges, moves) * self._weights
        if strain.any():
            waves += spectrum * (self._slopes * self._form(strain) - float(strain.trace()) * self._weights)
        return self._at_atoms(placement, waves)[:, 0]

    def flow_potentials(
        self, placement: Placement, spectrum: np.ndarray, direction: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return ψ (atoms,) and its gradient (atoms, 3), which give the energy's flow along a direction d.

        For the interaction G and the charge density n, that flow is ∫ ψ·∂n/∂t, with
        ψ(r') = ½ ∫ n(r) · d·(r - r') · G(r - r').
        """
        factors = (direction @ self._reciprocal).tolist()
        along = sum(factor * index for factor, index in zip(factors, self._indices, strict=True))
        results = self._at_atoms(placement, 0.5j * spectrum * self._slopes * along)
        return results[:, 0], results[:, 1:] @ self._to_points.T

    def _spectrum_tangent(
        self, placement: Placement, charges: tuple[np.ndarray, np.ndarray], moves: np.ndarray
    ) -> np.ndarray:
        fraction = placement.fraction, (moves @ self._to_points).astype(self._dtype)
        dual = tuple(part.astype(self._dtype) for part in charges)
        return self._transform(placement, fraction=fraction, charges=dual)

    def _transform(self, placement: Placement, **sources: np.ndarray | tuple) -> np.ndarray:
        x, y, z = self._shape
        mesh = np.zeros((x, y, z + self._order - 1), self._dtype)
        parts = 2 if isinstance(sources["charges"], tuple) else 1
        self._run(spread, parts, placement, mesh=mesh, **sources)
        mesh[:, :, : self._order - 1] += mesh[:, :, z:]
        return fft.rfftn(mesh[:, :, :z], workers=self._threads)

    def _at_atoms(self, placement: Placement, waves: np.ndarray) -> np.ndarray:
        mesh = fft.irfftn(waves, self._shape, norm="forward", overwrite_x=True, workers=self._threads)
        mesh = np.concatenate([mesh, mesh[:, :, : self._order - 1]], 2)
        results = np.empty((len(placement.atoms), 4), self._dtype)
        self._run(gather, 1, placement, mesh=mesh, results=results)
        return results

    def _run(
        self, function: Callable, parts: int, placement: Placement, **arrays: np.ndarray | tuple
    ) -> None:
        if (function, parts) not in self._calls:
            kernel = compiled(function, MeshForm(self._order, parts), self._dtype)
            splines = spline_table(self._order).astype(self._dtype)
            self._calls[function, parts] = Call(kernel, splines=splines, shape=self._shape)
        call = self._calls[function, parts]
        call.set(**placement._asdict() | arrays)
        call(0, len(placement.atoms))
        del call.arguments["mesh"]  # Its memory is needed for the transform.

    def _form(self, matrix: np.ndarray) -> np.ndarray:
        """k · matrix · k for every wave, for a symmetric matrix."""
        (xx, xy, xz), (_, yy, yz), (_, _, zz) = (self._reciprocal.T @ matrix @ self._reciprocal).tolist()
        x, y, z = self._indices
        return xx * x * x + 2 * xy * x * y + yy * y * y + (2 * xz * x + 2 * yz * y + zz * z) * z

    def _weights_and_slopes(self) -> tuple[np.ndarray, np.ndarray]:
        """The weights, and -2 times their derivative in the square of k's periodic part."""
        box, reach, smearing = self.box, self.box.reach, self._smearing
        squares = self._form(np.eye(3))
        squares[0, 0, 0] = 1
        # Both the spreading and the gathering smooth by a spline, which this undoes.
        x, y, z = (
            np.sinc(self._indices[axis] / int(self._shape[axis])) ** (-2 * self._order) for axis in range(3)
        )
        factor = COULOMB / abs(float(np.linalg.det(box.matrix)))
        damping = np.exp(np.maximum(-(smearing**2) / 2 * squares, -60))  # Denormal numbers would be slow.
        bare = damping / squares * (4 * math.pi * factor * x * y) * z
        weights, slopes, uniform = bare, 0.0, 0.0
        if box.dimensions == 0:
            weights, uniform = bare * (1 - np.cos(np.sqrt(squares) * reach)), 2 * math.pi * reach**2
        if box.dimensions == 2:
            in_plane = np.sqrt(squares[:, :, :1])  # The first plane of waves lies in the slab.
            in_plane[0, 0] = 0
            cut = bare * (np.exp(-np.minimum(in_plane * reach, 30)) * (1 - 2 * (self._indices[2] % 2)))
            in_plane[0, 0] = np.inf
            weights, slopes, uniform = bare - cut, -cut * (reach / in_plane), -2 * math.pi * reach**2
        weights[0, 0, 0] = factor * uniform
        return weights, slopes + weights * (smearing**2 + 2 / squares)
