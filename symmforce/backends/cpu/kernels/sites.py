"""The whole model in one pass over each block of atoms, with no autograd and nothing leaving the cache.

The plain form gives site energies and g = ∂E/∂(edge vector). The dual form gives the gradient of any loss on
them. With ē = ∂loss/∂(site energy) and v = ∂loss/∂g, that gradient is the tangent of ∂E/∂weights when the
vectors move along v and the cotangent 1 of each site energy, its seed, moves along ē.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from symmforce.backends.cpu.compiler.grids import Shape, carve, room_for
from symmforce.backends.cpu.compiler.kernel import Array, Declarations, Work
from symmforce.backends.cpu.compiler.tracing import Index, Integer, Variable, choose, loop, when, while_loop
from symmforce.backends.cpu.kernels.edges import (
    AtomEdges,
    edge_arguments,
    edge_scratch_shapes,
    room_for_edges,
)
from symmforce.backends.cpu.kernels.forces import spread_forces
from symmforce.backends.cpu.kernels.invariants import (
    AtomState,
    Matrices,
    invariant_shapes,
    invariants_backward,
    invariants_forward,
)
from symmforce.backends.cpu.kernels.mlp import (
    BLOCK,
    Block,
    add_mlp_gradient,
    layer_shapes,
    mlp_backward,
    mlp_forward,
    read_out,
    write_novelty,
)
from symmforce.backends.cpu.kernels.packing import Packed, packed_arguments
from symmforce.backends.cpu.kernels.pairs import add_lone_energy, add_repulsion
from symmforce.backends.cpu.kernels.profile import Phase, lap
from symmforce.backends.weights import REPULSION_COLUMNS
from symmforce.model.architecture import Architecture
from symmforce.model.uncertainty import HEADS


class SiteForm(NamedTuple):
    """What the kernel is compiled for."""

    sizes: Architecture
    parts: int  # 2 for the dual form
    is_timed: bool = False

    @classmethod
    def of(cls, sizes: Architecture, parts: int, is_timed: bool = False) -> "SiteForm":
        """Models that differ only in their cutoff or their elements share a kernel."""
        return cls(replace(sizes, cutoff=0.0, element_rank=1, zbl=True), parts, is_timed)

    def scratch_shapes(self) -> tuple[tuple[Shape, ...], ...]:
        """The start of a thread's workspace. A `member_size` for each atom of a block follows."""
        sizes = self.sizes
        return edge_scratch_shapes(sizes.l_max, sizes.radial), invariant_shapes(sizes)[1], layer_shapes(sizes)

    def member_size(self, most_edges: int) -> int:
        edges = room_for_edges(most_edges, self.sizes.l_max, self.sizes.radial, self.parts)
        return room_for(invariant_shapes(self.sizes)[0], self.parts) + edges

    def workspace_size(self, most_edges: int) -> int:
        scratch = sum(room_for(shapes, self.parts) for shapes in self.scratch_shapes())
        return scratch + BLOCK * self.member_size(most_edges)

    def arguments(self) -> Declarations:
        features = self.sizes.features
        declared: dict[str, Any] = {
            **packed_arguments(self.sizes),
            **edge_arguments(self.sizes.radial, 3, self.parts, 1),
            "member_size": int,
            # The work counts in this list, which is sorted by element.
            "atoms": Array((0,), integer=np.int64),
            "element": Array((0,), integer=np.int64),
            "own_matrices": int,  # 1 if each element has its own set, and 0 if all share one
            "mean": Array((0, features)),
            "gain": Array((0, features)),
            "lone_range": Array((0,)),
            "clock": Array((0,), integer=np.int64),
        }
        if self.parts == 1:
            return declared | {
                "repulsion": Array((0, REPULSION_COLUMNS)),
                "probe": Array((0, features, HEADS)),
                "wants_novelty": int,
                "energy": Array((0,)),
                "novelty": Array((0,)),
                "vectors_bar": Array((0, 3)),
            }
        return declared | {
            "neighbor": Array((0,), integer=np.int32),
            "energy_bar": Array((0,)),
            "forces_bar": Array((0, 3)),
            "strain_bar": Array((0, 6)),
        }


