"""The electrostatic potential of smeared charges, for a molecule, a slab and a crystal.

Two unit charges at a distance r have the energy COULOMB · erf(r / (√2·smearing)) / r. That is smooth, so in a
cell its sum over all images converges in reciprocal space alone, and there is no real-space part.

Each charge also feels itself. So the energy is never negative, and a charge on its own costs energy. Without
that term, close pairs of opposite charges give large short-range forces that the networks must cancel, and
the charges are learned many times more slowly.
"""

import math

import torch
from torch import Tensor

from symmforce.data.batch import Batch
from symmforce.errors import InputError
from symmforce.limits import MAX_PLAIN_SUM

COULOMB = 14.3996454784  # eV·Å / e²
# The smearing is a Gaussian, which falls to 10⁻¹⁰ at TAIL widths, in real and in reciprocal space.
TAIL = 6.8


def own_potential(smearing: float) -> float:
    """V, of a unit charge at its own centre."""
    return COULOMB * math.sqrt(2 / math.pi) / smearing


def coulomb_potentials(batch: Batch, charges: Tensor, smearing: float) -> Tensor:
    """(atoms,) V, at each atom from all charges of its structure, its own too, and all periodic images."""
    sizes = batch.frame.bincount(minlength=batch.frames).tolist()
    frames = zip(batch.positions.split(sizes), charges.split(sizes), batch.cells, batch.pbc, strict=True)
    potentials = [
        _in_cell(positions, own, cell[pbc], smearing) if pbc.any() else _in_molecule(positions, own, smearing)
        for positions, own, cell, pbc in frames
    ]
    return torch.cat(potentials)


def open_projectors(batch: Batch) -> Tensor:
    """(frames, 3, 3) onto the directions that are not periodic: all, a slab's normal, or none."""
    periodic = batch.cells * batch.pbc[:, :, None]
    metric = periodic @ periodic.mT + (~batch.pbc).diag_embed()
    projectors = torch.eye(3).to(periodic) - periodic.mT @ torch.linalg.solve(metric, periodic)
    return projectors * ~batch.pbc.all(1)[:, None, None]


def _in_molecule(positions: Tensor, charges: Tensor, smearing: float) -> Tensor:
    _refuse_long_sum(len(charges), len(charges))
    is_own = torch.eye(len(charges)).to(positions)
    distances = ((positions[:, None] - positions).square().sum(2) + is_own).sqrt()
    pairs = COULOMB * torch.erf(distances / (math.sqrt(2) * smearing)) / distances
    return torch.where(is_own > 0, own_potential(smearing), pairs) @ charges


def _in_cell(positions: Tensor, charges: Tensor, periodic: Tensor, smearing: float) -> Tensor:
    """φ_i = Σ_k weight(k) · Σ_j q_j · cos(k · (r_i - r_j)), the atom's own charge included."""
    if not len(charges):
        return charges
    box, half_height = periodic_box(positions, periodic, smearing)
    indices = _wave_indices(box.detach(), len(charges), smearing)
    weights, uniform = wave_weights(indices, box, half_height, smearing)
    phases = positions @ (2 * math.pi * indices @ box.inverse().T).T
    # Each wave also stands for its opposite.
    sums = sum(wave @ (2 * weights * (charges @ wave)) for wave in (phases.cos(), phases.sin()))
    return COULOMB / box.det().abs() * (sums + uniform * charges.sum())


def periodic_box(positions: Tensor, periodic: Tensor, smearing: float) -> tuple[Tensor, float | None]:
    """The box that a cell is summed in and, for a slab, half its height, which is over its thickness."""
    if len(periodic) == 3:
        return periodic, None
    normal = torch.nn.functional.normalize(torch.linalg.cross(*periodic), dim=0)
    heights = (positions @ normal).detach()
    half_height = float(heights.max() - heights.min()) + TAIL * smearing
    return torch.cat([periodic, 2 * half_height * normal[None]]), half_height


def wave_weights(
    indices: Tensor, box: Tensor, half_height: float | None, smearing: float
) -> tuple[Tensor, float]:
    """Å², of the waves with these indices (waves, 3), and of k = 0.

    A crystal leaves k = 0 out, which gives a charged cell a neutralising background. A slab's interaction
    ends at half its box's height, so its images along the normal do not reach it (Ismail-Beigi, Phys. Rev. B
    73, 233103).
    """
    reciprocal = 2 * math.pi * box.inverse().T
    squares = (indices @ reciprocal).square().sum(1)
    weights = 4 * math.pi * torch.exp(-squares * smearing**2 / 2) / squares
    if half_height is None:
        return weights, 0.0
    is_oblique = indices[:, :2].any(1)
    in_plane = (indices[is_oblique, :2] @ reciprocal[:2]).norm(dim=1)
    decay = torch.ones_like(squares).masked_scatter(is_oblique, torch.exp(-in_plane * half_height))
    return weights * (1 - decay * torch.cos(math.pi * indices[:, 2])), -2 * math.pi * half_height**2


def _wave_indices(box: Tensor, atoms: int, smearing: float) -> Tensor:
    """(waves, 3) one of each pair of opposite waves that the smearing has not damped away."""
    highest = [int(length * TAIL / (2 * math.pi * smearing)) for length in box.norm(dim=1).tolist()]
    _refuse_long_sum(atoms, math.prod(2 * index + 1 for index in highest) // 4)
    indices = torch.cartesian_prod(*(torch.arange(-index, index + 1) for index in highest)).to(box)
    half = indices[len(indices) // 2 + 1 :]
    return half[2 * math.pi * (half @ box.inverse().T).norm(dim=1) < TAIL / smearing]


def _refuse_long_sum(atoms: int, terms: int) -> None:
    if max(atoms, 10) * terms > MAX_PLAIN_SUM:
        raise InputError(
            f"the plain Coulomb sum of {atoms:,} atoms in this cell is past the limit of {MAX_PLAIN_SUM:,} "
            "terms; forces of larger systems come from a mesh, on --device cpu with its own back end"
        )
