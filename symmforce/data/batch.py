"""Structures as a model takes them. An edge is the vector from a centre atom to one of its neighbours."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from ase import Atoms
from ase.data import chemical_symbols
from torch import Tensor

from symmforce.compute import Compute
from symmforce.data.electrons import State, state_of
from symmforce.data.neighbors import find_neighbors
from symmforce.errors import InputError

NEUTRAL_SINGLET = State()
EDGES_PER_ATOM = 10  # An atom's features take about as much memory as this many edges.


@dataclass(frozen=True)
class Neighborhoods:
    """One structure with its edges, packed once and kept on the host. Edges are sorted by centre."""

    element: np.ndarray  # (atoms,) index into the model's elements
    counts: np.ndarray  # (atoms,) the number of each atom's edges
    neighbor: np.ndarray  # (edges,) int32, the atom at the far end
    pair: np.ndarray  # (edges,) int32, the centre's element · elements + the neighbour's
    vectors: np.ndarray  # (edges, 3) Å
    positions: np.ndarray  # (atoms, 3) Å, in float64
    cell: np.ndarray  # (3, 3) Å, in float64, with a vector in each row
    pbc: np.ndarray  # (3,) whether each cell vector is periodic
    state: State = NEUTRAL_SINGLET
    field: np.ndarray | None = None  # (3,) V/Å, the electric field that is applied to it
    wants_born_charges: bool = False  # They take another pass, so they are computed only on request.
    pieces: int = 1  # It may stand for several molecules of one size, end to end, that do not interact.

    @classmethod
    def around(
        cls, atoms: Atoms, numbers: Sequence[int], cutoff: float, compute: Compute, location: str
    ) -> "Neighborhoods":
        """Find the edges for a model of the atomic `numbers`. A refusal calls the structure `location`."""
        element = element_indices(atoms, numbers, location)
        center, neighbor, vectors = find_neighbors(atoms, cutoff, compute.neighbor_list, location)
        return cls(
            element=element,
            counts=np.bincount(center, minlength=len(element)),
            neighbor=neighbor,
            pair=(element[center] * len(numbers) + element[neighbor]).astype(np.int32),
            vectors=vectors.astype(compute.numpy_dtype, copy=False),
            positions=atoms.positions.copy(),
            cell=atoms.cell.array.copy(),
            pbc=atoms.pbc.copy(),
            state=state_of(atoms),
        )

    @classmethod
    def dimers(
        cls, pair: np.ndarray, distance: np.ndarray, elements: int, compute: Compute
    ) -> "Neighborhoods":
        """Dimers that do not see each other. Each has its second atom at +distance along x."""
        element = np.stack(np.divmod(pair, elements), 1).ravel()
        partner = np.arange(len(element), dtype=np.int32) ^ 1
        positions = np.zeros((len(element), 3))
        positions[1::2, 0] = distance
        return cls(
            element=element,
            counts=np.ones_like(element),
            neighbor=partner,
            pair=(element * elements + element[partner]).astype(np.int32),
            vectors=(positions[partner] - positions).astype(compute.numpy_dtype),
            positions=positions,
            cell=np.zeros((3, 3)),
            pbc=np.zeros(3, bool),
            pieces=len(pair),
        )

    @property
    def center(self) -> np.ndarray:
        """(edges,) the atom that owns each edge."""
        return np.arange(len(self.element)).repeat(self.counts)

    @property
    def distances(self) -> np.ndarray:
        """(edges,) Å"""
        return np.linalg.norm(self.vectors, axis=1)

    def of_atoms(self, kept: np.ndarray) -> "Neighborhoods":
        """Return the atoms that a mask or a list of indices picks, with their edges.

        Their neighbours keep the indices of the whole structure, so they give local features but no forces.
        """
        counts = self.counts[kept]
        shifts = self.counts.cumsum()[kept] - counts.cumsum()
        edges = np.arange(counts.sum()) + shifts.repeat(counts)
        return replace(
            self,
            element=self.element[kept],
            counts=counts,
            neighbor=self.neighbor[edges],
            pair=self.pair[edges],
            vectors=self.vectors[edges],
            positions=self.positions[kept],
        )

    def sites_that_feel(self, atoms: np.ndarray, most_edges: int = 100_000) -> Iterator["Feeling"]:
        """Yield the sites whose own edges change when each of these atoms moves, for some atoms at a time."""
        first = np.append(0, self.counts.cumsum())
        felt_by = [np.union1d(self.neighbor[first[atom] : first[atom + 1]], [atom]) for atom in atoms]
        part = np.cumsum([self.counts[sites].sum() for sites in felt_by]) // most_edges
        for number in np.unique(part):
            rows = np.flatnonzero(part == number)
            site = np.concatenate([felt_by[row] for row in rows])
            row = rows.repeat([len(felt_by[row]) for row in rows])
            copies = self.of_atoms(site)
            moved, center = (each.repeat(copies.counts) for each in (atoms[row], site))
            signs = (copies.neighbor == moved).astype(self.vectors.dtype) - (center == moved)
            yield Feeling(copies, site, row, signs)

    def surroundings(self, kept: np.ndarray, hops: int) -> tuple["Neighborhoods", np.ndarray]:
        """The atoms within `hops` edges of the `kept` ones, and a mask of the kept ones among them.

        Edges that lead out of these end at the first atom, so only the kept atoms' messages are right.
        """
        near = kept.copy()
        for _ in range(hops):
            near[self.neighbor[near.repeat(self.counts)]] = True
        part = self.of_atoms(near)
        new_index = np.where(near, near.cumsum() - 1, 0).astype(np.int32)
        return replace(part, neighbor=new_index[part.neighbor]), kept[near]

    def in_parts(self, atoms: int = 5000) -> Iterator["Neighborhoods"]:
        """Parts of up to `atoms` atoms each, which bound the memory of a large structure's features."""
        part = np.arange(len(self.element)) // atoms
        return (self.of_atoms(part == k) for k in range(part.max(initial=0) + 1))


