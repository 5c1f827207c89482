"""What the engine's kernels share: their arguments, and the state of a run."""

from collections.abc import Iterator
from enum import IntEnum, auto
from typing import Any, NamedTuple

import numpy as np

from symmforce.backends.cpu.compiler.grids import Grid, Span
from symmforce.backends.cpu.compiler.kernel import Array, Declarations, Work
from symmforce.backends.cpu.compiler.lanes import Lanes, dot, picked, zeros
from symmforce.backends.cpu.compiler.tracing import Index, Integer, choose, flag, loop
from symmforce.backends.cpu.kernels.mlp import BLOCK

TILE = 2 * BLOCK  # atoms that go through the kernel `sites` together
# Each thread's place in the arrays by atom. A gap keeps threads on their own cache lines.
ROWS = 2 * TILE
BATCH = 128  # atoms or points whose sums are formed together. So no sum depends on the number of threads.
SUMS = 24  # numbers that a batch may sum, at most
AXES = Span(0, 3)


class Progress(IntEnum):
    """The entries of `progress`."""

    STEP = 0
    AWAITS_FORCES = auto()  # 1 if that step's atoms have moved, but their forces are still to come
    NEXT_PASS = auto()  # It is above 0 while the loop has paused, for the host to sum over the charges.
    WANTS_NOVELTY = auto()  # 1 in the last pass of a force call whose uncertainty is needed
    COINCIDE = auto()  # 1 once two atoms have been found in one place
    AWAITS_ADDED = auto()  # 1 while the loop has paused, for the host to add forces of its own
    ASTRAY = auto()  # 1 once a twin has missed the force on some atom by more than `most_missed`


class Job(IntEnum):
    """What threads share out."""

    PLACE_POINTS = 0
    RUN_TILES = auto()
    COLLECT = auto()
    KICK = auto()
    PREPARE = auto()
    MOVE = auto()


# The columns of `calls`: the addresses of a kernel `sites` and of its table, what the pass does, and whether
# the loop pauses before it.
KERNEL, TABLE, KIND, PAUSES = range(4)
SENDING, BORN_PASS, FIRST_PULLBACK, LATER_PULLBACK = range(4)


class EngineForm(NamedTuple):
    real: str  # the model's dtype

    def arguments(self) -> Declarations:
        numbers = Array((0,))
        vectors = Array((0, 3))
        matrix = Array((3, 3))
        indices = Array((0,), integer=np.int32)
        long_indices = Array((0,), integer=np.int64)
        own_numbers = Array((0,), real=self.real)
        own_vectors = Array((0, 3), real=self.real)
        return _by_kind(
            # The structure and its results. `progress` says how far the loop has got.
            ("atoms", int),
            ("positions forces", vectors),
            ("cell", matrix),
            ("progress", long_indices),
            ("energies uncertainty", numbers),
            ("strain_gradient", Array((6,))),
            # The model. `calls` has a row for each pass, and then one for the last with the novelty.
            ("elements passes has_uncertainty", int),
            ("cutoff deficit_slope", float),
            ("offsets sparsest", numbers),
            ("atom_element", indices),
            ("calls", Array((0, 4), integer=np.int64)),
            # The Verlet list, as `CpuVerletList` describes it.
            ("points capacity", int),
            ("owner point_element center counts candidates", indices),
            ("shift built_positions", vectors),
            ("place", Array((0, 4))),
            ("built_cell inverse_cell", matrix),
            ("skin", float),
            # Each thread's tile, under the names of the kernel `sites`.
            ("edge_room", int),
            ("first element", long_indices),
            ("site far_site pair", indices),
            ("vectors vectors_bar", own_vectors),
            ("energy novelty", own_numbers),
            # What each thread adds up for every atom, and what only an atom's own tile writes.
            ("wants_stresses moment_interval", int),
            ("force_sums novelty_sums", Array((0, 4))),
            ("stress_sums", Array((0, 6))),
            ("moment_sums", Array((0, 4, 3))),
            ("virials", Array((0, 3, 3))),
            # What the host has found for the charges.
            ("has_charges", int),
            ("charge_forces", vectors),
            ("charge_strain_gradient", Array((6,))),
            # `Motion`, with its `Bath` and its `Tape`. A lone force call has no moving atoms.
            ("is_moving added_interval last_step mode_count fixes_center rescales mixing_interval seed", int),
            ("timestep damping thermal_energy heating pressure cell_rate cell_energy stiffening", float),
            ("velocities inverse_mass tape_velocities", vectors),
            ("masses noise", numbers),
            ("modes", Array((0, 3, 3))),
            ("tape_interval followed", int),
            ("tape_atoms tape_filled tape_steps", long_indices),
            ("tape_stresses", Array((0, 6))),
            # A twin's loop calls the model's at every outer step, and reads its results.
            ("inner_steps model_kernel model_table", int),
            ("model_progress", long_indices),
            ("model_forces", vectors),
            ("model_strain_gradient model_charge_strain_gradient missed_strain_gradient", Array((6,))),
            ("missed", numbers),
            ("most_missed", float),
            # A `Restraint`. The arrays of its terms' vectors have three rows for each term.
            ("terms trace_interval", int),
            ("stiffness restraint_center", float),
            ("term_kinds term_ends", long_indices),
            ("term_weights term_references trace", numbers),
            ("term_offsets term_directions term_gradients restraint_forces", vectors),
            # Each batch's sums, and what the conductor tells the threads for a job.
            ("sums", Array((0, SUMS))),
            ("orders", Array((4, 3, 3))),
            # The addresses of the kernel `do_job` and of this table, and the `Team`.
            ("do_job table threads serve serve_table", int),
            ("tasks", Array((0, 5), integer=np.int64)),
        )


def _by_kind(*groups: tuple[str, Any]) -> Declarations:
    """Each group has the names of some arguments, with spaces between them, and their kind."""
    return {name: kind for names, kind in groups for name in names.split()}


def batches(work: Work, count: Index) -> Iterator[tuple[Integer, Index, Index]]:
    """A loop over the work's batches, with the index, the first member and the end of each."""
    for batch in loop(work.stop, work.start):
        assert isinstance(batch, Index)
        start = batch * BATCH
        yield batch, start, (start + BATCH).at_most(count)


def is_multiple(step: Index, interval: Index) -> Index:
    """Return 1 or 0, and always 0 for an interval of 0."""
    return flag(interval > 0) * flag((step % choose(interval > 0, interval, 1)).equals(0))


def times(vector: Lanes, matrix: Any) -> Lanes:
    """vector @ matrix, for a grid or for a list of rows."""
    rows = rows_of(matrix) if isinstance(matrix, Grid) else matrix
    return dot((picked(vector, [axis]), row) for axis, row in enumerate(rows))


def cross(a: Lanes, b: Lanes) -> Lanes:
    return picked(a, [1, 2, 0]) * picked(b, [2, 0, 1]) - picked(a, [2, 0, 1]) * picked(b, [1, 2, 0])


def rows_of(matrix: Grid) -> list[Lanes]:
    return [matrix[row, AXES] for row in range(3)]


def unit_vector(axis: int) -> Lanes:
    return picked(zeros(3) + 1.0, [0 if k == axis else 3 for k in range(3)])
