"""Which frames are held out, so that their errors are those of new data.

Each frame gets a rank from 0 to 1, and any range of ranks is a fair set to hold out. The frames of a
trajectory are near copies of their neighbours in time, so their ranks run along it, and a range is a block.
Other frames are spread over the ranks by the size of their forces, so that a range has mild and wild ones.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms
from scipy.sparse import coo_array
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.spatial.distance import cdist

from symmforce.data.frame import Frame
from symmforce.data.nearest import tree_of
from symmforce.options.training import FitOptions

MIN_TRAINING_FRAMES = 2  # This many frames of each element are never held out for validation.
FOLD_SHARE = 0.3  # A trial fit is tested on this share of the frames.
GROUPS = 12  # Unrelated frames are left out in turn in this many groups.
BLOCKS = 3  # A trajectory is left out in this many.
ENOUGH_TESTS = 10  # With fewer independent frames or blocks held out, the fit is cross-validated.
BLOCK_FRAMES = 200  # This many frames of a trajectory count as one independent test.

# Frames form a trajectory if the nearest one lies within NEAR_COPY Å for each atom, and within NEAR_SHARE of
# the distance to the eighth nearest. That share is 1/4 for smooth motion, and near 1 for unrelated frames.
NEAR_COPY = 0.25
NEAR_SHARE = 0.6
NEIGHBORS = 8
AT_REST = 0.1  # A frame whose RMS force is under this share of the set's tells little of the force error.
FOLLOWED_ATOMS = 16
PROBED_FRAMES = 40
GOLDEN_RATIO = (1 + 5**0.5) / 2  # Its multiples fill the range from 0 to 1 most evenly.


class Split(NamedTuple):
    training: list[Frame]
    validation: list[Frame]


class CrossSplit(NamedTuple):
    """What a cross-validation holds out."""

    fold: Split
    # (training frames,) for each frame of the real fit, the group that it is left out with
    groups: np.ndarray


def split(frames: list[Frame], options: FitOptions, cutoff: float) -> tuple[Split, CrossSplit | None]:
    """Return the fit's split and, if its validation frames tell too little, that of a cross-validation."""
    rng = np.random.default_rng(options.seed)
    count = round(options.valid_fraction * len(frames))
    if not options.valid_fraction:
        return Split(frames, []), None
    if not options.valid_blocks:
        return _held_out(frames, rng.permutation(len(frames)), count, MIN_TRAINING_FRAMES, cutoff), None
    ranks, is_in_trajectory = _ranks(frames, rng)
    order = np.argsort(ranks)
    main = _held_out(frames, _with_forces_first(frames, order, count), count, MIN_TRAINING_FRAMES, cutoff)
    # The blocks weigh in the error as their frames do, however many other frames there are.
    share = is_in_trajectory.mean()
    if count / (1 - share + share**2 * BLOCK_FRAMES) >= ENOUGH_TESTS:
        return main, None
    fold = _fold(frames, order, cutoff)
    if not fold.validation:
        return main, None
    groups = np.where(is_in_trajectory, BLOCKS * ranks, GROUPS * ranks).astype(int)
    held_out = set(main.validation)
    return main, CrossSplit(fold, groups[[frame not in held_out for frame in frames]])


def fold_of(frames: list[Frame], seed: int, cutoff: float) -> Split:
    """Return the split of every trial fit. It holds out nothing if no frame can be spared."""
    ranks, _ = _ranks(frames, np.random.default_rng(seed))
    return _fold(frames, np.argsort(ranks), cutoff)


