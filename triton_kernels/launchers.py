"""The density alone on a GPU: the four functions that `symmforce.backends.autograd` asks for.

Tensors are contiguous and on one CUDA device, or on the CPU under TRITON_INTERPRET=1.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from typing import Any

import torch
import triton
from torch import Tensor

from symmforce.model.density import Edges
from symmforce.model.envelopes import EXPONENT_FLOOR
from symmforce.triton_kernels.density import density_kernel
from symmforce.triton_kernels.factors import harmonic_factors
from symmforce.triton_kernels.layout import BLOCK, WARPS
from symmforce.triton_kernels.pullback import pullback_kernel

INTERPRETED = not isinstance(density_kernel, triton.JITFunction)
# The pullback works on at most this many atoms at a time, enough to fill a large GPU.
MAX_WRITERS = 4096
# Each has its own slab of the radial gradient, which makes the sum reproducible, up to this many elements.
MAX_SLAB_ELEMENTS = 2**24
# Past that they share a few slabs. The pairs are then many, so atomics seldom meet.
SHARED_SLABS = 8
FUSION = {"enable_fp_fusion": True}  # for every launch, because Triton is changing its default
SLOTS = 32  # neighbours of an atom that a kernel takes at a time, which is one warp
# Rows in a program of the kernels that give each row a warp. The interpreter is slow for each program.
ROWS = BLOCK if INTERPRETED else WARPS
LAUNCH = {"num_warps": WARPS, **FUSION}
ELEMENTS = 4096 if INTERPRETED else 512  # in a program of an elementwise kernel


def register_limit(registers: int = 255) -> dict[str, int]:
    """The option of a launch that lets it take that many registers. Only NVIDIA's compiler knows it.

    Left to itself, that spills a few registers of some kernels to reach a rounder number.
    """
    is_compiled = isinstance(density_kernel, triton.JITFunction)
    is_nvidia = is_compiled and triton.runtime.driver.active.get_current_target().backend == "cuda"
    return {"maxnreg": registers} if is_nvidia else {}


def density(vectors: Tensor, radial: Tensor, edges: Edges) -> Tensor:
    """B: (atoms, (l_max + 1)², K)."""
    return _launch_density(vectors, radial, None, edges)


def density_dual(vectors: Tensor, radial: Tensor, direction: tuple[Tensor, Tensor], edges: Edges) -> Tensor:
    """J·v, shaped like B."""
    return _launch_density(vectors, radial, direction, edges)


def pullback(vectors: Tensor, radial: Tensor, cotangent: Tensor, edges: Edges) -> tuple[Tensor, Tensor]:
    """Jᵀ·C, shaped like (vectors, radial)."""
    return _launch_pullback(vectors, radial, cotangent, None, edges)


def pullback_dual(
    vectors: Tensor, radial: Tensor, cotangent: Tensor, direction: tuple[Tensor, Tensor], edges: Edges
) -> tuple[Tensor, Tensor]:
    """∂(C·J·v)/∂x, shaped like (vectors, radial)."""
    return _launch_pullback(vectors, radial, cotangent, direction, edges)


@dataclass(frozen=True)
class Tile:
    """What one program works on at a time. Every size is a power of two."""

    atoms: int
    slots: int  # edges of each atom
    k: int
    lm: int
    warps: int

    def grid(self, radial: Tensor, atoms: int, l_max: int) -> tuple[int, int, int]:
        """The number of tiles along atoms, k and lm."""
        k, lm = radial.shape[2], (l_max + 1) ** 2
        return ceil(atoms / self.atoms), ceil(k / self.k), ceil(lm / self.lm)


def choose_tile(radial: Tensor, count: int, l_max: int) -> Tile:
    """The tile for a launch on `count` atoms."""
    k = min(triton.next_power_of_2(radial.shape[2]), 32)
    is_double = radial.dtype == torch.float64  # then each number takes two registers
    if l_max == 0:
        atoms, lm, warps = 1 if is_double else 4, 1, 4
    else:
        # A matrix product needs sides of 16 or more.
        atoms, k, lm = 1, max(k, 16), 16 if l_max < 4 else 32
        # Fewer warps repeat less of the work per edge, but a large block would spill from their registers.
        warps = 2 if k * lm * radial.element_size() <= 2048 else 4
        if warps > 2 and is_double:
            k, warps = 16, 8
    if INTERPRETED:
        # The interpreter pays for each operation, and little for its size.
        return Tile(min(triton.next_power_of_2(count), 128), 32, k, lm, warps)
    return Tile(atoms, 16, k, lm, warps)


def _launch_density(
    vectors: Tensor, radial: Tensor, direction: tuple[Tensor, Tensor] | None, edges: Edges
) -> Tensor:
    shape = edges.atoms, (edges.l_max + 1) ** 2, radial.shape[2]
    if len(vectors) == 0:
        return radial.new_zeros(shape)
    result = radial.new_empty(shape)
    tile = choose_tile(radial, edges.atoms, edges.l_max)
    arguments = _arguments(vectors, radial, direction, edges, tile)
    with torch.cuda.device_of(vectors):
        density_kernel[tile.grid(radial, edges.atoms, edges.l_max)](result, **arguments)
    return result


def _launch_pullback(
    vectors: Tensor, radial: Tensor, cotangent: Tensor, direction: tuple[Tensor, Tensor] | None, edges: Edges
) -> tuple[Tensor, Tensor]:
    if len(vectors) == 0:
        return torch.zeros_like(vectors), torch.zeros_like(radial)
    tile = choose_tile(radial, edges.atoms, edges.l_max)
    tiles, k_blocks, lm_blocks = tile.grid(radial, edges.atoms, edges.l_max)
    programs = min(tiles, MAX_WRITERS // (tile.atoms * lm_blocks))
    writers = programs * tile.atoms * lm_blocks
    slabs = writers if writers * radial.numel() <= MAX_SLAB_ELEMENTS else min(writers, SHARED_SLABS)
    vectors_bar = vectors.new_empty(k_blocks * lm_blocks, *vectors.shape)
    radial_bar = radial.new_zeros(slabs, *radial.shape)
    arguments = _arguments(vectors, radial, direction, edges, tile)
    with torch.cuda.device_of(vectors):
        pullback_kernel[programs, k_blocks, lm_blocks](
            vectors_bar, radial_bar, cotangent, len(vectors), slabs, **arguments
        )
    return vectors_bar.sum(0), radial_bar.sum(0)


def _arguments(
    vectors: Tensor, radial: Tensor, direction: tuple[Tensor, Tensor] | None, edges: Edges, tile: Tile
) -> dict[str, Any]:
    """What both kernels take."""
    return shared_arguments(vectors, radial, direction, edges.cutoff, edges.l_max, tile) | {
        "first": edges.first.contiguous(),
        "last": edges.first.contiguous()[1:],
        "GROUP": 1,
        "pair": edges.pair.contiguous(),
        "fade": edges.fade.contiguous(),
        "atoms": edges.atoms,
    }


def shared_arguments(
    vectors: Tensor,
    radial: Tensor,
    direction: tuple[Tensor, Tensor] | None,
    cutoff: float,
    l_max: int,
    tile: Tile,
) -> dict[str, Any]:
    """The arguments of both kernels that do not depend on how the edges are stored."""
    d_vectors, d_radial = direction or (vectors, radial)  # a plain kernel never reads them
    cutoff_pointer, factors = constants_of(cutoff, l_max, vectors.dtype, vectors.device)
    needs_many_registers = vectors.dtype == torch.float64 or tile.k * tile.lm > 512
    return {
        "vectors": vectors,
        "radial": radial,
        "d_vectors": d_vectors,
        "d_radial": d_radial,
        "cutoff_pointer": cutoff_pointer,
        "factors": factors,
        "pairs": radial.shape[1],
        "K": radial.shape[2],
        "L_MAX": l_max,
        "WIDTH": vectors.shape[1],
        "FLOOR": EXPONENT_FLOOR[vectors.dtype],
        "DUAL": direction is not None,
        "ATOMS": tile.atoms,
        "SLOTS": tile.slots,
        "BLOCK_K": tile.k,
        "BLOCK_LM": tile.lm,
        "num_warps": tile.warps,
        **(register_limit() if needs_many_registers else {}),
        **FUSION,
    }


@lru_cache(maxsize=64)
def constants_of(
    cutoff: float, l_max: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The cutoff and the factors of the harmonics, copied to the device once."""
    factors = harmonic_factors(max(l_max, 1))  # never empty, so that its pointer is valid
    return torch.tensor([cutoff], dtype=dtype, device=device), torch.tensor(
        factors, dtype=dtype, device=device
    )
