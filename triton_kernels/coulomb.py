"""`model.coulomb` on a GPU: the sum over a molecule's pairs, and the way to and from a mesh.

A result is a row of four for each atom: the potential, and its gradient.
"""

import triton
import triton.language as tl

from symmforce.triton_kernels.steps import load_triple


@triton.jit(do_not_specialize=["atoms"])
def pairs_kernel(
    results: tl.tensor,
    positions: tl.tensor,
    charges: tl.tensor,
    partners: tl.tensor,
    constants: tl.tensor,
    atoms: tl.tensor,
    ATOMS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Σ_j q_j·erf(r / width) / r over each atom's `partners` (atoms, 2), from the first up to the second.

    Everything is float64. `constants` holds 1 / width, and the limit of that function at r = 0.
    """
    atom = tl.program_id(0).to(tl.int64) * ATOMS + tl.arange(0, ATOMS)[:, None]
    start = tl.load(partners + 2 * atom, atom < atoms, 0)
    end = tl.load(partners + 2 * atom + 1, atom < atoms, 0)
    own = load_triple(positions + 3 * atom, 1, atom < atoms)
    steepness, at_zero = tl.load(constants), tl.load(constants + 1)
    potential = tl.zeros((ATOMS, SLOTS), tl.float64)
    x_sum, y_sum, z_sum = potential, potential, potential
    partner = start + tl.arange(0, SLOTS)[None, :]
    remaining = tl.max(end - start)
    while remaining > 0:
        other = load_triple(positions + 3 * partner, 1, partner < end)
        charge = tl.load(charges + partner, partner < end, 0)
        x, y, z = own[0] - other[0], own[1] - other[1], own[2] - other[2]
        is_apart = (partner < end) & (partner != atom)
        distance = tl.sqrt(tl.where(is_apart, x * x + y * y + z * z, 1))
        scaled = distance * steepness
        value = tl.erf(scaled) / distance
        slope = tl.where(
            is_apart, charge * (at_zero * tl.exp(-scaled * scaled) - value) / (distance * distance), 0
        )
        potential += charge * tl.where(is_apart, value, at_zero)
        x_sum, y_sum, z_sum = x_sum + slope * x, y_sum + slope * y, z_sum + slope * z
        partner += SLOTS
        remaining -= SLOTS
    sums = potential, x_sum, y_sum, z_sum
    for column in tl.static_range(4):
        tl.store(results + 4 * atom + column, tl.sum(sums[column], 1, keep_dims=True), atom < atoms)


@triton.jit(do_not_specialize=["atoms"])
def spread_kernel(
    mesh: tl.tensor,
    points: tl.tensor,
    charges: tl.tensor,
    splines: tl.tensor,
    shape: tl.tensor,
    atoms: tl.tensor,
    ORDER: tl.constexpr,
    WIDTH: tl.constexpr,
    ATOMS: tl.constexpr,
) -> None:
    """Add each charge to ORDER³ points of the mesh, a plane at a time. `points` are in its spacings."""
    atom, offsets, inside, y, z = plane_of(points, splines, shape, atoms, ORDER, WIDTH, ATOMS)
    plane = tl.load(charges + atom, atom < atoms, 0).to(splines.dtype.element_ty) * y[0] * z[0]
    for step in range(ORDER):
        index, weight, _slope = along(points, splines, shape, atom, atoms, 0, step + 0 * atom, ORDER)
        tl.atomic_add(
            mesh + index * tl.load(shape + 1) * tl.load(shape + 2) + offsets,
            weight * plane,
            inside,
            sem="relaxed",
        )


@triton.jit(do_not_specialize=["atoms"])
def interpolate_kernel(
    results: tl.tensor,
    points: tl.tensor,
    mesh: tl.tensor,
    splines: tl.tensor,
    shape: tl.tensor,
    atoms: tl.tensor,
    ORDER: tl.constexpr,
    WIDTH: tl.constexpr,
    ATOMS: tl.constexpr,
) -> None:
    """The transpose of `spread_kernel`, with the gradient in `points`."""
    atom, offsets, inside, y, z = plane_of(points, splines, shape, atoms, ORDER, WIDTH, ATOMS)
    plane = tl.zeros((ATOMS, WIDTH, WIDTH), splines.dtype.element_ty)
    x_slopes = plane
    for step in range(ORDER):
        index, weight, slope = along(points, splines, shape, atom, atoms, 0, step + 0 * atom, ORDER)
        values = tl.load(mesh + index * tl.load(shape + 1) * tl.load(shape + 2) + offsets, inside, 0)
        plane += weight * values
        x_slopes += slope * values
    sums = plane * y[0] * z[0], x_slopes * y[0] * z[0], plane * y[1] * z[0], plane * y[0] * z[1]
    for column in tl.static_range(4):
        total = tl.sum(tl.sum(sums[column], 2, keep_dims=True), 1, keep_dims=True)
        tl.store(results + 4 * atom + column, total, atom < atoms)


@triton.jit
def plane_of(
    points: tl.tensor,
    splines: tl.tensor,
    shape: tl.tensor,
    atoms: tl.tensor,
    ORDER: tl.constexpr,
    WIDTH: tl.constexpr,
    ATOMS: tl.constexpr,
) -> tl.tuple:
    """The program's atoms, their points in a plane with a mask, and the splines along y and z."""
    atom = tl.program_id(0).to(tl.int64) * ATOMS + tl.arange(0, ATOMS)[:, None, None]
    down = tl.arange(0, WIDTH)[None, :, None]
    across = tl.arange(0, WIDTH)[None, None, :]
    row, y, y_slope = along(points, splines, shape, atom, atoms, 1, down, ORDER)
    column, z, z_slope = along(points, splines, shape, atom, atoms, 2, across, ORDER)
    inside = (atom < atoms) & (down < ORDER) & (across < ORDER)
    return atom, row * tl.load(shape + 2) + column, inside, (y, y_slope), (z, z_slope)


@triton.jit
def along(
    points: tl.tensor,
    splines: tl.tensor,
    shape: tl.tensor,
    atom: tl.tensor,
    atoms: tl.tensor,
    AXIS: tl.constexpr,
    step: tl.tensor,
    ORDER: tl.constexpr,
) -> tl.tuple:
    """The index `step` points past an atom's corner along an axis, and the spline's weight and slope."""
    point = tl.load(points + 3 * atom + AXIS, atom < atoms, 0)
    count = tl.load(shape + AXIS)
    fraction = (point - tl.floor(point)).to(splines.dtype.element_ty)
    weight = 0 * fraction + tl.load(splines + (ORDER - 1) * ORDER + step, step < ORDER, 0)
    slope = 0 * weight
    for power in tl.static_range(ORDER - 2, -1, -1):
        slope = slope * fraction + weight
        weight = weight * fraction + tl.load(splines + power * ORDER + step, step < ORDER, 0)
    return (tl.floor(point).to(tl.int64) % count + count + step) % count, weight, slope
