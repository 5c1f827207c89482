"""Running the real `lmp`, from PATH or from the folder SYMMFORCE_LAMMPS_BIN."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.calculators.lammps import Prism
from helpers import ROOT

PATH = os.pathsep.join(filter(None, [os.environ.get("SYMMFORCE_LAMMPS_BIN"), os.environ["PATH"]]))
needs_lammps = pytest.mark.skipif(
    "SYMMFORCE_LAMMPS_BIN" not in os.environ and not shutil.which("lmp"),
    reason="needs lmp from conda-forge; see docs/parallel.md",
)
BAR = 1.6021765e6  # LAMMPS's factor from eV/Å³
VOIGT = [0, 1, 2, 5, 4, 3]  # ASE's order, in LAMMPS's xx yy zz xy xz yz

RECORD = """
compute energy all pe/atom
compute stress all stress/atom NULL pair
compute pressure all pressure NULL pair
thermo_style custom step pe c_pressure[*]
dump all all custom 1000 {name}.dump id x y z fx fy fz c_energy c_stress[*]
dump_modify all sort id format float %.15g
run 0
print "$(pe:%.15g) $(c_pressure[1]) $(c_pressure[2]) $(c_pressure[3]) &
  $(c_pressure[4]) $(c_pressure[5]) $(c_pressure[6])" file {name}.totals
"""


def lmp(ranks, text):
    environment = os.environ | {
        "PATH": PATH,
        "PYTHONPATH": os.pathsep.join([str(ROOT), sysconfig.get_path("platlib")]),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",  # Open MPI 4 reads this, and 5 the next.
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "OMPI_MCA_btl": "self,sm",
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "OMP_NUM_THREADS": "1",
    }
    Path("in.lammps").write_text(text)
    command = ["mpirun", "-np", str(ranks), "lmp", "-in", "in.lammps"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)


def system(name, atoms, types, ranks, style="atomic"):
    """Input that reads the atoms, split along z."""
    ase.io.write(
        f"{name}.data", atoms, "lammps-data", specorder=types, masses=True, force_skew=True, atom_style=style
    )
    return f"clear\nunits metal\natom_style {style}\nprocessors 1 1 {ranks}\nread_data {name}.data\n"


def upright(atoms):
    atoms.set_cell(Prism(atoms.cell).cell, scale_atoms=True)
    atoms.wrap()
    return atoms


def assert_agrees(name, atoms, *calculators, error=1e-9, by_atom=True):
    def expected(getter):
        return sum(getattr(calculator, getter)(atoms) for calculator in calculators)

    columns, totals = np.loadtxt(f"{name}.dump", skiprows=9, ndmin=2), np.loadtxt(f"{name}.totals")
    atoms.positions = columns[:, 1:4]
    for found, getter in (
        (totals[0], "get_potential_energy"),
        (-totals[1:][VOIGT] / BAR, "get_stress"),
        (columns[:, 4:7], "get_forces"),
        (columns[:, 7], "get_potential_energies"),
        (columns[:, 8:][:, VOIGT] / BAR / atoms.get_volume(), "get_stresses"),
    )[: 4 + by_atom]:
        np.testing.assert_allclose(
            found, expected(getter), rtol=1e-9, atol=error, err_msg=f"{name}: {getter}"
        )
