"""Finding the frames whose labels cannot belong to their structure.

Dimers, surfaces and hot liquids have unusual labels too, but they also have unusual structures. So a frame is
bad only if its labels contradict its own geometry, or those of the frames that are most like it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from ase.data import covalent_radii

from symmforce.data.electrons import state_of
from symmforce.data.frame import Frame
from symmforce.data.nearest import tree_of
from symmforce.data.neighbors import find_neighbors
from symmforce.data.zbl import zbl_energy_and_force

# Distances are measured in bond lengths, which are sums of covalent radii.
SHELLS = np.linspace(0.6, 1.6, 11)  # A frame is described by how many neighbours lie near each of these.
REACH = 1.7  # of the search
FAR_REACH = 3.0  # of a second search, for a frame in which most atoms have no neighbour within the first

# Two atoms that are this close must repel, and with a good part of what ZBL says.
OVERLAP = 0.45
MIN_ZBL_SHARE = 0.03  # Pseudopotentials are softer than ZBL, but not by this much.

# A frame in other units has its nearest neighbours this many times farther or nearer than any ordinary frame.
SCALE_GAP = 1.35
# Its labels are ordinary if they lie within the range of the other frames, widened by these.
ENERGY_MARGIN = 0.2  # eV/atom
FORCE_MARGIN = 3.0  # times
EXTREMES = 0.1  # the share of frames at either end of that range that do not count
VACUUM_CELL = 10.0  # Å. Two atoms in a periodic cell of this size are a dimer, and no crystal.

MIN_FRAMES = 8  # Fewer do not show what is usual.
MIN_FRAMES_OF_ELEMENT = 4  # to know its energy and its usual distances
PEERS = 5  # the most similar frames, which a frame is compared with
# The difference in energy per atom that is believable between a frame and its peers.
ENERGY_TOLERANCE = 0.08  # eV/atom in any case,
MIN_TOTAL_ENERGY = 5.0  # or this many eV over a small frame, as between isomers or spin states;
ENERGY_SPREADS = 8.0  # plus this multiple of the scatter among peers;
ENERGY_SLOPES = 0.2, 2.5  # plus these eV times the difference in structure, and its square;
MIXING_SPREADS = 16.0  # plus this multiple of the set's scatter, times the difference in composition.
# The RMS force is believable up to this many times the largest of its peers', and up to this many eV/Å.
FORCE_RATIO = 6.0
FORCE_TOLERANCE = 3.0

MAX_NAMED = 20  # frames in a warning


class Geometry(NamedTuple):
    """A frame's structure in a few numbers."""

    nearest: float  # the median distance from an atom to its nearest neighbour, in bond lengths
    shells: np.ndarray  # the root of the mean number of neighbours near each of SHELLS
    repulsion: float  # eV/atom, by ZBL, of the pairs that are closer than the first shell
    overlap: str | None  # a description of two atoms that overlap without repelling


def find_bad_frames(frames: Sequence[Frame]) -> dict[int, str]:
    """The index of each bad frame, with the reason."""
    geometries = [_geometry(frame) for frame in frames]
    bad = {index: geometry.overlap for index, geometry in enumerate(geometries) if geometry.overlap}
    # Isolated atoms are like no other frame, so there is nothing to compare them with.
    bonded = [index for index, geometry in enumerate(geometries) if np.isfinite(geometry.nearest)]
    for find in (_wrong_scales, _wrong_energies, _wrong_forces):
        rest = [index for index in bonded if index not in bad]
        if len(rest) >= MIN_FRAMES:
            found = find([frames[index] for index in rest], [geometries[index] for index in rest])
            bad |= {rest[index]: reason for index, reason in found}
    return dict(sorted(bad.items()))


def bad_frames_warning(frames: Sequence[Frame], bad: dict[int, str], are_kept: bool) -> str:
    lines = [f"  {frames[index].location}: {reason}" for index, reason in bad.items()]
    if len(lines) > MAX_NAMED:
        lines[MAX_NAMED:] = [f"  and {len(bad) - MAX_NAMED} more, which `symmforce inspect --json` lists"]
    fate = "kept, as --keep-bad-frames asks" if are_kept else "left out; --keep-bad-frames keeps them"
    return "\n".join([f"{len(bad)} of {len(frames)} frames look wrong, and are {fate}:", *lines])