def sites(form: SiteForm, given: Any, work: Work) -> None:
    """The plain form writes `energy`, `vectors_bar` and perhaps `novelty`. The dual adds to the gradient."""
    sizes, is_dual = form.sizes, form.parts == 2
    clock = given.clock if form.is_timed else None
    memory = given.workspace[work.thread * given.workspace_row :]
    records: list[Any] = []
    for shapes in form.scratch_shapes():
        records.append(carve(memory, shapes, form.parts))
        memory = memory[room_for(shapes, form.parts) :]
    edge_scratch, scratch, layers = records
    bar = _gradient_of_task(given, work.task) if is_dual else None

    def saved(member: Integer, atom: Index) -> tuple[AtomState, AtomEdges]:
        own, shapes = memory[member * given.member_size :], invariant_shapes(sizes)[0]
        edges = AtomEdges(given, atom, own[room_for(shapes, form.parts) :], sizes.l_max)
        return carve(own, shapes, form.parts), edges

    by_element = given.own_matrices if is_dual else given.own_matrices + given.wants_novelty
    lap(clock, Phase.OUTSIDE)
    for block in _blocks(given, work, by_element):
        matrix_set = given.own_matrices * given.element[block.atoms[0]]
        weights, transposes = _matrices(given, "", matrix_set), _matrices(given, "_transposed", matrix_set)
        matrices_bar = _matrices(bar, "", matrix_set) if bar else None

        for member, atom, _ in block.members():
            state, edges = saved(member, atom)
            if is_dual:
                spread_forces(given, atom)
            edges.expand_angles()
            lap(clock, Phase.HARMONICS)
            edges.expand_radial()
            lap(clock, Phase.RADIAL)
            edges.sum_density(state.density)
            lap(clock, Phase.DENSITY)
            invariants_forward(layers.features[member], state, scratch, sizes, weights)
            lap(clock, Phase.INVARIANTS)

        mlp_forward(layers, sizes, block, weights)
        mlp_backward(layers, sizes, block, transposes)
        if matrices_bar:
            add_mlp_gradient(layers, sizes, block, matrices_bar, bar)
        else:
            read_out(layers, sizes, block)
            lap(clock, Phase.MLP)
            with when(given.wants_novelty > 0):
                write_novelty(layers, sizes, block)
        lap(clock, Phase.MLP if is_dual else Phase.UNCERTAINTY)

        for member, atom, element in block.members():
            state, edges = saved(member, atom)
            invariants_backward(layers.features_bar[member], state, scratch, sizes, transposes, matrices_bar)
            lap(clock, Phase.INVARIANTS_BACK)
            add_lone_energy(layers.energy[member:], edges, element, block.seed(atom), bar)
            if bar:
                edges.pull_back(scratch.density_bar, edge_scratch, None, bar.radial)
            else:
                add_repulsion(layers.energy[member:], edges)
                edges.pull_back(scratch.density_bar, edge_scratch, given.vectors_bar, None)
                given.energy[atom] = layers.energy[member]
            lap(clock, Phase.EDGES_BACK)


def _blocks(given: Any, work: Work, by_element: Index) -> Iterator[Block]:
    """A loop over the blocks. One ends when it is full or, unless `by_element` is 0, at another element."""
    start = Variable(work.start)
    for _ in while_loop(lambda: start.value < work.stop):
        atoms = given.atoms[start.value :]
        size = Variable((work.stop - start.value).at_most(BLOCK))
        with when(by_element > 0):
            for member in loop(size.value):
                is_same = given.element[atoms[member]].equals(given.element[atoms[0]])
                size.value = choose(is_same, size.value, size.value.at_most(member))
        yield Block(given, atoms, size.value)
        start.value += size.value


def _matrices(source: Any, suffix: str, matrix_set: Index) -> Matrices:
    return Matrices(*(getattr(source, name + suffix)[matrix_set] for name in Matrices._fields))


def _gradient_of_task(given: Any, task: Index) -> Packed:
    offset = task * given.gradient_row
    return Packed(*(getattr(given, f"{name}_bar").moved(offset) for name in Packed._fields))
