"""`model.MessageStage`: what an atom sends, how its neighbours receive it, and the pullback of both.

A round has a `Message` and a `Reply` for each atom. The stage before writes the message, and the round itself
the reply, which holds its cotangents. Every edge has a reverse, so a sender gathers what it needs from its
neighbours' replies, and no two threads write to one place. Both take rows of one size, so that a reply can
take the place of a message that has been read.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from symmforce.backends.cpu.compiler.grids import Grid, Span, carve, size_of, spans
from symmforce.backends.cpu.compiler.kernel import Array, Declarations
from symmforce.backends.cpu.compiler.lanes import Lanes, dot, multiply_add, sqrt, widened, zeros
from symmforce.backends.cpu.compiler.tracing import Index, Integer, Variable
from symmforce.backends.cpu.kernels.algebra import RunningSum, matmul
from symmforce.backends.cpu.kernels.edges import WEIGHT, AtomEdges, Chunk, EdgeScratch, gaussian
from symmforce.model.architecture import Architecture
from symmforce.model.harmonics import degrees


class Message(NamedTuple):
    functions: Any  # the rows of U, and then those of V
    context: Any


class Reply(NamedTuple):
    density_bar: Any
    context_bar: Any


class Sending(NamedTuple):
    """What the pullback needs of a sender."""

    mixed: Any  # the message before its gates
    mixed_bar: Any


def message_shapes(sizes: Architecture) -> Message:
    rows = sum(2 * degree + 1 for degree in sizes.message_degrees)
    return Message((rows, sizes.radial), (sizes.hidden,))


def reply_shapes(sizes: Architecture) -> Reply:
    return Reply(((sizes.l_max + 1) ** 2, sizes.radial), (sizes.hidden,))


def sending_shapes(sizes: Architecture, sends: bool) -> Sending:
    functions = message_shapes(sizes).functions if sends else (0,)
    return Sending(functions, functions)


def message_row_size(sizes: Architecture, parts: int) -> int:
    return max(size_of(message_shapes(sizes), parts), size_of(reply_shapes(sizes), parts))


def message_arguments(sizes: Architecture, parts: int) -> Declarations:
    buffer = Array((0, message_row_size(sizes, parts)))
    return {
        "messages": buffer,  # that this stage receives
        "replies": buffer,  # that it writes
        "next_messages": buffer,  # that it sends to the next stage
        "next_replies": buffer,  # that the next stage has written
        "site": Array((0,), integer=np.int32),  # each atom's row of the buffers
        "far_site": Array((0,), integer=np.int32),  # that of each edge's neighbour
        "reply_row": Array((0,), integer=np.int32),  # each atom's row of `replies`
        "elements": int,
        "next_radial": Array((0, 3, sizes.radial)),
    }


@dataclass(frozen=True)
class RoundBuffers:
    """The buffers of one round of messages."""

    messages: Grid
    replies: Grid
    sizes: Architecture
    parts: int

    def message(self, row: Index) -> Message:
        return carve(self.messages[row], message_shapes(self.sizes), self.parts)

    def reply(self, row: Index) -> Reply:
        return carve(self.replies[row], reply_shapes(self.sizes), self.parts)


def _groups(sizes: Architecture) -> Iterator[tuple[int, int, range]]:
    """Each group of a message's rows that shares a gate: its index, its degree and its rows."""
    first = 0
    for group, degree in enumerate(sizes.message_degrees):
        yield group, degree, range(first, first + 2 * degree + 1)
        first += 2 * degree + 1


def _gates(sent: Grid, sizes: Architecture) -> Grid:
    return sent[sizes.hidden :].reshape(len(sizes.message_degrees), sizes.radial)


def _copy_row(target: Grid, source: Grid) -> None:
    for span in spans(target.shape[0]):
        target[span] = source[span]


def mix_density(sending: Sending, density: Grid, sizes: Architecture, send_angular: Grid) -> None:
    for group, degree, rows in list(_groups(sizes))[1:]:
        orders = density[degree**2 :]
        matmul(sending.mixed[rows.start :], orders, send_angular[group - 1], len(rows), sizes.radial, False)


