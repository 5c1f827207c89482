"""The steps from an atom's neighbour vectors to its density, and back.

The edges are copied into chunks of a workspace that stays in cache. Geometry and harmonics are vectorised
over a chunk's edges, and radial functions over k, so a pair's parameters are one contiguous load. The density
is then the matrix product Y[lm, edge] @ R[edge, k], with no scatter.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from symmforce.backends.cpu.compiler.grids import Grid, Span, carve, size_of, spans
from symmforce.backends.cpu.compiler.kernel import Array, Declarations
from symmforce.backends.cpu.compiler.lanes import Lanes, Real, clamp, dot, exp, sqrt, zeros
from symmforce.backends.cpu.compiler.tracing import Index, Integer, loop
from symmforce.backends.cpu.kernels.algebra import matmul, sum_over, sum_products, transpose
from symmforce.model.envelopes import CUTOFF_EPS
from symmforce.model.harmonics import gradient_coefficients, harmonic_terms

CHUNK = 8  # edges. With AVX-512, sixteen gain about as much as their padding costs.
EDGES = Span(0, CHUNK)
WEIGHT, ETA, CENTER = range(3)  # the rows of a pair's radial parameters


class Chunk(NamedTuple):
    """What the pullback needs of CHUNK edges."""

    unit: Any
    distance: Any
    fade: Any
    envelope: Any
    envelope_slope: Any
    distance_bar: Any
    harmonics: Any
    gaussians: Any
    radial: Any


class EdgeScratch(NamedTuple):
    """What the pullback of one chunk works in."""

    radial_bar: Any
    density_bar_by_k: Any  # This and the next are transposed, and have only the harmonics that turn.
    harmonics_bar_by_edge: Any
    harmonics_bar: Any
    vectors_bar: Any


def chunk_shapes(l_max: int, radial: int) -> Chunk:
    by_k = CHUNK, radial
    row = (CHUNK,)
    return Chunk((3, CHUNK), row, row, row, row, row, ((l_max + 1) ** 2, CHUNK), by_k, by_k)


def edge_scratch_shapes(l_max: int, radial: int) -> EdgeScratch:
    harmonics, turning = (l_max + 1) ** 2, _turning_harmonics(l_max)
    return EdgeScratch((CHUNK, radial), (radial, turning), (CHUNK, turning), (harmonics, CHUNK), (3, CHUNK))


def _turning_harmonics(l_max: int) -> int:
    """How many of the last harmonics get a cotangent. The constant one needs none, but may fill a vector."""
    harmonics = (l_max + 1) ** 2
    return min(harmonics, _whole_chunks(harmonics - 1))


def size_of_edges(count: int, l_max: int, radial: int, parts: int) -> int:
    """The reals of the workspace that an atom with `count` edges takes."""
    return _whole_chunks(count) // CHUNK * size_of(chunk_shapes(l_max, radial), parts)


def _whole_chunks(count: int) -> int:
    return -(-count // CHUNK) * CHUNK


def edge_arguments(radial: int, axes: int, parts: int, radial_parts: int) -> Declarations:
    """`Edges` with the vectors, the radial parameters, and a workspace with a row for each thread."""
    return {
        "first": Array((0,), integer=np.int64),
        "pair": Array((0,), integer=np.int32),
        "fade": Array((0,)),
        "cutoff": Array((1,)),
        "vectors": Array((0, axes), parts),
        "radial": Array((0, 3, radial), radial_parts),
        "workspace": Array((0,)),
        "workspace_row": int,
    }


def smooth_cutoff(distance: Lanes, inverse_cutoff: Real) -> tuple[Lanes, Lanes]:
    """fc and its slope."""
    x = distance * inverse_cutoff
    pole = 1 / clamp(1 - x * x, CUTOFF_EPS)
    value = exp(1 - pole)
    return value, -2 * inverse_cutoff * value * x * pole * pole


def gaussian(parameters: Grid, distance: Lanes, k: Span) -> Lanes:
    offset = distance - parameters[CENTER, k]
    return exp(clamp(-parameters[ETA, k] * offset * offset, high=80.0))


@dataclass(frozen=True)
class AtomEdges:
    """One atom's edges. `given` holds the `edge_arguments`, and `memory` has `size_of_edges`."""

    given: Any
    atom: Integer
    memory: Grid
    l_max: int

    def chunks(self) -> Iterator[tuple[Chunk, Index, Index]]:
        """A loop over the chunks, with the first edge of each and its number of edges."""
        first, count = self._range()
        for start in loop(count, step=CHUNK):
            yield self._chunk(start // CHUNK), first + start, (count - start).at_most(CHUNK)

    def each(self) -> Iterator[tuple[Chunk, Integer, Index]]:
        """A loop over the edges, with the chunk of each, its lane there, and its index."""
        first, count = self._range()
        for slot in loop(count):
            yield self._chunk(slot // CHUNK), slot % CHUNK, first + slot

    def expand_angles(self) -> None:
        """Fill the chunks with the geometry and the harmonics."""
        given = self.given
        for chunk, _, _ in self.chunks():  # Lanes without an edge get one at the cutoff.
            chunk.fade[EDGES] = 0.0
            for axis in range(3):
                chunk.unit[axis, EDGES] = 0.0 if axis else given.cutoff[0]
        for chunk, lane, edge in self.each():
            chunk.fade[lane] = given.fade[given.pair[edge]]
            for axis in range(given.vectors.shape[1]):
                chunk.unit[axis, lane] = given.vectors[edge, axis]
        for chunk, _, _ in self.chunks():
            self._measure(chunk)

    def expand_radial(self) -> None:
        for chunk, lane, edge in self.each():
            parameters = self.given.radial[self.given.pair[edge]]
            distance, envelope = chunk.distance[lane], chunk.envelope[lane]
            for k in spans(parameters.shape[1]):
                chunk.gaussians[lane, k] = bell = gaussian(parameters, distance, k)
                chunk.radial[lane, k] = parameters[WEIGHT, k] * envelope * bell

    def sum_density(self, density: Grid) -> None:
        """Write density[lm, k]."""
        self._add_density(density, accumulate=False)

    def pull_back(
        self, density_bar: Grid, scratch: EdgeScratch, vectors_bar: Grid | None, radial_bar: Grid | None
    ) -> None:
        """Write the gradient in the vectors and add that in the radial parameters, whichever is given."""
        turns = vectors_bar is not None and self.l_max > 0
        first_turning = density_bar.shape[0] - _turning_harmonics(self.l_max)
        if turns:
            transpose(scratch.density_bar_by_k, density_bar[first_turning:])
        for chunk, first, count in self.chunks():
            matmul(scratch.radial_bar, chunk.harmonics.T, density_bar, CHUNK, density_bar.shape[0], False)
            if turns:
                by_edge, by_k = scratch.harmonics_bar_by_edge, scratch.density_bar_by_k
                matmul(by_edge, chunk.radial, by_k, CHUNK, density_bar.shape[1], False)
                transpose(scratch.harmonics_bar[first_turning:], by_edge)
            for lane in loop(count):
                self._pull_weights(chunk, lane, first + lane, density_bar, scratch, turns)
                pair = self.given.pair[first + lane]
                parameters_bar = None if radial_bar is None else radial_bar[pair]
                slope = _pull_radial(chunk, lane, self.given.radial[pair], scratch.radial_bar, parameters_bar)
                if vectors_bar is not None:
                    chunk.distance_bar[lane] += slope
            if vectors_bar is not None:
                self._pull_geometry(chunk, scratch)
                for lane in loop(count):
                    for axis in range(vectors_bar.shape[1]):
                        vectors_bar[first + lane, axis] = scratch.vectors_bar[axis, lane].highest

    def _add_density(self, density: Grid, accumulate: bool) -> None:
        chunk = self._chunk(0)
        size = self._chunk_size

        def factors(lm: int, slot: Integer) -> tuple[Lanes, Grid]:
            offset, lane = slot // CHUNK * size, slot % CHUNK
            return chunk.harmonics.moved(offset + lane)[lm, 0], chunk.radial.moved(offset)[lane]

        sum_products([density[lm] for lm in range(density.shape[0])], self._range()[1], factors, accumulate)

    def _pull_weights(
        self, chunk: Chunk, lane: Integer, edge: Index, density_bar: Grid, scratch: EdgeScratch, turns: bool
    ) -> None:
        """Edges that have weights correct `radial_bar` here and, if `turns`, add to `harmonics_bar`."""

    @property
    def _chunk_size(self) -> int:
        return size_of_edges(CHUNK, self.l_max, self.given.radial.shape[2], len(self.given.vectors.parts))

    def _chunk(self, index: Integer) -> Chunk:
        shapes = chunk_shapes(self.l_max, self.given.radial.shape[2])
        return carve(self.memory[index * self._chunk_size :], shapes, len(self.given.vectors.parts))

    def _range(self) -> tuple[Index, Index]:
        first = self.given.first[self.atom]
        return first, self.given.first[self.atom + 1] - first

    def _measure(self, chunk: Chunk) -> None:
        """Turn vectors into directions, distances, envelopes and harmonics."""
        cutoff = self.given.cutoff[0]
        x, y, z = (chunk.unit[axis, EDGES] for axis in range(3))
        if self.given.vectors.shape[1] == 1:
            distance = clamp(x, -cutoff, cutoff)
        else:
            distance = sqrt(x * x + y * y + z * z)
            inverse = 1 / distance
            x, y, z = x * inverse, y * inverse, z * inverse
            for axis, component in enumerate((x, y, z)):
                chunk.unit[axis, EDGES] = component
        for lm, value in enumerate(harmonic_terms(x, y, z, self.l_max)):
            chunk.harmonics[lm, EDGES] = value
        smooth, smooth_slope = smooth_cutoff(distance, 1 / cutoff)
        fade = chunk.fade[EDGES]
        steepness = 2 * fade / clamp(fade * fade, 1e-30)  # 2 / fade, or 0
        t = clamp(1 + (distance - fade) * steepness, 0.0, 1.0)
        rise = t * t * t * (10 + t * (6 * t - 15))
        rise_slope = 30 * steepness * t * t * (1 - t) * (1 - t)
        chunk.distance[EDGES] = distance
        chunk.distance_bar[EDGES] = 0.0
        chunk.envelope[EDGES] = smooth * rise
        chunk.envelope_slope[EDGES] = smooth_slope * rise + smooth * rise_slope

    def _pull_geometry(self, chunk: Chunk, scratch: EdgeScratch) -> None:
        """g = r̄·u + (ū - u·(u·ū)) / r, since only the part of ū across u turns the direction."""
        if self.given.vectors.shape[1] == 1:
            scratch.vectors_bar[0, EDGES] = chunk.distance_bar[EDGES]
            return
        unit = [chunk.unit[axis, EDGES] for axis in range(3)]
        turn = [zeros(CHUNK)] * 3
        if self.l_max:
            inverse = 1 / chunk.distance[EDGES]
            turn = [part * inverse for part in self._unit_bar(chunk, scratch)]
        along = chunk.distance_bar[EDGES] - dot(zip(unit, turn, strict=True))
        for axis in range(3):
            scratch.vectors_bar[axis, EDGES] = along * unit[axis] + turn[axis]

    def _unit_bar(self, chunk: Chunk, scratch: EdgeScratch) -> list[Lanes]:
        table = gradient_coefficients(self.l_max)
        unit_bar = [zeros(CHUNK)] * 3
        for lower in range(self.l_max**2):
            for axis, column in enumerate(table[:, lower].T):
                terms = [
                    (column[lm], scratch.harmonics_bar[lm, EDGES]) for lm in column.nonzero()[0].tolist()
                ]
                if terms:
                    unit_bar[axis] = dot([(dot(terms), chunk.harmonics[lower, EDGES])], unit_bar[axis])
        return unit_bar


def _pull_radial(
    chunk: Chunk, lane: Integer, parameters: Grid, radial_bar: Grid, parameters_bar: Grid | None
) -> Lanes:
    """The distance's cotangent from those of one edge's radial functions. It adds to `parameters_bar`."""
    distance = chunk.distance[lane]
    envelope = chunk.envelope[lane]
    envelope_slope = chunk.envelope_slope[lane]

    def terms(k: Span) -> Lanes:
        offset = distance - parameters[CENTER, k]
        bare = radial_bar[lane, k] * chunk.gaussians[lane, k]
        weighted = bare * parameters[WEIGHT, k]
        along = weighted * envelope * offset
        center_bar = 2 * parameters[ETA, k] * along
        if parameters_bar is not None:
            parameters_bar[WEIGHT, k] += (bare * envelope).highest
            parameters_bar[ETA, k] -= (along * offset).highest
            parameters_bar[CENTER, k] += center_bar.highest
        return weighted * envelope_slope - center_bar

    return sum_over(parameters.shape[1], len(radial_bar.parts), terms)
