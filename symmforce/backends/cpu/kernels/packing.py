"""`weights.pack_weights` as a kernel, and its pullback to the model's parameters."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from symmforce.backends.cpu.compiler.grids import Grid, Shape, Span, spans
from symmforce.backends.cpu.compiler.kernel import Array, Declarations, Work
from symmforce.backends.cpu.compiler.lanes import Lanes, clamp, dot, exp, zeros
from symmforce.backends.cpu.compiler.tracing import Integer, Variable, loop, when
from symmforce.backends.cpu.kernels.algebra import inner_product, transpose
from symmforce.backends.cpu.kernels.edges import CENTER, ETA, WEIGHT
from symmforce.backends.cpu.kernels.invariants import Matrices
from symmforce.model.architecture import Architecture
from symmforce.model.mlp import SKIP_SCALE


class Packed(NamedTuple):
    """`weights.Weights`, with the radial parameters by pair, and with each element's constant energy."""

    embed: Any
    mix: Any
    first_layer: Any
    deeper: Any
    radial: Any
    bias: Any
    head: Any
    skip: Any
    constant: Any
    lone: Any


def packed_shapes(sizes: Architecture) -> Packed:
    """The shape of each for one set of matrices, one pair or one element."""
    channels = sizes.channels if sizes.l_max else 0
    return Packed(
        embed=(sizes.l_max + 1, sizes.radial, channels),
        mix=(3 * sizes.products, sizes.l_product + 1, channels, channels),
        first_layer=(sizes.features, sizes.hidden),
        deeper=(sizes.layers - 1, sizes.hidden, sizes.hidden),
        radial=(3, sizes.radial),
        bias=(sizes.layers, sizes.hidden),
        head=(sizes.hidden,),
        skip=(sizes.features,),
        constant=(),
        lone=(),
    )


def packed_arguments(sizes: Architecture) -> dict[str, Any]:
    """The packed weights, the transposes of their matrices, and their gradients with a row for each task."""
    shapes = packed_shapes(sizes)._asdict()
    declared: dict[str, Any] = {"gradient_row": int}
    for name, shape in shapes.items():
        declared[name] = declared[f"{name}_bar"] = Array((0, *shape))
    for name in Matrices._fields:
        *stack, rows, columns = shapes[name]
        declared[f"{name}_transposed"] = Array((0, *stack, columns, rows))
    return declared


# The kernels' names for the parameters of a model.
PARAMETERS = {
    "mixing.proportions": "proportions",
    "radial.change": "change",
    "invariants.embed": "embed_stack",
    "invariants.mix": "mix_stack",
    "mlp.first": "first_layer_stack",
    "mlp.deeper": "deeper_stack",
    "mlp.bias": "bias_stack",
    "mlp.output": "output_stack",
}


class PackingForm(NamedTuple):
    sizes: Architecture
    elements: int

    def arguments(self) -> Declarations:
        sizes, shapes = self.sizes, packed_shapes(self.sizes)
        stack = 1 + self.elements if self.elements > 1 else 1
        parameters: dict[str, Shape] = {
            "proportions": (self.elements, sizes.element_rank - 1),
            "change": (stack, stack, *shapes.radial),
            "bias_stack": (stack, math.prod(shapes.bias)),
            "output_stack": (stack, sizes.hidden + sizes.features + 1),
        }
        for name in Matrices._fields:
            parameters[f"{name}_stack"] = sizes.element_rank, math.prod(getattr(shapes, name))
        return packed_arguments(sizes) | {
            **{name + suffix: Array(shape) for name, shape in parameters.items() for suffix in ("", "_bar")},
            "trust": Array((self.elements,)),
            "radial_start": Array((0, *shapes.radial)),
            "radial_scale": Array((1,)),
            "output_scale": Array((1,)),
            "gradient_rows": int,
        }