def _limited(parts: list[Lanes], sizes: Architecture) -> tuple[list[Lanes], Lanes]:
    """`model.messages.limited`, and the factor that it applies."""
    factor = 1 / sqrt(1 + sizes.max_message_norm**-2 * dot((part, part) for part in parts))
    return [factor * part for part in parts], factor


def _pull_back_limit(parts: list[Lanes], limited_bar: list[Lanes], sizes: Architecture) -> list[Lanes]:
    limited, factor = _limited(parts, sizes)
    along = sizes.max_message_norm**-2 * dot(zip(limited, limited_bar, strict=True))
    return [factor * (bar - along * part) for part, bar in zip(limited, limited_bar, strict=True)]


def send(slot: Message, sent: Grid, sending: Sending, sizes: Architecture) -> None:
    """`sent` holds the context and the gates."""
    _copy_row(slot.context, sent)
    for k in spans(sizes.radial):
        for group, degree, rows in _groups(sizes):
            gate = 1 + _gates(sent, sizes)[group, k]
            gated = [gate * sending.mixed[row, k] for row in rows] if degree else [gate]
            for row, part in zip(rows, _limited(gated, sizes)[0], strict=True):
                slot.functions[row, k] = part


def reply(slot: Reply, density_bar: Grid, context_bar: Grid) -> None:
    size = density_bar.shape[0] * density_bar.shape[1]
    _copy_row(slot.density_bar.reshape(size), density_bar.reshape(size))
    _copy_row(slot.context_bar, context_bar)


