"""A first pass over a trajectory: its times, the part of it that counts, and the logs that belong to it."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from ase import Atoms, units
from ase.io.formats import get_compression

from symmforce.data.formats.text import CutOffError
from symmforce.data.timeline import Timeline
from symmforce.data.trajectories import read_trajectory
from symmforce.dynamics.logs import Columns, is_log_of, log_path, read_log, read_series
from symmforce.dynamics.start import free_directions, has_drift
from symmforce.dynamics.trajectory import LOST_KEY, ensemble_of
from symmforce.errors import InputError
from symmforce.options.analysis import AnalysisOptions
from symmforce.workflows.analyze.molecules import LastingBonds

# Frames that differ in their ensemble or in one of these were sampled in another state.
STATE_KEYS = "md_temperature", "md_final_temperature", "md_pressure", "md_electric_field", "md_swap"
WRAPPED_SPAN = 1.5  # Atoms that spread over more cells than this have not been wrapped.
FRAME_COLUMNS = "time_fs", "potential_eV", "volume_A3", "temperature_K"


class Survey:
    """`columns` has the `FRAME_COLUMNS` of each frame that is trusted, with NaN for what a frame lacks."""

    def __init__(
        self, path: Path, options: AnalysisOptions, read: Callable[[], Iterator[Atoms]] | None = None
    ) -> None:
        """`read` gives the file's frames, if the caller has them already."""
        self.path, self.options = path, options
        self._read = read or partial(read_trajectory, str(path), options)
        self.notes: list[str] = []
        self.is_ramp = False  # whether the thermostat's temperature changes up to the end
        self.is_lost = False  # whether the run has left its model's data
        self.may_be_wrapped = self.has_momenta = True
        self._state_changes = -1  # the index of the last frame before the last state was set
        timeline = Timeline(str(path), options.frame_time)
        self._stream: Iterator[tuple[int, Atoms]] = iter(())
        self._next_index = math.inf  # of that stream
        rows, trusted_until = self._read_rows(timeline)
        self._indices, times = timeline.times()
        self.notes += dict.fromkeys(timeline.notes)
        if self.is_lost:
            times = self._before_it_was_lost(times, trusted_until)
        self.columns: Columns = dict(zip(FRAME_COLUMNS, (times, *rows[self._indices].T), strict=True))
        # This is the time in fs at which the last state was set.
        self.state_begins = times[self._indices <= self._state_changes].max(initial=-math.inf)
        self.species = self._bonds.species(free_directions(self.last).sum(1) > 0)
        self._path_of = self._find_logs()

    def frames(self, chosen: range) -> Iterator[Atoms]:
        """Yield some of the frames that count. Ranges that follow each other take one pass over the file."""
        for wanted in self._indices[chosen.start : chosen.stop].tolist():
            if wanted < self._next_index:
                self._stream = enumerate(self._read())
            self._next_index = wanted + 1
            yield next(atoms for index, atoms in self._stream if index == wanted)

    def log(self, name: str) -> Columns | None:
        """The columns of one of `md`'s logs up to the last frame, if it is there."""
        if not self._path_of or not (path := self._path_of(name)).is_file():
            return None
        columns = read_log(path)
        kept = columns["time_fs"] <= self.columns["time_fs"][-1]
        return {name: values[kept] for name, values in columns.items()} if kept.any() else None

    def series(self, name: str, start: float, end: float) -> np.ndarray | None:
        """The records of one of `md`'s series between two times in fs, if there are any."""
        rows = read_series(self._path_of(name)) if self._path_of else None
        if rows is None:
            return None
        first, last = rows["time_fs"].searchsorted([start, end], "right")
        return rows[first:last] if last > first else None

    def _read_rows(self, timeline: Timeline) -> tuple[np.ndarray, float]:
        """Return each frame's figures but its time, and the time in fs up to which the run is trusted."""
        rows: list[tuple[float, ...]] = []
        trusted_until = math.inf
        try:
            for atoms in self._read():
                if LOST_KEY in atoms.info:
                    self.is_lost, trusted_until = True, atoms.info[LOST_KEY]
                    break
                timeline.add(atoms)
                if rows:
                    self._compare(self.last, atoms, len(rows) - 1)
                    self._bonds.add(atoms)
                else:
                    self._bonds: LastingBonds = LastingBonds(atoms)
                self.last: Atoms = atoms
                self.has_momenta &= np.shape(atoms.arrays.get("momenta", ())) == (len(atoms), 3)
                spans = np.ptp(atoms.cell.complete().scaled_positions(atoms.positions), axis=0)
                self.may_be_wrapped &= (
                    not atoms.info.get("unwrapped") and (spans[atoms.pbc] < WRAPPED_SPAN).all()
                )
                temperature = _temperature(atoms) if self.has_momenta else math.nan
                rows.append((_energy(atoms), atoms.cell.volume or math.nan, temperature))
        except CutOffError:  # The run is still being written, or was killed.
            if not rows:
                raise
            self.notes.append("The last frame is cut off, and is left out.")
        if not rows:
            raise (
                self._lost_too_soon(trusted_until)
                if self.is_lost
                else InputError(f"{self.path}: holds no frames")
            )
        return np.array(rows), trusted_until

    def _compare(self, before: Atoms, atoms: Atoms, index: int) -> None:
        present = [each.info.get("md_present_temperature") for each in (before, atoms)]
        was_ramp, self.is_ramp = self.is_ramp, None not in present and not math.isclose(*present)
        if _state(before) != _state(atoms) or (was_ramp and not self.is_ramp):
            self._state_changes = index

    def _before_it_was_lost(self, times: np.ndarray, trusted_until: float) -> np.ndarray:
        count = int(np.sum(times <= trusted_until))
        if count < 2:
            raise self._lost_too_soon(trusted_until)
        self._indices = self._indices[:count]
        (self.last,) = self.frames(range(count - 1, count))
        self.notes.append(f"The later frames are left out, since {_left_its_data(trusted_until)}.")
        return times[:count]

    def _lost_too_soon(self, trusted_until: float) -> InputError:
        advice = "so it gives no figure; train on frames like its last"
        return InputError(f"{self.path}: {_left_its_data(trusted_until)}, {advice}")

    def _find_logs(self) -> Callable[[str], Path] | None:
        """What gives each log's path, if this run has logs. A run that was compressed since keeps its own."""
        trajectory = Path(get_compression(str(self.path))[0])
        if self.options.frame_time is not None or trajectory.suffix.lower() not in (".xyz", ".extxyz"):
            return None
        for keeps_ending in (True, False):
            if (path := log_path(trajectory, "energies", keeps_ending)).is_file():
                if is_log_of(read_log(path), self.columns["time_fs"], self.columns["potential_eV"]):
                    return partial(log_path, trajectory, keeps_ending=keeps_ending)
                self.notes.append(f"{path} has the energies of another run, so only the frames are used.")
        return None