def _fold(frames: list[Frame], order: np.ndarray, cutoff: float) -> Split:
    count = round(FOLD_SHARE * len(frames))
    rolled = np.roll(order, -len(order) // 3)  # The validation frames are the first in the order.
    return _held_out(frames, _with_forces_first(frames, rolled, count), count, 1, cutoff)


def _with_forces_first(frames: list[Frame], order: np.ndarray, count: int) -> np.ndarray:
    """Bring a frame with forces to the front, if the first `count` are at rest and one can be spared."""
    squares = np.array([_mean_square_force(frames[index]) for index in order])
    moving = np.flatnonzero(squares > AT_REST**2 * squares.mean())
    if len(moving) < 2 or moving[0] < count:
        return order
    return np.insert(np.delete(order, moving[0]), 0, order[moving[0]])


def _mean_square_force(frame: Frame) -> float:
    return float(np.mean(np.square(frame.labels.get("forces", 0))))


def _held_out(frames: list[Frame], order: np.ndarray, count: int, kept: int, cutoff: float) -> Split:
    """Hold out the first `count` frames in `order`, but no isolated atom, and `kept` of each element."""
    remaining = np.bincount([number for frame in frames for number in frame.composition])
    held_out: set[int] = set()
    for index in order.tolist():
        if len(held_out) >= count:
            break
        numbers = list(frames[index].composition)
        if (remaining[numbers] > kept).all() and not _is_isolated(frames[index], cutoff):
            remaining[numbers] -= 1
            held_out.add(index)
    training = [frame for index, frame in enumerate(frames) if index not in held_out]
    return Split(training, [frames[index] for index in sorted(held_out)])


def _is_isolated(frame: Frame, cutoff: float) -> bool:
    """Say whether a frame is one atom that sees no image of itself."""
    if frame.size > 1:
        return False
    atoms = frame.atoms
    if not atoms.pbc.any():
        return True
    shortest_vectors = atoms.cell.minkowski_reduce()[0].lengths()[atoms.pbc]
    return bool((shortest_vectors >= cutoff).all())


def _ranks(frames: Sequence[Frame], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return each frame's rank, and whether it belongs to a trajectory."""
    systems: dict[tuple, dict[int, np.ndarray]] = defaultdict(dict)
    force_sizes = np.zeros(len(frames))
    for index, frame in enumerate(frames):
        atoms = frame.atoms
        systems[atoms.numbers.tobytes(), atoms.pbc.tobytes()][index] = _place(atoms)
        force_sizes[index] = _mean_square_force(frame)
    ranks = np.full(len(frames), np.nan)
    for places in systems.values():
        if (order := _order_in_time(np.array(list(places.values())))) is not None:
            ranks[np.array(list(places))[order]] = np.arange(len(order)) / len(order) + rng.random()
    is_in_trajectory = np.isfinite(ranks)
    others = np.flatnonzero(~is_in_trajectory)
    by_force = others[np.argsort(force_sizes[others], kind="stable")]
    ranks[by_force] = GOLDEN_RATIO * np.arange(len(others)) + rng.random()
    return ranks % 1, is_in_trajectory


def _place(atoms: Atoms) -> np.ndarray:
    """Return a point whose distance from another frame's is the RMS move of a few atoms."""
    positions = atoms.positions[:: max(1, len(atoms) // FOLLOWED_ATOMS)]
    cell = atoms.cell.complete()
    fractions = cell.scaled_positions(positions)
    lengths = cell.lengths()
    circles = lengths / (2 * np.pi) * np.exp(2j * np.pi * fractions)
    points = np.where(atoms.pbc, circles, lengths * fractions)
    return np.concatenate([points.real, points.imag]).ravel() / len(positions) ** 0.5


def _order_in_time(places: np.ndarray) -> np.ndarray | None:
    """Return the frames' order along their trajectories, even if shuffled, or None if they form none."""
    count, size = places.shape
    if count <= NEIGHBORS or size <= 2 * 6:  # A dimer's curve is a scan, whose every part is needed.
        return None
    probes = places[:: max(1, count // PROBED_FRAMES)]
    # A frame that is there twice, or only strained, is no step along a trajectory.
    distances = cdist(probes, places)
    distances[distances < 1e-6] = np.inf
    nearest, eighth = np.median(np.sort(distances)[:, [0, NEIGHBORS - 1]], 0)
    if not nearest < min(NEAR_COPY, NEAR_SHARE * eighth):
        return None
    _, neighbors = tree_of(places).query(places, 4)
    links = coo_array(
        (np.ones(neighbors.size), (np.arange(count).repeat(4), neighbors.ravel())), (count, count)
    )
    return reverse_cuthill_mckee(links.tocsr())