def gather_replies(
    sent_bar: Grid, sent: Grid, sending: Sending, edges: AtomEdges, outgoing: RoundBuffers
) -> None:
    """From the neighbours' `density_bar` to `sent_bar` and `sending.mixed_bar`."""
    given, sizes = edges.given, outgoing.sizes
    _copy_row(sent_bar[: sizes.hidden], outgoing.reply(given.site[edges.atom]).context_bar)
    is_odd = (degrees(sizes.l_max) % 2).tolist()  # These harmonics change sign on the reverse edge.
    orders = (sizes.l_message + 1) ** 2
    for k in spans(sizes.radial):
        message_bar = [Variable(zeros(k.width, outgoing.parts)) for _ in range(2 * orders - 1)]
        for chunk, lane, edge in edges.each():
            pair = given.pair[edge]
            parameters = given.next_radial[pair % given.elements * given.elements + pair // given.elements]
            radial = (
                parameters[WEIGHT, k] * chunk.envelope[lane] * gaussian(parameters, chunk.distance[lane], k)
            )
            # For the heat current, a reply counts times the way that it has come.
            if hasattr(given, "lever"):
                way = dot((given.lever[axis], given.vectors[edge, axis]) for axis in range(3))
                radial *= Lanes(widened(1.0, 1) + way.parts[:1])
            reply = outgoing.reply(given.far_site[edge]).density_bar
            terms = [(chunk.harmonics[lm, lane], reply[lm, k]) for lm in range(len(is_odd))]
            even = dot((term for term, odd in zip(terms, is_odd, strict=True) if not odd))
            odds = [term for term, odd in zip(terms, is_odd, strict=True) if odd]
            weight_bar = radial * (even - dot(odds) if odds else even)
            for lm in range(orders):
                harmonic = -terms[lm][0] if is_odd[lm] else terms[lm][0]
                message_bar[lm].value = multiply_add(weight_bar, harmonic, message_bar[lm].value)
            for lm, running in enumerate(message_bar[orders:], 1):
                running.value = multiply_add(radial, reply[lm, k], running.value)
        _pull_back_gates(sent_bar, sent, sending, [running.value for running in message_bar], sizes, k)


def _pull_back_gates(
    sent_bar: Grid, sent: Grid, sending: Sending, message_bar: list[Lanes], sizes: Architecture, k: Span
) -> None:
    """The pullback of `send`, for some of the radial functions."""
    for group, degree, rows in _groups(sizes):
        gate = 1 + _gates(sent, sizes)[group, k]
        if not degree:
            _gates(sent_bar, sizes)[group, k] = _pull_back_limit([gate], message_bar[:1], sizes)[0]
            continue
        mixed = [sending.mixed[row, k] for row in rows]
        gated_bar = _pull_back_limit(
            [gate * part for part in mixed], message_bar[rows.start : rows.stop], sizes
        )
        _gates(sent_bar, sizes)[group, k] = dot(zip(gated_bar, mixed, strict=True))
        for row, bar in zip(rows, gated_bar, strict=True):
            sending.mixed_bar[row, k] = gate * bar


def pull_back_mixing(
    density_bar: Grid,
    density: Grid,
    sending: Sending,
    sizes: Architecture,
    transposes: Grid,
    gradient: Grid | None,
) -> None:
    """The pullback of `mix_density`. It adds to `density_bar`, and to the `gradient` if that is given."""
    for group, degree, rows in list(_groups(sizes))[1:]:
        mixed_bar = sending.mixed_bar[rows.start :]
        matmul(density_bar[degree**2 :], mixed_bar, transposes[group - 1], len(rows), sizes.radial, True)
        if gradient is not None:
            matmul(gradient[group - 1], density[degree**2 :].T, mixed_bar, sizes.radial, len(rows), True)


@dataclass(frozen=True)
class ReceivingEdges(AtomEdges):
    """Edges whose radial functions are multiplied by U, and which also add V to the density."""

    received: RoundBuffers

    def sum_density(self, density: Grid) -> None:
        sizes, orders = self.received.sizes, self._orders
        for k in spans(sizes.radial):
            sums = [Variable(zeros(k.width, self.received.parts)) for _ in range(orders - 1)]
            for chunk, lane, edge in self.each():
                message, radial = self._message(edge), chunk.radial[lane, k]
                chunk.radial[lane, k] = radial * self._weight(message, chunk, lane, k)
                for row, running in enumerate(sums, orders):
                    running.value = multiply_add(radial, message[row, k], running.value)
            density[0, k] = 0.0
            for lm in range(1, density.shape[0]):
                density[lm, k] = sums[lm - 1].value if lm < orders else 0.0
        self._add_density(density, accumulate=True)

    def _pull_weights(
        self, chunk: Chunk, lane: Integer, edge: Index, density_bar: Grid, scratch: EdgeScratch, turns: bool
    ) -> None:
        orders, message = self._orders, self._message(edge)
        parameters = self.given.radial[self.given.pair[edge]]
        radial_count = self.received.sizes.radial
        sums = [RunningSum(radial_count, self.received.parts) for _ in range(1, orders if turns else 1)]
        for k in spans(radial_count):
            weighted_bar = scratch.radial_bar[lane, k]
            passed_on = [(density_bar[lm, k], message[orders + lm - 1, k]) for lm in range(1, orders)]
            scratch.radial_bar[lane, k] = dot(
                [(weighted_bar, self._weight(message, chunk, lane, k)), *passed_on]
            )
            weight_bar = weighted_bar * (
                parameters[WEIGHT, k] * chunk.envelope[lane] * chunk.gaussians[lane, k]
            )
            for lm, running in enumerate(sums, 1):
                running.add(weight_bar * message[lm, k])
        for lm, running in enumerate(sums, 1):
            scratch.harmonics_bar[lm, lane] += running.total()

    @property
    def _orders(self) -> int:
        return (self.received.sizes.l_message + 1) ** 2

    def _message(self, edge: Index) -> Grid:
        return self.received.message(self.given.far_site[edge]).functions

    def _weight(self, message: Grid, chunk: Chunk, lane: Integer, k: Span) -> Lanes:
        """U in the direction of the edge."""
        terms = ((message[lm, k], chunk.harmonics[lm, lane]) for lm in range(1, self._orders))
        return dot(terms, message[0, k])