def composition_residuals(frames: Sequence[Frame]) -> np.ndarray:
    """Each frame's energy per atom, less what a constant for each element explains."""
    fractions = _fractions(frames)
    per_atom = np.array([frame.labels["energy"] / len(frame.atoms) for frame in frames])
    root = np.ones(len(frames))
    # Reweighting leads to the least absolute error, so that outliers do not move the constants.
    for _ in range(30):
        constants = np.linalg.lstsq(root[:, None] * fractions, root * per_atom, rcond=1e-9)[0]
        residuals = per_atom - fractions @ constants
        root = (abs(residuals) + 1e-3) ** -0.5
    return residuals


def _geometry(frame: Frame) -> Geometry:
    atoms = frame.atoms
    radii = covalent_radii[atoms.numbers]
    for reach in (REACH, FAR_REACH):
        center, neighbor, vectors = find_neighbors(atoms, 2 * reach * radii.max(), location=frame.location)
        distances = np.sqrt(np.einsum("ex,ex->e", vectors, vectors))
        lengths = distances / (radii[center] + radii[neighbor])
        nearest = np.full(len(atoms), np.inf)
        np.minimum.at(nearest, center, lengths)
        if np.median(nearest) < reach:
            break
    # Each neighbour is shared between the two shells around it.
    shells = np.maximum(1 - abs(lengths[lengths < REACH, None] - SHELLS) / (SHELLS[1] - SHELLS[0]), 0).sum(0)
    close = np.flatnonzero(lengths < SHELLS[0])
    pairs = np.stack([center[close], neighbor[close]], 1)
    energies, pushes = zbl_energy_and_force(
        atoms.numbers[center[close]], atoms.numbers[neighbor[close]], distances[close]
    )
    overlap = None
    if len(close) and frame.forces is not None and lengths[close[worst := pushes.argmax()]] < OVERLAP:
        force = np.linalg.norm(frame.forces[pairs[worst]], axis=1).max()
        if force < MIN_ZBL_SHARE * pushes[worst]:
            overlap = (
                f"the atoms with indices {min(pairs[worst])} and {max(pairs[worst])} are "
                f"{distances[close[worst]]:.2g} Å apart, but their forces are only {force:.2g} eV/Å"
            )
    repulsion = energies.sum() / 2 / len(atoms)
    return Geometry(float(np.median(nearest)), np.sqrt(shells / len(atoms)), repulsion, overlap)