def pack(form: PackingForm, given: Any, work: Work) -> None:
    """Write the weights of the elements in the work, but for `lone`."""
    for element in loop(work.stop, work.start):
        own, low_rank = _own(form, given, element), _low_rank(form, given, element)
        with when(element < (form.elements if form.sizes.element_rank > 1 else 1)):
            for name in Matrices._fields:
                matrices, transposes = (
                    getattr(given, name)[element],
                    getattr(given, f"{name}_transposed")[element],
                )
                _mix(_flat(matrices), getattr(given, f"{name}_stack"), low_rank)
                *stack, rows, columns = matrices.shape
                for index in loop(math.prod(stack)):
                    transpose(
                        transposes.reshape(0, columns, rows)[index], matrices.reshape(0, rows, columns)[index]
                    )
        for name, stack, scale in _small_weights(form, given, ""):
            _mix(
                _flat(getattr(given, name)[element:][:1]), stack, [(row, scale * share) for row, share in own]
            )
        for neighbor in loop(form.elements):
            pair = element * form.elements + neighbor
            parts = [(given.change[a, b], x * y) for a, x in own for b, y in _own(form, given, neighbor)]
            for k in spans(form.sizes.radial):
                weight, log_eta, center = (
                    dot(((part[row, k], share) for part, share in parts), given.radial_start[pair, row, k])
                    for row in (WEIGHT, ETA, CENTER)
                )
                given.radial[pair, WEIGHT, k] = given.radial_scale[0] * weight
                given.radial[pair, ETA, k] = exp(clamp(log_eta, high=80.0))
                given.radial[pair, CENTER, k] = center


def unpack(form: PackingForm, given: Any, work: Work) -> None:
    """Add the gradient in the packed weights to that in the parameters, and clear it."""

    def taken(bar: Grid, span: Span) -> Lanes:
        running = Variable(zeros(span.width))
        for task in loop(given.gradient_rows):
            row = bar.moved(task * given.gradient_row)
            running.value += row[span]
            row[span] = 0.0
        return running.value

    for element in loop(work.stop, work.start):
        own, low_rank = _own(form, given, element), _low_rank(form, given, element)
        with when(element < (form.elements if form.sizes.element_rank > 1 else 1)):
            for name in Matrices._fields:
                bar, stack = _flat(getattr(given, f"{name}_bar")[element]), getattr(given, f"{name}_stack")
                for span in spans(bar.shape[0]):
                    bar[span] = taken(bar, span)
                for row, _ in low_rank[1:] if bar.shape[0] else ():
                    overlap = inner_product(bar, stack[row])
                    given.proportions_bar[element, row - 1] += given.trust[element] * overlap
                _unmix(getattr(given, f"{name}_stack_bar"), low_rank, bar, taken)
        for name, stack_bar, scale in _small_weights(form, given, "_bar"):
            bar = _flat(getattr(given, name)[element:][:1])
            _unmix(stack_bar, [(row, scale * share) for row, share in own], bar, taken)
        for neighbor in loop(form.elements):
            pair = element * form.elements + neighbor
            parts = [(given.change_bar[a, b], x * y) for a, x in own for b, y in _own(form, given, neighbor)]
            for k in spans(form.sizes.radial):
                slopes = {WEIGHT: given.radial_scale[0], ETA: given.radial[pair, ETA, k], CENTER: 1.0}
                for row, slope in slopes.items():
                    value = slope * taken(given.radial_bar[pair, row], k)
                    for part_bar, share in parts:
                        part_bar[row, k] += share * value


Shares = list[tuple[Any, Any]]  # rows of a stack, each with its coefficient


def _own(form: PackingForm, given: Any, element: Integer) -> Shares:
    """The entries of `ElementMixing.own` that are not 0."""
    return [(0, 1.0), (1 + element, given.trust[element])] if form.elements > 1 else [(0, 1.0)]


def _low_rank(form: PackingForm, given: Any, element: Integer) -> Shares:
    others = range(1, form.sizes.element_rank)
    return [(0, 1.0), *((row, given.trust[element] * given.proportions[element, row - 1]) for row in others)]


def _small_weights(form: PackingForm, given: Any, suffix: str) -> list[tuple[str, Grid, Any]]:
    """As in `AtomicMLP.small_weights`: the name of each, the columns that it is mixed from, and its scale."""
    output, scale = getattr(given, f"output_stack{suffix}"), given.output_scale[0]
    hidden, features = form.sizes.hidden, form.sizes.features
    return [
        (f"bias{suffix}", getattr(given, f"bias_stack{suffix}"), 1.0),
        (f"head{suffix}", output[:, :hidden], scale),
        (f"skip{suffix}", output[:, hidden : hidden + features], SKIP_SCALE * scale),
        (f"constant{suffix}", output[:, hidden + features :], scale),
    ]


def _mix(out: Grid, stack: Grid, shares: Shares) -> None:
    for span in spans(out.shape[0]):
        out[span] = dot((stack[row, span], share) for row, share in shares)


def _unmix(stack_bar: Grid, shares: Shares, bar: Grid, taken: Callable[[Grid, Span], Lanes]) -> None:
    for span in spans(bar.shape[0]):
        value = taken(bar, span)
        for row, share in shares:
            stack_bar[row, span] += share * value


def _flat(grid: Grid) -> Grid:
    return grid.reshape(math.prod(grid.shape))
