"""Force calls on many structures of one size that move a little at a time, each with a Verlet list."""

from collections.abc import Sequence

import numpy as np
import torch
from ase import Atoms

from symmforce.backends.verlet import SKIN, inverse_cell
from symmforce.data.batch import Batch, element_indices
from symmforce.data.electrons import check_electrostatics, state_of
from symmforce.data.neighbors import find_neighbors
from symmforce.errors import InputError
from symmforce.inference.evaluator import Evaluator
from symmforce.model.outputs import Outputs


class MovingStructures:
    """Arrays have a row for each structure. Lists are padded to one length, so NumPy takes all at once."""

    def __init__(self, evaluator: Evaluator, structures: Sequence[tuple[str, Atoms]]) -> None:
        """Each structure comes after its location."""
        self._evaluator, model = evaluator, evaluator.model
        self._atoms = [
            Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc) for _, atoms in structures
        ]
        self._element = np.array(
            [element_indices(atoms, model.numbers, place) for place, atoms in structures]
        )
        self._pbc = np.array([atoms.pbc for atoms in self._atoms])
        self._states = np.array([state_of(atoms) for _, atoms in structures], float) - [0, 1]
        count, size = self._element.shape
        self._built_positions = np.zeros((count, size, 3))
        self._built_cells, self._inverse_cells = np.zeros((2, count, 3, 3))
        self._lengths = np.zeros(count, int)
        self._center, self._neighbor = np.zeros((2, count, 0), np.int32)
        self._shifts = np.zeros((count, 0, 3))  # whole numbers of cell vectors
        for row, (location, atoms) in enumerate(structures):
            if model.charges:
                check_electrostatics(atoms, location)
            self._build(row, location)

    def __call__(self, rows: np.ndarray, positions: np.ndarray, cells: np.ndarray) -> Outputs[np.ndarray]:
        """The outputs, as (rows, atoms, ...). A structure that cannot be evaluated gets infinite energies."""
        failed = []
        for index in np.flatnonzero(~self._still_hold(rows, positions, cells)):
            atoms = self._atoms[rows[index]]
            atoms.positions, atoms.cell = positions[index], cells[index]
            try:
                self._build(rows[index], "the structure")
            except InputError:
                failed.append(index)
        if failed:  # They stand in as they were at their last search.
            positions, cells = positions.copy(), cells.copy()
            positions[failed] = self._built_positions[rows[failed]]
            cells[failed] = self._built_cells[rows[failed]]
        outputs = self._evaluator.of_batch(self._batch(rows, positions, cells))
        outputs = outputs.map(lambda values: values.reshape(len(rows), -1, *values.shape[1:]))
        outputs.energies[failed] = np.inf
        return outputs

    def _build(self, row: int, location: str) -> None:
        atoms, reach = self._atoms[row], self._evaluator.model.cutoff + SKIN
        center, neighbor, vectors = find_neighbors(
            atoms, reach, self._evaluator.compute.neighbor_list, location
        )
        if (length := len(center)) > self._center.shape[1]:
            padding = (0, 0), (0, length + length // 8 - self._center.shape[1])
            self._center = np.pad(self._center, padding)
            self._neighbor = np.pad(self._neighbor, padding)
            self._shifts = np.pad(self._shifts, (*padding, (0, 0)))
        positions, inverse = atoms.positions, inverse_cell(atoms.cell.array, atoms.pbc)
        self._lengths[row] = length
        self._center[row, :length] = center
        self._neighbor[row, :length] = neighbor
        self._shifts[row, :length] = np.rint((vectors - positions[neighbor] + positions[center]) @ inverse)
        self._built_positions[row] = positions
        self._built_cells[row] = atoms.cell.array
        self._inverse_cells[row] = inverse

    def _still_hold(self, rows: np.ndarray, positions: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """As `verlet.allowed_motion`, with the deformation's exact least singular value."""
        cutoff = self._evaluator.model.cutoff
        deformations = np.eye(3) + self._inverse_cells[rows] @ (cells - self._built_cells[rows])
        allowed = (np.linalg.svd(deformations, compute_uv=False)[:, -1] * (cutoff + SKIN) - cutoff) / 2
        return np.linalg.norm(positions - self._built_positions[rows] @ deformations, axis=2).max(1) < allowed

    def _batch(self, rows: np.ndarray, positions: np.ndarray, cells: np.ndarray) -> Batch:
        model, compute = self._evaluator.model, self._evaluator.compute
        count, size, _ = positions.shape
        positions = positions.reshape(-1, 3)
        element = self._element[rows].ravel()
        starts = size * np.arange(count, dtype=np.int32)[:, None]
        center, neighbor = self._center[rows] + starts, self._neighbor[rows] + starts
        vectors = self._shifts[rows] @ cells
        vectors += positions.take(neighbor, 0)
        vectors -= positions.take(center, 0)
        is_listed = np.arange(center.shape[1]) < self._lengths[rows, None]
        edges = np.flatnonzero(is_listed & (np.einsum("sex,sex->se", vectors, vectors) < model.cutoff**2))
        center, neighbor = center.take(edges), neighbor.take(edges)
        arrays = {
            "frame": np.arange(count).repeat(size),
            "element": element,
            "first": center.searchsorted(np.arange(len(element) + 1, dtype=np.int32)),
            "neighbor": neighbor,
            "pair": (element.take(center) * len(model.numbers) + element.take(neighbor)).astype(np.int32),
            "vectors": vectors.reshape(-1, 3).take(edges, 0).astype(compute.numpy_dtype),
            "positions": positions,
            "cells": cells,
            "pbc": self._pbc[rows],
            "states": self._states[rows],
        }
        tensors = {name: torch.from_numpy(array).to(compute.device) for name, array in arrays.items()}
        return Batch(count, **tensors, wants_born_charges=False)