def _left_its_data(time: float) -> str:
    return f"the run left its model's data after {time / 1000:g} ps"


def _state(atoms: Atoms) -> list[str]:
    return [ensemble_of(atoms) or "", *(str(atoms.info.get(key)) for key in STATE_KEYS)]


def _energy(atoms: Atoms) -> float:
    value = atoms.info.get("energy")
    return float(value) if isinstance(value, int | float | np.number) else math.nan


def _temperature(atoms: Atoms) -> float:
    """K, over the free directions, less those of a centre of mass that is at rest."""
    masses = atoms.get_masses()[:, None]
    velocities = atoms.get_velocities()
    free = free_directions(atoms)
    if "velocities_assumed" in atoms.info:
        return math.nan
    is_centred = free.all() and len(atoms) > 1 and not has_drift(masses, velocities, 1e-6)
    return float((masses * velocities**2).sum()) / (units.kB * max(1, free.sum() - 3 * is_centred))


def even_stretch(times: np.ndarray, start: float, end: float) -> range:
    """The indices of the longest stretch of evenly spaced times from `start` to `end`."""
    first = min(int(times.searchsorted(start)), len(times) - 1)
    gaps = np.diff(times[first : times.searchsorted(end, "right")])
    changes = np.flatnonzero(~np.isclose(gaps[1:], gaps[:-1], rtol=1e-4, atol=0)) + 1
    bounds = np.concatenate([[0], changes, [len(gaps)]])
    longest = np.diff(bounds).argmax()
    return range(first + bounds[longest], first + bounds[longest + 1] + 1)