def _wrong_scales(frames: list[Frame], geometries: list[Geometry]) -> Iterator[tuple[int, str]]:
    """Frames that are far more stretched or squeezed than all others, and yet have ordinary labels.

    A structure that really is so stretched has weak forces and a high energy, and a squeezed one strong
    forces.
    """
    scales = np.array([geometry.nearest for geometry in geometries])
    ordered = np.sort(scales)
    typical = ordered[len(ordered) // 2]
    gaps = np.flatnonzero(ordered[1:] > SCALE_GAP * ordered[:-1])
    lowest = max((ordered[gap + 1] for gap in gaps if ordered[gap] < typical), default=0)
    highest = min((ordered[gap] for gap in gaps if ordered[gap] >= typical), default=np.inf)
    is_usual = (scales >= lowest) & (scales <= highest)
    energies = _energies(frames)
    forces = _force_sizes(frames)
    usual_energies, usual_forces = energies[is_usual], forces[is_usual]
    for index in np.flatnonzero(~is_usual & ~_has_rare_element(frames)).tolist():
        if _is_dimer(frames[index]):  # Dimers are sampled at any distance.
            continue
        verdicts = [
            _is_within(energies[index], usual_energies - ENERGY_MARGIN, usual_energies + ENERGY_MARGIN),
            _is_within(forces[index], usual_forces / FORCE_MARGIN, usual_forces * FORCE_MARGIN),
        ]
        if True in verdicts and False not in verdicts:
            ratio = scales[index] / typical
            unit = "Bohr" if ratio > 1 else "another unit"
            reason = (
                f"its atoms are {ratio:.2g} times as far apart as in the other frames, with ordinary labels"
            )
            yield index, f"{reason}; its lengths look like {unit}"


def _is_dimer(frame: Frame) -> bool:
    atoms = frame.atoms
    return len(atoms) == 2 and bool((atoms.cell.lengths()[atoms.pbc] >= VACUUM_CELL).all())


def _is_within(value: float, lows: np.ndarray, highs: np.ndarray) -> bool | None:
    """Whether it lies between the limits, bar their extremes, or None if there are only NaNs to compare."""
    if np.isnan(value) or np.isnan(lows).all():
        return None
    return bool(np.nanquantile(lows, EXTREMES) <= value <= np.nanquantile(highs, 1 - EXTREMES))


def _wrong_energies(frames: list[Frame], geometries: list[Geometry]) -> Iterator[tuple[int, str]]:
    energies = _energies(frames)
    known = np.flatnonzero(np.isfinite(energies))
    if len(known) < MIN_FRAMES:
        return
    energies = energies[known]
    frames, geometries = [frames[index] for index in known], [geometries[index] for index in known]
    peers, distances = _peers(frames, geometries)
    differences = energies - np.median(energies[peers], 1)
    scatter = np.maximum(np.median(abs(differences)), np.median(abs(differences)[peers], 1))
    sizes = np.array([frame.size for frame in frames])
    tolerance = np.maximum(ENERGY_TOLERANCE, MIN_TOTAL_ENERGY / sizes)
    distance = np.median(distances, 1)
    tolerance += ENERGY_SPREADS * scatter + ENERGY_SLOPES[0] * distance + ENERGY_SLOPES[1] * distance**2
    fractions = _fractions(frames)
    mixing = np.median(np.linalg.norm(fractions[peers] - fractions[:, None], axis=2), 1)
    tolerance += MIXING_SPREADS * np.median(abs(differences)) * mixing
    for index in np.flatnonzero((abs(differences) > tolerance) & ~_has_rare_element(frames)):
        side = "above" if differences[index] > 0 else "below"
        total = abs(differences[index]) * sizes[index]
        yield int(known[index]), f"its energy is {total:.4g} eV {side} what the most similar frames suggest"


def _wrong_forces(frames: list[Frame], geometries: list[Geometry]) -> Iterator[tuple[int, str]]:
    forces = _force_sizes(frames)
    known = np.flatnonzero(np.isfinite(forces))
    if len(known) < MIN_FRAMES:
        return
    forces = forces[known]
    peers, distances = _peers([frames[index] for index in known], [geometries[index] for index in known])
    usual = np.maximum(np.sort(forces[peers], 1)[:, -2], np.median(forces))
    limit = np.maximum(FORCE_RATIO * usual, FORCE_TOLERANCE) * (1 + np.median(distances, 1) ** 2)
    for index in np.flatnonzero(forces > limit):
        reason = f"its RMS force is {forces[index]:.3g} eV/Å, and that of similar frames {usual[index]:.2g}"
        yield int(known[index]), reason


def _peers(frames: list[Frame], geometries: list[Geometry]) -> tuple[np.ndarray, np.ndarray]:
    """(frames, PEERS) the indices of the most similar other frames, and how much their structures differ."""
    points = np.column_stack(
        [
            [geometry.shells for geometry in geometries],
            [geometry.repulsion for geometry in geometries],
            _fractions(frames),
            [20 * np.nan_to_num(state_of(frame.atoms).charge) / len(frame.atoms) for frame in frames],
        ]
    )
    distances, peers = tree_of(points).query(points, PEERS + 1)
    # A frame is among its own nearest, though not always the first if it has duplicates.
    is_other = peers != np.arange(len(frames))[:, None]
    is_other[is_other.all(1), -1] = False
    return peers[is_other].reshape(-1, PEERS), distances[is_other].reshape(-1, PEERS)


def _fractions(frames: Sequence[Frame]) -> np.ndarray:
    """(frames, elements present) each frame's composition."""
    present = sorted({number for frame in frames for number in frame.composition})
    counts = np.zeros((len(frames), len(present)))
    for row, frame in zip(counts, frames, strict=True):
        row[:] = [frame.composition.get(number, 0) for number in present]
    return counts / counts.sum(1, keepdims=True)


def _has_rare_element(frames: list[Frame]) -> np.ndarray:
    is_present = _fractions(frames) > 0
    return is_present @ (is_present.sum(0) < MIN_FRAMES_OF_ELEMENT)


def _energies(frames: list[Frame]) -> np.ndarray:
    """The `composition_residuals`, and NaN for a frame without an energy."""
    energies = np.full(len(frames), np.nan)
    if known := [index for index, frame in enumerate(frames) if "energy" in frame.labels]:
        energies[known] = composition_residuals([frames[index] for index in known])
    return energies


def _force_sizes(frames: list[Frame]) -> np.ndarray:
    """Each frame's RMS force, and NaN for a frame without forces."""
    return np.array([np.sqrt(np.mean(np.square(frame.labels.get("forces", np.nan)))) for frame in frames])
