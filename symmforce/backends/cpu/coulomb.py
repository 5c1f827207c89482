"""`model.coulomb` for the structures of a batch, each by the sum over its pairs or on a mesh."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from ase.geometry import minkowski_reduce

from symmforce.backends.cpu.compiler.kernel import Call, compiled
from symmforce.backends.cpu.kernels.coulomb import PADDING, PairForm, sum_pairs
from symmforce.backends.cpu.mesh import Box, Mesh, Placement
from symmforce.backends.splines import fewest_points
from symmforce.data.batch import Batch

BARE_FROM = {"float32": 16.0, "float64": 34.0}  # `PairForm.bare_from`
PAIRS_PER_POINT = 8  # A point of a mesh takes about as long as this many pairs.
FEW_ATOMS = 1000  # With fewer, a molecule's pairs are always quicker than its mesh.


@dataclass(frozen=True)
class Structures:
    """What the charges need of a `Batch`, on the host. Frames with no atoms are left out."""

    sizes: np.ndarray  # (frames,)
    positions: np.ndarray  # (atoms, 3)
    cells: np.ndarray  # (frames, 3, 3)
    pbc: np.ndarray  # (frames, 3)
    states: np.ndarray  # (frames, 2)
    fields: np.ndarray | None  # (frames, 3)

    @classmethod
    def of(cls, batch: Batch) -> "Structures":
        sizes = np.bincount(batch.frame.numpy(), minlength=batch.frames)
        kept = sizes > 0
        cells, pbc, states = (each.numpy(force=True)[kept] for each in (batch.cells, batch.pbc, batch.states))
        fields = None if batch.fields is None else batch.fields.numpy(force=True)[kept]
        return cls(sizes[kept], batch.positions.numpy(force=True), cells, pbc, states, fields)

    @cached_property
    def starts(self) -> np.ndarray:
        return self.sizes.cumsum() - self.sizes

    @cached_property
    def centered(self) -> np.ndarray:
        """(atoms, 3) the positions about each frame's mean, which float32 holds well."""
        return self.positions - self.mean(self.positions)

    @cached_property
    def open_projectors(self) -> np.ndarray:
        """(frames, 3, 3) as `model.coulomb.open_projectors`."""
        projectors = np.eye(3) * (self.pbc.sum(1) == 0)[:, None, None]
        for frame in np.flatnonzero(self.pbc.sum(1) == 2):
            normal = np.cross(*self.cells[frame, self.pbc[frame]])
            projectors[frame] = np.outer(normal, normal) / (normal @ normal)
        return projectors

    @property
    def has_periodic_field(self) -> bool:
        """Whether the forces need the Born charges."""
        return self.fields is not None and bool(self.pbc.any())

    def sum_by_frame(self, values: np.ndarray) -> np.ndarray:
        """(atoms, ...) -> (frames, ...) the sums."""
        return np.add.reduceat(values, self.starts)

    def moved(self) -> "Structures":
        """Return the same structures with nothing cached of their geometry, which has changed in place."""
        moved = Structures(self.sizes, self.positions, self.cells, self.pbc, self.states, self.fields)
        vars(moved)["starts"] = self.starts
        return moved

    def by_atom(self, values: np.ndarray) -> np.ndarray:
        """(frames, ...) -> (atoms, ...)"""
        return values.repeat(self.sizes, 0)

    def mean(self, values: np.ndarray) -> np.ndarray:
        return self.mean_share(self.sum_by_frame(values))

    def mean_share(self, values: np.ndarray) -> np.ndarray:
        """Do what `Batch.mean_share` does."""
        return self.by_atom((values.T / self.sizes).T)


class Meshes:
    """It keeps the last mesh, which serves for as long as the box stays the same, and the pairs' kernels."""

    def __init__(self, smearing: float, dtype: np.dtype, threads: int) -> None:
        self.smearing, self.dtype, self.threads = smearing, dtype, threads
        self._last: Mesh | None = None
        self._pair_sums: dict[int, Call] = {}

    def pair_sum(self, parts: int) -> Call:
        """The kernel `sum_pairs`, in its plain or its dual form."""
        if parts not in self._pair_sums:
            kernel = compiled(
                sum_pairs, PairForm(parts, self.smearing, BARE_FROM[self.dtype.name]), self.dtype
            )
            self._pair_sums[parts] = Call(
                kernel, remaining=(np.arange(2 * PADDING) < PADDING).astype(self.dtype)
            )
        return self._pair_sums[parts]

    def mesh_for(self, positions: np.ndarray, periodic: np.ndarray) -> Mesh | None:
        """None for a molecule whose pairs are quicker to sum."""
        if not len(periodic) and len(positions) < FEW_ATOMS:
            return None
        box = Box.around(positions, _unskewed(periodic.tobytes()), self.smearing)
        if not len(periodic):
            points = fewest_points(box.matrix, self.dtype.name, self.smearing).prod()
            if len(positions) ** 2 < PAIRS_PER_POINT * points:
                return None
        if self._last is None or self._last.box != box:
            self._last = None  # The new one may need its memory.
            self._last = Mesh(box, self.smearing, self.dtype, self.threads)
        return self._last


