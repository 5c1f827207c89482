"""The whole model in one pass over each block of atoms, with no autograd and nothing leaving the cache.

The plain form gives site energies and g = ∂E/∂(edge vector). The dual form gives the gradient of any loss on
them. With ē = ∂loss/∂(site energy) and v = ∂loss/∂g, that gradient is the tangent of ∂E/∂weights when the
vectors move along v and the cotangent 1 of each site energy, its seed, moves along ē.

The dual form of a `curvature` gives the tangent of g instead, which is the Hessian's product with v.

With messages or charges the kernel is run once for each of `passes`. The energies and the g of all add up.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from symmforce.backends.cpu.compiler.grids import Grid, Shape, carve, size_of
from symmforce.backends.cpu.compiler.kernel import Array, Declarations, Work
from symmforce.backends.cpu.compiler.tracing import Index, Integer, Variable, choose, loop, when, while_loop
from symmforce.backends.cpu.kernels.edges import (
    AtomEdges,
    edge_arguments,
    edge_scratch_shapes,
    size_of_edges,
)
from symmforce.backends.cpu.kernels.forces import spread_forces
from symmforce.backends.cpu.kernels.invariants import (
    AtomState,
    Matrices,
    invariant_shapes,
    invariants_backward,
    invariants_forward,
)
from symmforce.backends.cpu.kernels.messages import (
    ReceivingEdges,
    RoundBuffers,
    Sending,
    gather_replies,
    message_arguments,
    mix_density,
    pull_back_mixing,
    reply,
    send,
    sending_shapes,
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
from symmforce.backends.cpu.kernels.readouts import pull_back_readouts, readout_arguments, write_readouts
from symmforce.backends.weights import REPULSION_COLUMNS
from symmforce.model.architecture import Architecture
from symmforce.model.uncertainty import HEADS


class SiteForm(NamedTuple):
    """What the kernel is compiled for."""

    sizes: Architecture
    parts: int  # 2 for the dual form
    is_timed: bool = False
    depth: int = 0  # 0 for the local stage, and n for the n-th round of messages
    only_sends: bool = False  # It stops before the energy and the pullback.
    has_energy: bool = True  # Born charges take passes that have only the readouts.
    is_curvature: bool = False

    @property
    def sends(self) -> bool:
        return self.depth < self.sizes.messages

    @property
    def is_first_pass(self) -> bool:
        return self.depth == 0 and self.only_sends == (self.sends or self.sizes.charges)

    def scratch_shapes(self) -> tuple[tuple[Shape, ...], ...]:
        """The start of a thread's workspace. A `member_size` for each atom of a block follows."""
        sizes = self.sizes
        edges = edge_scratch_shapes(sizes.l_max, sizes.radial)
        return edges, invariant_shapes(sizes)[1], layer_shapes(sizes, self.sends)

    def member_shapes(self) -> tuple[tuple[Shape, ...], ...]:
        """The start of an atom's part of the workspace. Its edges follow."""
        return invariant_shapes(self.sizes)[0], sending_shapes(self.sizes, self.sends)

    def member_size(self, most_edges: int) -> int:
        edges = size_of_edges(most_edges, self.sizes.l_max, self.sizes.radial, self.parts)
        return sum(size_of(shapes, self.parts) for shapes in self.member_shapes()) + edges

    def workspace_size(self, most_edges: int) -> int:
        scratch = sum(size_of(shapes, self.parts) for shapes in self.scratch_shapes())
        return scratch + BLOCK * self.member_size(most_edges)

    def arguments(self) -> Declarations:
        features = self.sizes.features
        declared: dict[str, Any] = {
            **packed_arguments(self.sizes, self.sends),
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
        if self.sizes.messages:
            declared |= message_arguments(self.sizes, self.parts)
        if self.sizes.charges:
            declared |= readout_arguments(self.parts)
        if self.parts == 1 or self.is_curvature:
            declared |= {"repulsion": Array((0, REPULSION_COLUMNS)), "vectors_bar": Array((0, 3))}
        if self.is_curvature:
            return declared | {"lever": Array((3,))}
        if self.parts == 1:
            return declared | {
                "probe": Array((0, features, HEADS)),
                "wants_novelty": int,
                "energy": Array((0,)),
                "novelty": Array((0,)),
            }
        return declared | {
            "neighbor": Array((0,), integer=np.int32),
            "energy_bar": Array((0,)),
            "forces_bar": Array((0, 3)),
            "strain_bar": Array((0, 6)),
        }


def passes(sizes: Architecture, parts: int, is_timed: bool = False) -> list[SiteForm]:
    """The stages send in order, and are then pulled back in reverse. A local model takes one pass.

    A pullback computes its stage's forward steps again, which is quicker than fetching them from memory.
    Models that differ only in their cutoff or their elements share their kernels.
    """
    local = replace(sizes, cutoff=0.0, element_rank=1, zbl=True)
    forms = [
        SiteForm(replace(local, charges=sizes.charges and not depth), parts, is_timed, depth)
        for depth in range(sizes.messages + 1)
    ]
    sending = [form._replace(only_sends=True) for form in forms if form.sends or form.sizes.charges]
    return sending + forms[::-1]


def curvature_passes(sizes: Architecture) -> list[SiteForm]:
    return [form._replace(is_curvature=True) for form in passes(sizes, parts=2)]


def born_passes(sizes: Architecture, parts: int) -> list[SiteForm]:
    """Return passes that pull back the readouts alone. The dual form sends first, to find their tangents."""
    sending, pullback = passes(replace(sizes, messages=0, l_message=0), parts)
    forms = [sending, pullback] if parts == 2 else [pullback]
    return [form._replace(has_energy=False) for form in forms]


def sites(form: SiteForm, given: Any, work: Work) -> None:
    """The plain form writes `energy`, `vectors_bar` and perhaps `novelty`. The dual adds to the gradient."""
    steps = _Steps(form, given, work)
    by_element = given.own_matrices if form.parts == 2 else given.own_matrices + given.wants_novelty
    lap(steps.clock, Phase.OUTSIDE)
    for block in _blocks(given, work, by_element, form.has_energy):
        matrix_set = given.own_matrices * given.element[block.atoms[0]]
        steps.forward(block, _matrices(given, "", matrix_set))
        if form.only_sends:
            continue
        transposes = _matrices(given, "_transposed", matrix_set)
        matrices_bar = _matrices(steps.bar, "", matrix_set) if steps.bar else None
        steps.pull_back_mlp(block, transposes, matrices_bar)
        steps.pull_back_atoms(block, transposes, matrices_bar)


class _Steps:
    """The steps for a block, in a thread's workspace."""

    def __init__(self, form: SiteForm, given: Any, work: Work) -> None:
        self.form, self.sizes, self.given = form, form.sizes, given
        self.clock = given.clock if form.is_timed else None
        has_gradient = form.parts == 2 and not form.is_curvature
        self.bar: Any = _gradient_of_task(given, work.task) if has_gradient else None
        memory = given.workspace[work.thread * given.workspace_row :]
        scratch, self.members = _carve_all(memory, form.scratch_shapes(), form.parts)
        self.edge_scratch, self.scratch, self.layers = scratch
        if form.sizes.messages:
            self.received = RoundBuffers(given.messages, given.replies, form.sizes, form.parts)
            self.outgoing = RoundBuffers(given.next_messages, given.next_replies, form.sizes, form.parts)

    def forward(self, block: Block, weights: Matrices) -> None:
        form, sizes, given, layers = self.form, self.sizes, self.given, self.layers
        for member, atom, _ in block.members():
            state, sending, edges = self._saved(member, atom)
            if self.bar and form.is_first_pass and form.has_energy:
                spread_forces(given, atom)
            edges.expand_angles()
            lap(self.clock, Phase.HARMONICS)
            edges.expand_radial()
            lap(self.clock, Phase.RADIAL)
            edges.sum_density(state.density)
            lap(self.clock, Phase.DENSITY)
            invariants_forward(layers.features[member], state, self.scratch, sizes, weights)
            if form.sends:
                mix_density(sending, state.density, sizes, weights.send_angular)
            lap(self.clock, Phase.INVARIANTS)
        context = (lambda atom: self.received.message(given.site[atom]).context) if form.depth else None
        mlp_forward(layers, sizes, block, weights, context)
        if sizes.charges and form.only_sends:
            write_readouts(layers.hidden[sizes.layers - 1], block, sizes.readout_scale)
        lap(self.clock, Phase.MLP)
        if form.sends:
            for member, atom, _ in block.members():
                _, sending, edges = self._saved(member, atom)
                if form.only_sends:
                    send(self.outgoing.message(given.site[atom]), layers.sent[member], sending, sizes)
                else:
                    gather_replies(
                        layers.sent_bar[member], layers.sent[member], sending, edges, self.outgoing
                    )
            lap(self.clock, Phase.MESSAGES)

    def pull_back_mlp(self, block: Block, transposes: Matrices, matrices_bar: Matrices | None) -> None:
        if self.sizes.charges:
            last = self.sizes.layers - 1
            hidden, hidden_bar = self.layers.hidden[last], self.layers.hidden_bar[last]
            pull_back_readouts(hidden_bar, hidden, block, self.bar, self.sizes.readout_scale)
        mlp_backward(self.layers, self.sizes, block, transposes)
        if matrices_bar:
            add_mlp_gradient(self.layers, self.sizes, block, matrices_bar, self.bar)
        elif self.form.has_energy and self.form.parts == 1:
            read_out(self.layers, self.sizes, block)
        lap(self.clock, Phase.MLP)
        if self.form.parts == 1 and not self.form.depth:
            with when(self.given.wants_novelty > 0):
                write_novelty(self.layers, self.sizes, block)
            lap(self.clock, Phase.UNCERTAINTY)

    def pull_back_atoms(self, block: Block, transposes: Matrices, matrices_bar: Matrices | None) -> None:
        form, sizes, given, layers = self.form, self.sizes, self.given, self.layers
        density_bar = self.scratch.density_bar
        for member, atom, element in block.members():
            state, sending, edges = self._saved(member, atom)
            features_bar = layers.features_bar[member]
            invariants_backward(features_bar, state, self.scratch, sizes, transposes, matrices_bar)
            if form.sends:
                gradient = matrices_bar.send_angular if matrices_bar else None
                pull_back_mixing(
                    density_bar, state.density, sending, sizes, transposes.send_angular, gradient
                )
            lap(self.clock, Phase.INVARIANTS_BACK)
            if form.depth:
                reply(self.received.reply(given.reply_row[atom]), density_bar, layers.hidden_bar[0, member])
            elif form.has_energy:
                add_lone_energy(layers.energy[member:], edges, element, block.seed(atom), self.bar)
            if self.bar:
                edges.pull_back(density_bar, self.edge_scratch, None, self.bar.radial)
            else:
                if form.has_energy and not form.depth:
                    add_repulsion(layers.energy[member:], edges, block.seed(atom))
                edges.pull_back(density_bar, self.edge_scratch, given.vectors_bar, None)
                if form.has_energy and form.parts == 1:
                    given.energy[atom] = layers.energy[member]
            lap(self.clock, Phase.EDGES_BACK)

    def _saved(self, member: Integer, atom: Index) -> tuple[AtomState, Sending, AtomEdges]:
        own = self.members[member * self.given.member_size :]
        (state, sending), memory = _carve_all(own, self.form.member_shapes(), self.form.parts)
        if self.form.depth:
            return state, sending, ReceivingEdges(self.given, atom, memory, self.sizes.l_max, self.received)
        return state, sending, AtomEdges(self.given, atom, memory, self.sizes.l_max)


def _carve_all(memory: Grid, records: tuple[tuple[Shape, ...], ...], parts: int) -> tuple[list[Any], Grid]:
    """The records end to end, and the memory after them."""
    carved = []
    for shapes in records:
        carved.append(carve(memory, shapes, parts))
        memory = memory[size_of(shapes, parts) :]
    return carved, memory


def _blocks(given: Any, work: Work, by_element: Index, has_energy: bool) -> Iterator[Block]:
    """A loop over the blocks. One ends when it is full or, unless `by_element` is 0, at another element."""
    start = Variable(work.start)
    for _ in while_loop(lambda: start.value < work.stop):
        atoms = given.atoms[start.value :]
        size = Variable((work.stop - start.value).at_most(BLOCK))
        with when(by_element > 0):
            for member in loop(size.value):
                is_same = given.element[atoms[member]].equals(given.element[atoms[0]])
                size.value = choose(is_same, size.value, size.value.at_most(member))
        yield Block(given, atoms, size.value, has_energy)
        start.value += size.value


def _matrices(source: Any, suffix: str, matrix_set: Index) -> Matrices:
    return Matrices(*(getattr(source, name + suffix)[matrix_set] for name in Matrices._fields))


def _gradient_of_task(given: Any, task: Index) -> Packed:
    offset = task * given.gradient_row
    return Packed(*(getattr(given, f"{name}_bar").moved(offset) for name in Packed._fields))
