"""The two kernels of the density alone. In their dual form, the vectors and radial parameters are dual."""

from typing import Any, NamedTuple

from symmforce.backends.cpu.compiler.grids import Grid, carve, size_of, spans
from symmforce.backends.cpu.compiler.kernel import Array, Declarations, Work
from symmforce.backends.cpu.compiler.tracing import Integer, loop
from symmforce.backends.cpu.kernels.edges import (
    AtomEdges,
    edge_arguments,
    edge_scratch_shapes,
    size_of_edges,
)


class DensityForm(NamedTuple):
    l_max: int
    radial: int
    axes: int  # of a vector. With one, it is a distance of any sign.
    parts: int  # 2 for the dual form

    @property
    def density_shape(self) -> tuple[int, int]:
        return (self.l_max + 1) ** 2, self.radial

    @property
    def scratch_size(self) -> int:
        """The reals at the start of a thread's workspace. The edges follow."""
        return size_of((*edge_scratch_shapes(self.l_max, self.radial), self.density_shape), self.parts)

    def workspace_size(self, most_edges: int) -> int:
        return self.scratch_size + size_of_edges(most_edges, self.l_max, self.radial, self.parts)

    def arguments(self) -> Declarations:
        """`density` is the result of the sums, and the cotangent for the pullback."""
        return {
            **edge_arguments(self.radial, self.axes, self.parts, self.parts),
            "density": Array((0, *self.density_shape)),
            "vectors_bar": Array((0, self.axes)),
            "radial_bar": Array((0, 3, self.radial)),
            "radial_bar_row": int,  # Each task adds to a row of its own.
        }


class _Sums(NamedTuple):
    density: Any


def density_sums(form: DensityForm, given: Any, work: Work) -> None:
    memory = given.workspace[work.thread * given.workspace_row :]
    (density,) = carve(memory, _Sums(form.density_shape), form.parts)
    for atom in loop(work.stop, work.start):
        _expanded(form, given, atom, memory).sum_density(density)
        flat, out = (
            grid.reshape(form.density_shape[0] * form.radial) for grid in (density, given.density[atom])
        )
        for span in spans(flat.shape[0]):
            out[span] = flat[span].highest


def density_pullback(form: DensityForm, given: Any, work: Work) -> None:
    memory = given.workspace[work.thread * given.workspace_row :]
    scratch = carve(memory, edge_scratch_shapes(form.l_max, form.radial), form.parts)
    radial_bar = given.radial_bar.moved(work.task * given.radial_bar_row)
    for atom in loop(work.stop, work.start):
        _expanded(form, given, atom, memory).pull_back(
            given.density[atom], scratch, given.vectors_bar, radial_bar
        )


def _expanded(form: DensityForm, given: Any, atom: Integer, memory: Grid) -> AtomEdges:
    edges = AtomEdges(given, atom, memory[form.scratch_size :], form.l_max)
    edges.expand_angles()
    edges.expand_radial()
    return edges