@lru_cache(1024)
def _unskewed(vectors: bytes) -> np.ndarray:
    """Short periodic vectors for the same lattice, since long ones would take a larger mesh."""
    periodic = np.frombuffer(vectors).reshape(-1, 3)
    if np.square(periodic).sum(1).prod() <= 4 * np.linalg.det(periodic @ periodic.T):
        return periodic
    cell = np.concatenate([periodic, np.zeros((3 - len(periodic), 3))])
    return np.asarray(minkowski_reduce(cell, np.arange(3) < len(periodic))[0])[: len(periodic)]


class _OnMesh(NamedTuple):
    frame: int
    atoms: slice
    mesh: Mesh
    placement: Placement
    spectrum: np.ndarray


class CoulombSum:
    """The `potentials` (atoms,) in V of some charges, and their `gradients` (atoms, 3) in V/Å."""

    def __init__(self, structures: Structures, charges: np.ndarray, meshes: Meshes) -> None:
        self._structures, self._charges, self._dtype = structures, charges, meshes.dtype
        self._meshes = meshes
        self._on_mesh = []
        self._partners = structures.sizes.copy()
        for frame in np.flatnonzero(structures.pbc.any(1) | (structures.sizes >= FEW_ATOMS)).tolist():
            atoms = slice(structures.starts[frame], structures.starts[frame] + structures.sizes[frame])
            positions = structures.positions[atoms]
            if mesh := meshes.mesh_for(positions, structures.cells[frame, structures.pbc[frame]]):
                placement = mesh.place(positions)
                self._on_mesh.append(
                    _OnMesh(frame, atoms, mesh, placement, mesh.spectrum(placement, charges[atoms]))
                )
                self._partners[frame] = 0
        results = self._sum_pairs()
        for part in self._on_mesh:
            results[part.atoms, 0], results[part.atoms, 1:] = part.mesh.potentials(
                part.placement, part.spectrum
            )
        self.potentials = results[:, 0]
        self.gradients = results[:, 1:]

    def strain_gradients(self, forces: np.ndarray) -> np.ndarray:
        """(frames, 3, 3) eV, at fixed charges. Along open directions the `forces` on them give it."""
        structures = self._structures
        is_open = structures.open_projectors
        moments = -is_open @ structures.sum_by_frame(structures.positions[:, :, None] * forces[:, None])
        strain = moments + moments.transpose(0, 2, 1) - moments @ is_open
        for part in self._on_mesh:
            periodic = np.eye(3) - is_open[part.frame]
            strain[part.frame] += periodic @ part.mesh.strain_gradient(part.spectrum) @ periodic
        return strain

    def tangents(self, charges: np.ndarray, moves: np.ndarray, strains: np.ndarray) -> np.ndarray:
        """(atoms,) the potentials' change, along changes of the charges, the positions and the cells."""
        structures = self._structures
        is_open = structures.open_projectors
        if strains.any():  # This is the transpose of the first part of `strain_gradients`.
            stretch = structures.by_atom(is_open @ strains @ (2 * np.eye(3) - is_open))
            moves = moves + (structures.centered[:, None] @ stretch)[:, 0]
        tangents = self._sum_pairs(moves, charges)[:, 0]
        for part in self._on_mesh:
            atoms, periodic = part.atoms, np.eye(3) - is_open[part.frame]
            dual, strain = (self._charges[atoms], charges[atoms]), periodic @ strains[part.frame] @ periodic
            tangents[atoms] = part.mesh.tangents(part.placement, part.spectrum, dual, moves[atoms], strain)
            tangents[atoms] += np.einsum("ix,ix->i", self.gradients[atoms], moves[atoms])
        return tangents

    def flow_potentials(self, direction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return those of `Mesh.flow_potentials`, for a single crystal."""
        (part,) = self._on_mesh
        return part.mesh.flow_potentials(part.placement, part.spectrum, direction)

    def _sum_pairs(self, moves: np.ndarray | None = None, charges: np.ndarray | None = None) -> np.ndarray:
        """(atoms, 4) the results of `sum_pairs`, in its dual form if tangents are given."""
        structures, atoms = self._structures, len(self._charges)
        if not self._partners.any():
            return np.zeros((atoms, 4))
        parts = 1 if moves is None else 2
        rows = np.zeros((parts, 4, atoms + PADDING), self._dtype)
        rows[0, :3, :atoms], rows[0, 3, :atoms] = structures.centered.T, self._charges
        if moves is not None:
            rows[1, :3, :atoms], rows[1, 3, :atoms] = moves.T, charges
        results = np.zeros((atoms, 4), self._dtype)
        call = self._meshes.pair_sum(parts)
        call.set(rows=rows if parts > 1 else rows[0], row_length=atoms + PADDING, results=results)
        call.set(
            first_partner=structures.by_atom(structures.starts), partners=structures.by_atom(self._partners)
        )
        call(0, atoms)
        return results.astype(float)
