"""The CSV files beside a trajectory: what their rows hold, and how they grow by whole rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import units
from ase.data import chemical_symbols

from symmforce.backends.integrator import Motion
from symmforce.backends.interface import Engine
from symmforce.compute import Compute
from symmforce.errors import InputError
from symmforce.inference.heat import HeatCurrent
from symmforce.model.definition import Model
from symmforce.model.strain import as_voigt
from symmforce.options import DynamicsOptions

Row = Mapping[str, float | None]

LOGS = "energies", "dipole", "heat"  # Each is the file `<trajectory>.<name>.csv`.
STRESS_COLUMNS = [f"stress_{axes}_GPa" for axes in ("xx", "yy", "zz", "yz", "xz", "xy")]
GRAMS_PER_CUBIC_CENTIMETRE = units.kg / 1000 / 1e24  # in amu/Å³


def log_path(trajectory: Path, name: str) -> Path:
    return trajectory.with_suffix(f".{name}.csv")


def vector_columns(name: str) -> list[str]:
    return [f"{name}_{axis}" for axis in "xyz"]


@dataclass(frozen=True)
class Sample:
    """One row of the energies' log. The last nine fields are None without a volume."""

    step: int
    time_fs: float
    potential_eV: float
    kinetic_eV: float
    total_eV: float
    temperature_K: float  # over the degrees of freedom
    pressure_GPa: float | None = None  # with the kinetic part
    volume_A3: float | None = None
    density_g_cm3: float | None = None
    stress_xx_GPa: float | None = None  # with the kinetic part, and tension positive
    stress_yy_GPa: float | None = None
    stress_zz_GPa: float | None = None
    stress_yz_GPa: float | None = None
    stress_xz_GPa: float | None = None
    stress_xy_GPa: float | None = None

    @classmethod
    def of(cls, motion: Motion, time: float) -> "Sample":
        masses, potential = motion.masses, motion.outputs.energy
        tensor = (masses * motion.velocities).T @ motion.velocities
        kinetic = float(tensor.trace()) / 2
        temperature = 2 * kinetic / (units.kB * max(1, motion.degrees_of_freedom))
        first = motion.step, round(time, 9), potential, kinetic, potential + kinetic, temperature
        if not (volume := float(motion.atoms.cell.volume)):
            return cls(*first)
        stress = (motion.outputs.strain_gradients.sum(0) - as_voigt(tensor)) / (volume * units.GPa)
        density = float(masses.sum()) / volume / GRAMS_PER_CUBIC_CENTIMETRE
        return cls(*first, -float(stress[:3].mean()), volume, density, *stress.tolist())


class Observer(NamedTuple):
    """It gives the rows of one of the `LOGS`."""

    log: str
    interval: int
    measure: Callable[[Motion, Sample], Row]


def observers(settings: DynamicsOptions, model: Model, engine: Engine, compute: Compute) -> list[Observer]:
    """One for each log that the settings ask for."""

    def dipole_row(motion: Motion, sample: Sample) -> Row:
        outputs = engine(motion.atoms, born=True)
        assert outputs.dipoles is not None and outputs.born_charges is not None
        current = np.einsum("iab,ib->a", outputs.born_charges, motion.velocities) * units.fs
        return _row(sample, dipole=outputs.dipoles.sum(0), current=current)

    def heat_row(motion: Motion, sample: Sample) -> Row:
        numbers = motion.atoms.numbers
        by_element = {
            f"flow_{chemical_symbols[number]}": motion.velocities[numbers == number].sum(0) * units.fs
            for number in np.unique(numbers)
        }
        heat = heat_current(motion.atoms, motion.velocities, motion.outputs.energies) * units.fs
        return _row(sample, heat=heat, **by_element)

    chosen = [
        Observer("energies", settings.log_interval or settings.interval, lambda _, sample: vars(sample))
    ]
    if settings.dipole_interval:
        if not model.charges:
            raise InputError("a log of the dipole needs a model with charges; train one with --charges")
        chosen.append(Observer("dipole", settings.dipole_interval, dipole_row))
    if settings.heat_interval:
        heat_current = HeatCurrent(model, compute)
        chosen.append(Observer("heat", settings.heat_interval, heat_row))
    return chosen


def _row(sample: Sample, **vectors: np.ndarray) -> Row:
    row = {"step": sample.step, "time_fs": sample.time_fs}
    for name, vector in vectors.items():
        row.update(zip(vector_columns(name), vector.tolist(), strict=True))
    return row


class Log:
    """A file that has columns keeps them, so a run of an earlier release goes on as it began."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._intact_bytes = 0  # up to the end of the last whole row
        self._columns: list[str] = []

    def keep_up_to(self, step: int) -> None:
        """Later rows belong to frames that were never finished."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            size = len(header := file.readline())
            names = header.decode("utf-8-sig", "replace").rstrip()
            if not header.endswith(b"\n") and "step,time_fs,".startswith(names[:13]):
                return  # The run was killed in its header.
            if not names.startswith("step,time_fs,"):
                cause = "its first line is not as `md` writes it, with commas and no quotes"
                raise InputError(f"{self.path}: {cause}; move it away, and a new log is begun")
            for row in file:
                number, comma, _ = row.partition(b",")
                if number.isdigit() and (int(number) > step or not comma):
                    break
                size += len(row)
        self._intact_bytes, self._columns = size, names.split(",")

    def cut_off_the_rest(self) -> None:
        """With nothing to keep, the file goes, so that no log outlives its run."""
        if not self._intact_bytes:
            self.path.unlink(missing_ok=True)
            return
        with self.path.open("ab") as file:
            file.truncate(self._intact_bytes)

    def append(self, row: Row) -> None:
        self._columns = self._columns or list(row)
        text = ",".join("" if row.get(name) is None else str(row[name]) for name in self._columns)
        with self.path.open("ab+") as file:
            file.seek(max(0, file.tell() - 1))
            header = ",".join(self._columns).encode() + b"\n"
            before = {b"": header, b"\n": b""}.get(
                file.read(1), b"\n"
            )  # An editor may drop the last newline.
            file.write(before + text.encode() + b"\n")
            size = file.tell()
        self._intact_bytes = size
