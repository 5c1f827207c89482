"""A model with messages on a rank of LAMMPS.

ML-IAP cannot pass messages between ranks, so each rank works out what its ghosts send. The pair style asks
for one cutoff more for each round, so LAMMPS keeps enough ghosts with no `comm_modify` to forget.
"""

from typing import Any

import numpy as np

from symmforce.backends.cpu.batches import FusedModel
from symmforce.backends.cpu.loops.ghosts import Anchors, LongPairs, find_anchors, list_edges
from symmforce.backends.cpu.passes import SiteInputs
from symmforce.model.outputs import Outputs
from symmforce.model.strain import as_matrix

# The bits of `data.vflag` that ask for the virial pair by pair, in total or by atom. Without them LAMMPS
# finds it from the forces.
TALLIED_VIRIAL = 1 | 4


class Domain:
    """A rank's atoms and ghosts. These are its sites, of which the own atoms come first."""

    def __init__(self, fused: FusedModel) -> None:
        self._fused = fused
        self._neighbor = np.empty(1, np.int32)
        self._vectors = np.empty((1, 3), fused.dtype)

    def add_forces(self, data: Any) -> Outputs[np.ndarray]:
        """Give LAMMPS the forces and the virial, and return the outputs of the sites."""
        own = data.iatoms[: data.nlistatoms]
        is_ghost = np.ones(data.ntotal, bool)
        is_ghost[own] = False
        atom_of_site = np.concatenate([own, np.flatnonzero(is_ghost)])
        outputs = self._fused.evaluate(self._inputs(data, atom_of_site))[0]
        forces = data.f.copy()
        forces[atom_of_site] += outputs.forces
        if data.npairs and data.vflag & TALLIED_VIRIAL:
            _tally_virial(data, atom_of_site, outputs.strain_gradients)
        data.f[:] = forces
        return outputs

    def _inputs(self, data: Any, atom_of_site: np.ndarray) -> SiteInputs:
        model, own, sites = self._fused.model, data.nlistatoms, len(atom_of_site)
        site_of_atom = np.empty(sites, np.int32)
        site_of_atom[atom_of_site] = np.arange(sites)
        starts = np.concatenate([[0], data.numneighs[:own].cumsum(dtype=np.int64)])
        pairs = LongPairs(starts, np.zeros(0, np.int32), np.zeros((0, 3)))
        if data.npairs:
            pairs = LongPairs(starts, site_of_atom.take(data.jatoms), data.rij)
        anchors = Anchors(np.empty(sites, np.int64), np.empty((sites, 3)), np.empty(sites))
        find_anchors(anchors, pairs)
        first, reach = np.empty(sites + 1, np.int64), model.sizes.messages * model.cutoff
        while True:
            edges = list_edges(first, self._neighbor, self._vectors, anchors, pairs, model.cutoff, reach)
            if edges < len(self._neighbor):
                break
            self._neighbor = np.empty(edges + edges // 8 + 1, np.int32)
            self._vectors = np.empty((len(self._neighbor), 3), self._fused.dtype)
        # A ghost that is in no pair may be of any element, such as one that another pair style handles.
        element = data.elems[atom_of_site].astype(np.int64).clip(0, len(model.numbers) - 1)
        neighbor = self._neighbor[:edges]
        pair = (element * len(model.numbers)).repeat(np.diff(first)) + element[neighbor]
        hops = np.where(np.arange(sites) < own, 0, np.floor(np.sqrt(anchors.square) / model.cutoff) + 1)
        return SiteInputs(self._vectors[:edges], first, pair.astype(np.int32), element, neighbor, hops)


def _tally_virial(data: Any, atom_of_site: np.ndarray, strain_gradients: np.ndarray) -> None:
    """Add each site's virial. This spoils the forces and the list of pairs.

    LAMMPS takes a virial only from pairs that start at an own atom, and gives each end half of lever ⊗ force.
    So each row of a site's tensor becomes a made-up pair from the first atom, with twice a unit vector as its
    lever. Three more pairs, from that atom to itself, take its halves back.
    """
    tensors = as_matrix(strain_gradients.astype(float))
    ends = np.append(atom_of_site, atom_of_site[0]).repeat(3)
    levers = np.concatenate([np.tile(2 * np.eye(3), (len(tensors), 1)), -np.eye(3)])
    rows = np.concatenate([tensors.reshape(-1, 3), tensors.sum(0)])
    data.pair_i[:] = atom_of_site[0]
    for start in range(0, len(rows), data.npairs):
        part = slice(start, start + data.npairs)
        count = min(data.npairs, len(rows) - start)
        forces = np.zeros((data.npairs, 3))
        data.jatoms[:count], data.rij[:count], forces[:count] = ends[part], levers[part], rows[part]
        data.update_pair_forces(forces)