class Feeling(NamedTuple):
    """Each site is here once for each moving atom that it feels, in a model with no messages or charges."""

    copies: Neighborhoods
    site: np.ndarray  # (copies,) its index in the structure
    row: np.ndarray  # (copies,) the place of its moving atom among those that were asked for
    signs: np.ndarray  # (edges,) An edge's vector changes by this times the atom's move.


@dataclass(frozen=True)
class Batch:
    """Several structures end to end, on the model's device. Every stage of a model reads this."""

    frames: int
    frame: Tensor  # (atoms,) the structure that each atom belongs to
    element: Tensor  # (atoms,)
    first: Tensor  # (atoms + 1,) Atom i owns the edges from first[i] up to first[i + 1].
    neighbor: Tensor  # (edges,) int32
    pair: Tensor  # (edges,) int32
    vectors: Tensor  # (edges, 3) Å
    positions: Tensor  # (atoms, 3) Å, in float64
    cells: Tensor  # (frames, 3, 3) Å, in float64
    pbc: Tensor  # (frames, 3)
    states: Tensor  # (frames, 2) the total charge in e and the unpaired electrons, in float64
    fields: Tensor | None = None  # (frames, 3) V/Å, in float64; None if no field is applied
    wants_born_charges: bool = False

    @classmethod
    def join(cls, parts: Sequence[Neighborhoods], device: torch.device) -> "Batch":
        starts = np.cumsum([0, *(len(part.element) for part in parts[:-1])], dtype=np.int32)
        neighbors = [part.neighbor + start for part, start in zip(parts, starts, strict=True)]
        frames = [part for part in parts for _ in range(part.pieces)]
        sizes = [len(part.element) // part.pieces for part in frames]
        arrays = {
            "frame": np.repeat(np.arange(len(frames)), sizes),
            "element": np.concatenate([part.element for part in parts]),
            "first": np.concatenate([[0], *(part.counts for part in parts)]).cumsum(),
            "neighbor": np.concatenate(neighbors),
            "pair": np.concatenate([part.pair for part in parts]),
            "vectors": np.concatenate([part.vectors for part in parts]),
            "positions": np.concatenate([part.positions for part in parts]),
            "cells": np.array([part.cell for part in frames]),
            "pbc": np.array([part.pbc for part in frames]),
            "states": np.array([(part.state.charge, part.state.multiplicity - 1) for part in frames], float),
        }
        if any(part.field is not None for part in parts):
            arrays["fields"] = np.array(
                [np.zeros(3) if part.field is None else part.field for part in frames]
            )
        tensors = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
        return cls(len(frames), **tensors, wants_born_charges=any(part.wants_born_charges for part in parts))

    @classmethod
    def lone_atoms(cls, elements: int, like: Tensor) -> "Batch":
        """One atom of each element, with no edges, on the device and in the precision of `like`."""
        element = torch.arange(elements, device=like.device)
        no_edges = element.new_zeros(0, dtype=torch.int32)
        first = element.new_zeros(elements + 1)
        zeros = partial(like.new_zeros, dtype=torch.float64)
        return cls(
            *(elements, element, element, first, no_edges, no_edges, like.new_zeros(0, 3)),
            positions=zeros(elements, 3),
            cells=zeros(elements, 3, 3),
            pbc=zeros(elements, 3).bool(),
            states=zeros(elements, 2),
        )

    @property
    def center(self) -> Tensor:
        """(edges,) the atom that owns each edge."""
        return torch.repeat_interleave(self.first.diff(), output_size=len(self.pair))

    @property
    def distances(self) -> Tensor:
        """(edges,) Å"""
        return self.vectors.square().sum(1).sqrt()

    def sum_by_frame(self, values: Tensor) -> Tensor:
        """(atoms, ...) -> (frames, ...)"""
        return values.new_zeros(self.frames, *values.shape[1:]).index_add(0, self.frame, values)

    def by_atom(self, values: Tensor) -> Tensor:
        """(frames, ...) -> (atoms, ...)"""
        return values.index_select(0, self.frame)  # Plain indexing has a slow gradient on a GPU.

    def mean_share(self, values: Tensor) -> Tensor:
        """(frames, ...) -> (atoms, ...), each frame's value in equal parts."""
        sizes = self.frame.bincount(minlength=self.frames)[self.frame]
        return self.by_atom(values) / sizes.view(-1, *[1] * (values.ndim - 1))

    def sum_by_center(self, values: Tensor) -> Tensor:
        """(edges, ...) -> (atoms, ...)"""
        return values.new_zeros(len(self.element), *values.shape[1:]).index_add(0, self.center, values)


def in_chunks(structures: Iterable[Neighborhoods], size: int = 100_000) -> Iterator[list[Neighborhoods]]:
    """Group the structures so that a batch of each group takes about the memory of `size` edges."""
    chunk, filled = [], 0
    for structure in structures:
        chunk.append(structure)
        filled += len(structure.pair) + EDGES_PER_ATOM * len(structure.element)
        if filled >= size:
            yield chunk
            chunk, filled = [], 0
    if chunk:
        yield chunk


def batches_of(
    structures: Iterable[Neighborhoods], device: torch.device, size: int = 100_000
) -> Iterator[Batch]:
    return (Batch.join(chunk, device) for chunk in in_chunks(structures, size))


def element_indices(atoms: Atoms, numbers: Sequence[int], location: str) -> np.ndarray:
    """Each atom's index into the atomic numbers that a model knows."""
    lookup = np.full(len(chemical_symbols), -1)
    lookup[list(numbers)] = range(len(numbers))
    element = lookup[atoms.numbers]
    if (element < 0).any():
        present = [chemical_symbols[number] for number in np.unique(atoms.numbers)]
        raise unknown_elements(location, present, [chemical_symbols[number] for number in numbers])
    return element


def unknown_elements(location: str, present: Sequence[str], known: Sequence[str]) -> InputError:
    unknown = ", ".join(symbol for symbol in present if symbol not in known)
    return InputError(f"{location} holds {unknown}, which the model never saw; it knows {', '.join(known)}")
