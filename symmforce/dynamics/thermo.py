"""The energies, the temperature and the stress of a simulation."""

from dataclasses import dataclass

import numpy as np
from ase import Atoms, units

from symmforce.backends.integrator import Motion
from symmforce.data.geometry import span

GRAMS_PER_CUBIC_CENTIMETRE = units.kg / 1000 / 1e24  # in amu/Å³
STRESS_COLUMNS = [f"stress_{axes}_GPa" for axes in ("xx", "yy", "zz", "yz", "xz", "xy")]


def density_of(atoms: Atoms) -> float:
    """Return it in g/cm³."""
    return float(atoms.get_masses().sum() / atoms.cell.volume / GRAMS_PER_CUBIC_CENTIMETRE)


@dataclass(frozen=True)
class Thermo:
    """The state at one step, which is a row of the energies' log.

    The last nine fields are None without a volume.
    """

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
    def of(cls, motion: Motion, time: float) -> "Thermo":
        masses, potential = motion.masses, motion.outputs.energy
        kinetic = float(np.vdot(masses * motion.velocities, motion.velocities)) / 2
        temperature = 2 * kinetic / (units.kB * max(1, motion.degrees_of_freedom))
        first = motion.step, round(time, 9), potential, kinetic, potential + kinetic, temperature
        if not (volume := span(motion.atoms.cell.array.tolist())):
            return cls(*first)
        stress = motion.stress() / units.GPa
        density = float(masses.sum()) / volume / GRAMS_PER_CUBIC_CENTIMETRE
        return cls(*first, -float(stress[:3].mean()), volume, density, *stress.tolist())
