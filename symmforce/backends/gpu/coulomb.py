"""`model.coulomb.coulomb_potentials` on its kernels, for force calls: by pairs, or in a cell on a mesh.

Autograd follows the way from the cell to the mesh's weights, and so gives the stress.
"""

import math
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from symmforce.backends.splines import RESOLUTIONS, mesh_shape, spline_table
from symmforce.data.batch import Batch
from symmforce.model.coulomb import COULOMB, own_potential, periodic_box, wave_weights
from symmforce.triton_kernels.coulomb import interpolate_kernel, pairs_kernel, spread_kernel
from symmforce.triton_kernels.launchers import LAUNCH, ROWS, SLOTS, register_limit


def fused_coulomb_potentials(batch: Batch, charges: Tensor, smearing: float) -> Tensor:
    if not len(charges):
        return charges
    sizes = batch.frame.bincount(minlength=batch.frames)
    ends, is_periodic = sizes.cumsum(0), batch.pbc.any(1)
    partners = torch.stack([torch.where(is_periodic, ends, ends - sizes), ends], 1)[batch.frame]
    potentials = COULOMB * _Pairs.apply(batch.positions, charges, partners, smearing)
    for frame in (is_periodic & (sizes > 0)).nonzero()[:, 0].tolist():
        atoms = slice(int(ends[frame] - sizes[frame]), int(ends[frame]))
        periodic = batch.cells[frame, batch.pbc[frame]]
        potentials[atoms] = _on_mesh(
            batch.positions[atoms], charges[atoms], periodic, smearing, batch.vectors.dtype
        )
    return potentials


def _on_mesh(
    positions: Tensor, charges: Tensor, periodic: Tensor, smearing: float, dtype: torch.dtype
) -> Tensor:
    box, half_height = periodic_box(positions, periodic, smearing)
    name = str(dtype).removeprefix("torch.")
    x, y, z = shape = mesh_shape(box.numpy(force=True), name, smearing).tolist()
    like: dict[str, Any] = {"dtype": box.dtype, "device": box.device}
    axes = (
        torch.fft.fftfreq(x, 1 / x, **like),
        torch.fft.fftfreq(y, 1 / y, **like),
        torch.arange(z // 2 + 1, **like),
    )
    indices = torch.cartesian_prod(*axes).round()
    counts = box.new_tensor(shape)
    weights, uniform = wave_weights(indices[1:], box, half_height, smearing)
    weights = torch.cat([box.new_tensor([uniform]), weights]) * COULOMB / box.det().abs()
    # Both the spreading and the interpolation smooth by a spline, which this undoes.
    weights = weights / torch.sinc(indices / counts).prod(1) ** (2 * RESOLUTIONS[name][0])
    points = positions @ box.inverse() * counts
    splines = _splines(dtype, box.device)
    spectrum = torch.fft.rfftn(_Spread.apply(points, charges, splines, shape))
    mesh = torch.fft.irfftn(spectrum * weights.view(spectrum.shape).to(dtype), shape, norm="forward")
    return _Interpolate.apply(points, mesh, splines)


class _Pairs(torch.autograd.Function):
    """The sum is symmetric, so its pullback is the same sum over the cotangents."""

    @staticmethod
    def forward(ctx: Any, positions: Tensor, charges: Tensor, partners: Tensor, smearing: float) -> Tensor:
        results, ctx.smearing = _sum_pairs(positions, charges, partners, smearing), smearing
        ctx.save_for_backward(positions, charges, partners, results[:, 1:].clone())
        return results[:, 0].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, cotangent: Tensor) -> tuple:
        positions, charges, partners, gradients = ctx.saved_tensors
        results = _sum_pairs(positions, cotangent, partners, ctx.smearing)
        return cotangent[:, None] * gradients + charges[:, None] * results[:, 1:], results[:, 0], None, None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, charges: Tensor, splines: Tensor, shape: list[int]) -> Tensor:
        ctx.save_for_backward(points, charges, splines)
        return _spread(points, charges, splines, shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, mesh_bar: Tensor) -> tuple:
        points, charges, splines = ctx.saved_tensors
        results = _interpolate(points, mesh_bar, splines)
        return charges[:, None] * results[:, 1:], results[:, 0], None, None


class _Interpolate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, mesh: Tensor, splines: Tensor) -> Tensor:
        results = _interpolate(points, mesh, splines)
        ctx.shape = list(mesh.shape)
        ctx.save_for_backward(points, splines, results[:, 1:].clone())
        return results[:, 0].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, cotangent: Tensor) -> tuple:
        points, splines, gradients = ctx.saved_tensors
        return cotangent[:, None] * gradients, _spread(points, cotangent, splines, ctx.shape), None


def _sum_pairs(positions: Tensor, charges: Tensor, partners: Tensor, smearing: float) -> Tensor:
    results = positions.new_empty(len(positions), 4)
    constants = positions.new_tensor([1 / (math.sqrt(2) * smearing), own_potential(smearing) / COULOMB])
    inputs = positions.contiguous(), charges.contiguous(), partners, constants, len(positions)
    with torch.cuda.device_of(positions):
        pairs_kernel[(math.ceil(len(positions) / ROWS),)](results, *inputs, ROWS, SLOTS, **LAUNCH)
    return results


def _spread(points: Tensor, charges: Tensor, splines: Tensor, shape: list[int]) -> Tensor:
    mesh = splines.new_zeros(shape)
    _launch(spread_kernel, mesh, points, charges, splines, shape)
    return mesh


def _interpolate(points: Tensor, mesh: Tensor, splines: Tensor) -> Tensor:
    results = points.new_empty(len(points), 4)
    _launch(interpolate_kernel, results, points, mesh, splines, list(mesh.shape))
    return results


def _launch(
    kernel: Any, target: Tensor, points: Tensor, source: Tensor, splines: Tensor, shape: list[int]
) -> None:
    inputs = (
        points.contiguous(),
        source.contiguous(),
        splines,
        torch.tensor(shape, device=points.device),
        len(points),
    )
    with torch.cuda.device_of(points):
        launch = kernel[(math.ceil(len(points) / ROWS),)]
        launch(
            target,
            *inputs,
            len(splines),
            triton.next_power_of_2(len(splines)),
            ROWS,
            **register_limit(),
            **LAUNCH,
        )


@cache
def _splines(dtype: torch.dtype, device: torch.device) -> Tensor:
    order = RESOLUTIONS[str(dtype).removeprefix("torch.")][0]
    return torch.tensor(spline_table(order), dtype=dtype, device=device)
