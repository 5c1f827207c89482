"""`weights.pack_weights` as a kernel, and its pullback to the model's parameters."""

import math
from collections.abc import Iterator
from itertools import product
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
from symmforce.model.sharing import READOUTS

Shares = list[tuple[Any, Any]]  # parts of a stack, each with its coefficient


class Packed(NamedTuple):
    """`weights.Weights`, with the radial parameters by pair."""

    embed: Any
    mix: Any
    first_layer: Any
    deeper: Any
    send: Any
    send_angular: Any
    radial: Any
    bias: Any
    head: Any
    skip: Any
    constant: Any
    lone: Any
    readout: Any  # of `ChargeHead`, if this is the local network of a model with charges


def packed_shapes(sizes: Architecture, sends: bool) -> Packed:
    """The shape of each for one set of matrices, one pair or one element."""
    channels = sizes.channels if sizes.l_max else 0
    return Packed(
        embed=(sizes.l_max + 1, sizes.radial, channels),
        mix=(3 * sizes.products, sizes.l_product + 1, channels, channels),
        first_layer=(sizes.features, sizes.hidden),
        deeper=(sizes.layers - 1, sizes.hidden, sizes.hidden),
        send=(sizes.hidden, sizes.sent if sends else 0),
        send_angular=(2 * sizes.l_message if sends else 0, sizes.radial, sizes.radial),
        radial=(3, sizes.radial),
        bias=(sizes.layers, sizes.hidden),
        head=(sizes.hidden,),
        skip=(sizes.features,),
        constant=(),
        lone=(),
        readout=(READOUTS if sizes.charges else 0, sizes.hidden + 1),
    )


def packed_arguments(sizes: Architecture, sends: bool) -> dict[str, Any]:
    """The packed weights, the transposes of their matrices, and their gradients with a row for each task."""
    shapes = packed_shapes(sizes, sends)._asdict()
    declared: dict[str, Any] = {"gradient_row": int}
    for name, shape in shapes.items():
        declared[name] = declared[f"{name}_bar"] = Array((0, *shape))
    for name in Matrices._fields:
        *stack, rows, columns = shapes[name]
        declared[f"{name}_transposed"] = Array((0, *stack, columns, rows))
    return declared


def parameter_names(sizes: Architecture, depth: int) -> dict[str, str]:
    """The model's parameters that the network at a depth is packed from, by the kernels' names for them."""
    own = f"rounds.{depth - 1}." if depth else ""
    names = {
        "proportions": "mixing.proportions",
        "change": f"{own}radial.change",
        "embed_stack": f"{own}invariants.embed",
        "mix_stack": f"{own}invariants.mix",
        "first_layer_stack": f"{own}mlp.first",
        "deeper_stack": f"{own}mlp.deeper",
        "bias_stack": f"{own}mlp.bias",
        "output_stack": f"{own}mlp.output",
    }
    if depth < sizes.messages:
        names |= {"send_stack": f"rounds.{depth}.send", "send_angular_stack": f"rounds.{depth}.send_angular"}
    if sizes.charges and not depth:
        names["readout_stack"] = "charges.readout"
    return names


