"""The kernels on a model's parameters, which lie end to end in one array: packing them, and SOAP's step."""

import triton
import triton.language as tl

# The entries of `settings` in a step of SOAP.
PENALTY, KEEP, STEP_SIZE, MOMENTUM, MEMORY, FLOOR = map(tl.constexpr, range(6))
# The columns of a row of `tiles`. A stride is that of A along its rows and its depth, or of B likewise.
TARGET, LEFT, RIGHT, HEIGHT, WIDTH, DEPTH, LEFT_ROW, LEFT_DEPTH, RIGHT_DEPTH, RIGHT_COLUMN, TOP, SIDE = map(
    tl.constexpr, range(12)
)
TILE_COLUMNS = tl.constexpr(12)


@triton.jit(do_not_specialize=["count", "first_eta", "last_eta"])
def pack_kernel(
    packed: tl.tensor,
    parameters: tl.tensor,
    recipe: tl.tuple,
    count: tl.tensor,
    first_eta: tl.tensor,
    last_eta: tl.tensor,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """packed = Σ factor·parameters[left]·parameters[right], and for each eta the exponential of that.

    An index of -1 stands for a factor of 1.
    """
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), packed.dtype.element_ty)
    for term in tl.static_range(TERMS):
        factor, _left, _right, x, y = load_term(parameters, recipe, term * count + index, index < count)
        total += factor * x * y
    is_eta = (index >= first_eta) & (index < last_eta)
    tl.store(packed + index, tl.where(is_eta, tl.exp(tl.where(is_eta, total, 0)), total), index < count)


@triton.jit(do_not_specialize=["count", "first_eta", "last_eta"])
def unpack_kernel(
    gradient: tl.tensor,
    packed_bar: tl.tensor,
    packed: tl.tensor,
    parameters: tl.tensor,
    recipe: tl.tuple,
    count: tl.tensor,
    first_eta: tl.tensor,
    last_eta: tl.tensor,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add the pullback of `pack_kernel` to the `gradient`."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    bar = tl.load(packed_bar + index, index < count, 0)
    bar *= tl.load(packed + index, (index >= first_eta) & (index < last_eta), 1)
    for term in tl.static_range(TERMS):
        factor, left, right, x, y = load_term(parameters, recipe, term * count + index, index < count)
        tl.atomic_add(gradient + left, bar * factor * y, left >= 0, sem="relaxed")
        tl.atomic_add(gradient + right, bar * factor * x, right >= 0, sem="relaxed")


@triton.jit
def load_term(parameters: tl.tensor, recipe: tl.tuple, index: tl.tensor, live: tl.tensor) -> tl.tuple:
    left = tl.load(recipe.left + index, live, -1)
    right = tl.load(recipe.right + index, live, -1)
    x = tl.load(parameters + left, left >= 0, 1)
    y = tl.load(parameters + right, right >= 0, 1)
    return tl.load(recipe.factor + index, live, 0), left, right, x, y


@triton.jit(do_not_specialize=["count"])
def root_kernel(
    gradient: tl.tensor, record: tl.tensor, losses: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Turn the gradient of the squared loss plus the penalties into that of the sum's root.

    `record` gains a step, the loss, and the loss as the highest so far, with NaN as infinity.
    """
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slope = 0.5 / tl.sqrt(tl.load(losses) + tl.load(losses + 1) + 1e-12)
    tl.store(gradient + index, tl.load(gradient + index, index < count, 0) * slope, index < count)
    if tl.program_id(0) == 0:
        loss = tl.sqrt(tl.load(losses))
        tl.atomic_add(record, 1, sem="relaxed")
        tl.atomic_add(record + 1, loss, sem="relaxed")
        tl.atomic_max(record + 2, tl.where(loss == loss, loss, float("inf")), sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def penalize_kernel(
    arrays: tl.tuple,
    gradient: tl.tensor,
    parameters: tl.tensor,
    settings: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Gather the gradient into the blocks' order, with the L2 penalty's added."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = index < count
    place = tl.load(arrays.place + index, live, 0)
    offset = tl.load(parameters + place, live, 0) - tl.load(arrays.anchor + index, live, 0)
    penalty = tl.load(settings + PENALTY) * tl.load(arrays.penalty_factor + index, live, 0)
    tl.store(arrays.gradient + index, tl.load(gradient + place, live, 0) + penalty * offset, live)


@triton.jit
def products_kernel(
    arena: tl.tensor, tiles: tl.tensor, settings: tl.tensor, AVERAGES: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Many matrix products of any sizes within one `arena`, with a program for each tile of a result.

    If AVERAGES, a result is a running mean that KEEPs a share of what it was. A depth of 0 copies the right
    factor.
    """
    row = tiles + tl.program_id(0) * TILE_COLUMNS
    keep = tl.load(settings + KEEP)
    if AVERAGES and keep == 1:
        return
    down = tl.load(row + TOP) + tl.arange(0, TILE)[:, None]
    across = tl.load(row + SIDE) + tl.arange(0, TILE)[None, :]
    height = tl.load(row + HEIGHT)
    width = tl.load(row + WIDTH)
    depth = tl.load(row + DEPTH)
    left = arena + tl.load(row + LEFT) + down * tl.load(row + LEFT_ROW)
    right = arena + tl.load(row + RIGHT) + across * tl.load(row + RIGHT_COLUMN)
    inside = (down < height) & (across < width)
    total = tl.load(right + down * tl.load(row + RIGHT_DEPTH), inside & (0 * down + depth == 0), 0)
    done = 0
    while done < depth:
        k = done + tl.arange(0, TILE)[None, :]
        j = done + tl.arange(0, TILE)[:, None]
        a = tl.load(left + k * tl.load(row + LEFT_DEPTH), (down < height) & (k < depth), 0)
        b = tl.load(right + j * tl.load(row + RIGHT_DEPTH), (j < depth) & (across < width), 0)
        total = tl.dot(a, b, total, input_precision="ieee", out_dtype=total.dtype)
        done += TILE
    target = arena + tl.load(row + TARGET) + down * width + across
    if AVERAGES:
        total = keep * tl.load(target, inside, 0) + (1 - keep) * total
    tl.store(target, total, inside)


@triton.jit(do_not_specialize=["count"])
def adam_kernel(arrays: tl.tuple, settings: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Update the moments with the rotated gradient, and replace that by Adam's direction."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = index < count
    momentum = tl.load(settings + MOMENTUM)
    memory = tl.load(settings + MEMORY)
    rotated = tl.load(arrays.gradient + index, live, 0)
    mean = momentum * tl.load(arrays.mean + index, live, 0) + (1 - momentum) * rotated
    square = memory * tl.load(arrays.square + index, live, 0) + (1 - memory) * rotated * rotated
    tl.store(arrays.mean + index, mean, live)
    tl.store(arrays.square + index, square, live)
    tl.store(arrays.gradient + index, mean / (tl.sqrt(square) + tl.load(settings + FLOOR)), live)


@triton.jit(do_not_specialize=["count"])
def descend_kernel(
    parameters: tl.tensor, arrays: tl.tuple, settings: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = index < count
    place = parameters + tl.load(arrays.place + index, live, 0)
    move = tl.load(settings + STEP_SIZE) * tl.load(arrays.gradient + index, live, 0)
    tl.store(place, tl.load(place, live, 0) - move, live)
