"""The times of a trajectory's frames, from their step numbers, and the frames that a restart has replaced."""

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from ase import Atoms

from symmforce.data.frame import location_of
from symmforce.errors import InputError

STEP_KEYS = "timestep", "i", "Step", "step"  # LAMMPS, CP2K and `md` number their steps under these.
FOLLOWED_ATOMS = 12  # Their places tell a restart from a run that goes on with its steps counted anew.


class Stamp(NamedTuple):
    index: int  # type: ignore[assignment]  # in the file
    step: int | None  # as the file has it
    time: float | None  # fs, likewise
    places: bytes  # the cell fractions of a few atoms, in float32
    leg: int  # It rises each time that the steps are counted anew.


class Timeline:
    """It is shown every frame of a file in order, and then knows which count, and when each was taken.

    A `frame_time` is that in fs between frames at their usual number of steps apart.
    """

    def __init__(self, path: str, frame_time: float | None) -> None:
        self._path, self._frame_time = path, frame_time
        self._stamps: list[Stamp] = []
        self._seen = 0
        self.notes: list[str] = []

    def add(self, atoms: Atoms) -> None:
        time = atoms.info.get("time_fs") if self._frame_time is None else None
        if self._frame_time is None and not (isinstance(time, int | float | np.number) and np.isfinite(time)):
            location = location_of(self._path, self._seen)
            raise InputError(f"{location}: has no time_fs; give the fs between frames as --frame-time")
        steps = [atoms.info[key] for key in STEP_KEYS if isinstance(atoms.info.get(key), int | np.integer)]
        followed = atoms.positions[:: max(1, len(atoms) // FOLLOWED_ATOMS)] if steps else np.zeros((0, 3))
        places = atoms.cell.complete().scaled_positions(followed).astype(np.float32).tobytes()
        leg = self._stamps[-1].leg if self._stamps else 0
        stamp = Stamp(self._seen, int(steps[0]) if steps else None, time, places, leg)
        self._seen += 1
        if self._stamps and _gap(self._stamps[-1], stamp) <= 0:
            stamp = self._after_going_back(stamp, atoms.pbc)
        self._stamps.append(stamp)

    def _after_going_back(self, stamp: Stamp, pbc: np.ndarray) -> Stamp:
        """Drop the frames that a restart replaces, or begin a new leg if the run has only gone on."""

        def distance(other: Stamp) -> float:
            moves = np.subtract(*(np.frombuffer(each.places, np.float32) for each in (stamp, other))).reshape(
                -1, 3
            )
            return float(np.square(moves - pbc * np.rint(moves)).sum())

        own = [each for each in self._stamps if each.leg == stamp.leg]
        repeated = [each for each in own if _gap(each, stamp) <= 0]
        if distance(repeated[0]) <= distance(own[-1]):
            del self._stamps[-len(repeated) :]
            if len(repeated) > 1:
                self.notes.append(
                    f"A restart repeats the steps from {stamp.step} on, and its frames are used."
                )
            return stamp
        if distance(own[-1]) < 1e-9:  # The new leg begins with the last frame again.
            self._stamps[-1] = own[-1]._replace(index=-1)
        return stamp._replace(leg=stamp.leg + 1)

    def times(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the frames that count, and their times in fs."""
        stamps = self._stamps
        gaps = np.array([self._time_between(*pair) for pair in pairwise(stamps)], float)
        is_within = np.isfinite(gaps)
        if self._frame_time is not None and is_within.any():
            gaps *= self._frame_time / self._usual_steps(gaps[is_within])
        usual = self._frame_time or (float(np.median(gaps[is_within])) if is_within.any() else 1.0)
        indices = np.array([stamp.index for stamp in stamps])
        gaps[~is_within] = usual * (indices[:-1][~is_within] >= 0)
        times = (stamps[0].time or 0.0) + np.append(0, gaps.cumsum())
        if self._frame_time is None and is_within.all():
            times = np.array([stamp.time for stamp in stamps], float)
        return indices[indices >= 0], times[indices >= 0]

    def _time_between(self, before: Stamp, after: Stamp) -> float:
        """Return the fs or, with a frame time, the steps. From one leg to the next they are unknown."""
        if before.leg != after.leg:
            return np.nan
        if before.time is None or after.time is None:
            return _gap(before, after)
        if after.time <= before.time:
            location = location_of(self._path, after.index)
            raise InputError(f"{location}: its time_fs is not later than that of the frame before")
        return after.time - before.time

    def _usual_steps(self, gaps: np.ndarray) -> float:
        (usual, count), *others = Counter(gaps.tolist()).most_common()
        if 2 * count <= len(gaps) and others:
            advice = (
                "keep the evenly spaced ones, or write the time too, as `dump_modify time yes units yes` does"
            )
            raise InputError(f"{self._path}: its frames have no usual spacing for --frame-time; {advice}")
        if others:
            self.notes.append(
                f"The steps are uneven, and --frame-time is taken as that of {usual:.0f} steps."
            )
        return usual


def _gap(before: Stamp, after: Stamp) -> int:
    """Return the steps between two frames. Frames that have none count as one step apart."""
    return 1 if before.step is None or after.step is None else after.step - before.step
