"""How precise a run of `md --precision` has become, which is asked again after each of its legs."""

import math
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ase import Atoms

from symmforce.data.spool import Spool, Spoolable
from symmforce.data.trajectories import read_trajectory
from symmforce.options.analysis import AnalysisOptions
from symmforce.workflows.analyze.figures import NOT_SETTLED, analysis_of, settled_motions
from symmforce.workflows.analyze.survey import Survey

FRAME_MEMORY = 100e6  # Frames beyond this many bytes wait on disk.


class Reached(NamedTuple):
    steps: int
    error: float  # as `--precision` counts it
    is_bound: bool  # whether all of its atoms are
    is_lost: bool  # whether it has left its model's data, after which no frame counts


@dataclass
class _Kept(Spoolable):
    atoms: Atoms


class GrowingRun:
    """A trajectory of `md` that only grows, so each of its frames is parsed once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._frames: list[_Kept] = []
        self._spool = Spool(("atoms",), FRAME_MEMORY)
        self._bytes_read = 0

    def reached(self) -> Reached:
        self._read_on()
        survey = Survey(self._path, AnalysisOptions(), lambda: (kept.atoms for kept in self._frames))
        error, is_bound = math.inf, False
        if "md_swap" in survey.last.info:
            found = analysis_of(survey)
            firsts = [shells[0] for shells in (found.short_range_order or {}).values()]
            if firsts and not firsts[0].note and NOT_SETTLED not in found.notes:
                error = max(shell.error or 0.0 for shell in firsts)
        else:
            msd, diffusion, *_ = settled_motions(survey)
            fastest = diffusion[max(msd, key=lambda element: msd[element].value[-1:].sum())]
            if fastest.note is None and fastest.value and fastest.error:
                error = fastest.error / fastest.value
            else:
                is_bound = fastest.value is not None
        return Reached(int(survey.last.info["step"]), error, is_bound, survey.is_lost)

    def _read_on(self) -> None:
        for atoms in self._new_frames():
            self._frames.append(_Kept(atoms))
            self._spool.add(self._frames[-1], sum(array.nbytes for array in atoms.arrays.values()))
        self._bytes_read = self._path.stat().st_size

    def _new_frames(self) -> Iterator[Atoms]:
        if not self._bytes_read:
            yield from read_trajectory(str(self._path), AnalysisOptions())
        elif self._path.stat().st_size > self._bytes_read:
            with tempfile.TemporaryDirectory() as folder, self._path.open("rb") as whole:
                whole.seek(self._bytes_read)
                with (latest := Path(folder, self._path.name)).open("wb") as copy:
                    shutil.copyfileobj(whole, copy)
                yield from read_trajectory(str(latest), AnalysisOptions())