class PackingForm(NamedTuple):
    sizes: Architecture
    elements: int
    sends: bool

    @property
    def sets(self) -> int:
        """Each element has a set of matrices, or all share one."""
        return self.elements if self.sizes.element_rank > 1 else 1

    def arguments(self) -> Declarations:
        sizes, shapes = self.sizes, packed_shapes(self.sizes, self.sends)
        stack = 1 + self.elements if self.elements > 1 else 1
        parameters: dict[str, Shape] = {
            "proportions": (self.elements, sizes.element_rank - 1),
            "change": (stack, stack, *shapes.radial),
            "bias_stack": (stack, math.prod(shapes.bias)),
            "output_stack": (stack, sizes.hidden + sizes.features + 1),
            "readout_stack": (READOUTS, stack, sizes.hidden + 1),
        }
        for name in Matrices._fields:
            parameters[f"{name}_stack"] = sizes.element_rank, math.prod(getattr(shapes, name))
        return packed_arguments(sizes, self.sends) | {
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
        with when(element < form.sets):
            for name in Matrices._fields:
                _pack_matrices(form, given, element, name)
        for packed, stack, shares in _small_weights(form, given, element, ""):
            _mix(packed, stack, shares)
        for pair, parts in _pairs(form, given, element, given.change):
            for k in spans(form.sizes.radial):
                weight, log_eta, center = (
                    dot(((part[row, k], share) for part, share in parts), given.radial_start[pair, row, k])
                    for row in (WEIGHT, ETA, CENTER)
                )
                given.radial[pair, WEIGHT, k] = given.radial_scale[0] * weight
                given.radial[pair, ETA, k] = exp(clamp(log_eta, high=80.0))
                given.radial[pair, CENTER, k] = center


def _pack_matrices(form: PackingForm, given: Any, element: Integer, name: str) -> None:
    matrices = getattr(given, name)[element]
    transposes = getattr(given, f"{name}_transposed")[element]
    _mix(_row_of(given, name, element), getattr(given, f"{name}_stack"), _low_rank(form, given, element))
    *stack, rows, columns = matrices.shape
    for index in loop(math.prod(stack)):
        transpose(transposes.reshape(0, columns, rows)[index], matrices.reshape(0, rows, columns)[index])


def unpack(form: PackingForm, given: Any, work: Work) -> None:
    """Add the gradient in the packed weights to that in the parameters, and clear it."""
    for element in loop(work.stop, work.start):
        with when(element < form.sets):
            for name in Matrices._fields:
                _unpack_matrices(form, given, element, name)
        for bar, stack_bar, shares in _small_weights(form, given, element, "_bar"):
            _unmix(given, stack_bar, shares, bar)
        for pair, parts_bar in _pairs(form, given, element, given.change_bar):
            for k in spans(form.sizes.radial):
                slopes = {WEIGHT: given.radial_scale[0], ETA: given.radial[pair, ETA, k], CENTER: 1.0}
                for row, slope in slopes.items():
                    value = slope * _take(given, given.radial_bar[pair, row], k)
                    for part_bar, share in parts_bar:
                        part_bar[row, k] += share * value


def _unpack_matrices(form: PackingForm, given: Any, element: Integer, name: str) -> None:
    bar = _row_of(given, f"{name}_bar", element)
    stack = getattr(given, f"{name}_stack")
    if form.sizes.element_rank > 1 and bar.shape[0]:
        for span in spans(bar.shape[0]):
            bar[span] = _take(given, bar, span)
        for row in range(1, form.sizes.element_rank):
            given.proportions_bar[element, row - 1] += given.trust[element] * inner_product(bar, stack[row])
    _unmix(given, getattr(given, f"{name}_stack_bar"), _low_rank(form, given, element), bar)


def _take(given: Any, bar: Grid, span: Span) -> Lanes:
    """The sum of all tasks' gradients, which are then cleared."""
    running = Variable(zeros(span.width))
    for task in loop(given.gradient_rows):
        row = bar.moved(task * given.gradient_row)
        running.value += row[span]
        row[span] = 0.0
    return running.value


def _own(form: PackingForm, given: Any, element: Integer) -> Shares:
    """The entries of `ElementMixing.own` that are not 0."""
    return [(0, 1.0), (1 + element, given.trust[element])] if form.elements > 1 else [(0, 1.0)]


def _low_rank(form: PackingForm, given: Any, element: Integer) -> Shares:
    others = range(1, form.sizes.element_rank)
    return [(0, 1.0), *((row, given.trust[element] * given.proportions[element, row - 1]) for row in others)]


def _pairs(form: PackingForm, given: Any, center: Integer, change: Grid) -> Iterator[tuple[Integer, Shares]]:
    """A loop over an element's pairs, each with its parts of `RadialFunctions.change`."""
    for neighbor in loop(form.elements):
        both = product(_own(form, given, center), _own(form, given, neighbor))
        yield center * form.elements + neighbor, [(change[a, b], x * y) for (a, x), (b, y) in both]


def _small_weights(
    form: PackingForm, given: Any, element: Integer, suffix: str
) -> Iterator[tuple[Grid, Grid, Shares]]:
    """As in `AtomicMLP.small_weights`: each packed row, and the columns that it is mixed from."""
    output, scale = getattr(given, f"output_stack{suffix}"), given.output_scale[0]
    hidden, features = form.sizes.hidden, form.sizes.features
    for name, stack, factor in (
        ("bias", getattr(given, f"bias_stack{suffix}"), 1.0),
        ("head", output[:, :hidden], scale),
        ("skip", output[:, hidden : hidden + features], SKIP_SCALE * scale),
        ("constant", output[:, hidden + features :], scale),
    ):
        shares = [(row, factor * share) for row, share in _own(form, given, element)]
        yield _row_of(given, name + suffix, element), stack, shares
    readouts = getattr(given, f"readout{suffix}")
    stacks = getattr(given, f"readout_stack{suffix}")
    for readout in range(readouts.shape[1]):
        yield readouts[element, readout], stacks[readout], _own(form, given, element)


def _mix(out: Grid, stack: Grid, shares: Shares) -> None:
    for span in spans(out.shape[0]):
        out[span] = dot((stack[row, span], share) for row, share in shares)


def _unmix(given: Any, stack_bar: Grid, shares: Shares, bar: Grid) -> None:
    for span in spans(bar.shape[0]):
        value = _take(given, bar, span)
        for row, share in shares:
            stack_bar[row, span] += share * value


def _row_of(given: Any, name: str, element: Integer) -> Grid:
    """All of an element's entries in one of the packed arrays."""
    array = getattr(given, name)
    return array.reshape(0, math.prod(array.shape[1:]))[element]
