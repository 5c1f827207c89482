"""What all DFT codes share: their settings, the box of a molecule, and the moments to start from."""

import math
from abc import abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator

from symmforce.data.electrons import State, likely_state, state_of
from symmforce.errors import InputError
from symmforce.teachers.codes.kpoints import Mesh, mean_value_mesh, mesh_for
from symmforce.teachers.magnetism import USUAL_MOMENTS
from symmforce.teachers.query import Query

USUAL_KSPACING = 0.2  # This many 1/Å serve where no search has chosen.
# Surfaces, vacancies and melts may be metallic, so a cell gets a Gaussian smearing of these eV by default.
SMEARING = 0.1
BOX_VACUUM = 12.0  # These Å lie between the images along an open direction.
BOX_STEP = 2.0  # A box's edge is a multiple of these Å, so that it seldom changes as the atoms move.


class Job(NamedTuple):
    """One calculation, as a code is to run it."""

    atoms: Atoms  # in a periodic cell
    is_molecule: bool
    state: State
    mesh: Mesh
    cutoff: float  # eV
    folder: Path
    is_averaged: bool = False  # whether only the mean energy of such frames counts
    cold_smearing: float | None = None  # eV

    def moments(self) -> np.ndarray:
        """Return the structure's own initial moments in μB, or else the usual ones."""
        own = self.atoms.get_initial_magnetic_moments()
        if own.ndim > 1:
            raise InputError("noncollinear moments need a calculator of your own, as FILE.py:NAME")
        unpaired = self.state.multiplicity - 1
        if self.has_fixed_spin and abs(abs(own.sum()) - unpaired) > 0.01:
            return unpaired * self.atoms.numbers / self.atoms.numbers.sum()
        if self.has_fixed_spin or "initial_magmoms" in self.atoms.arrays:
            return own
        return np.array([USUAL_MOMENTS.get(symbol, 0.0) for symbol in self.atoms.symbols])

    @property
    def has_fixed_spin(self) -> bool:
        return self.is_molecule or self.state.multiplicity != 1


class Code(Calculator):
    """`kspacing` is in 1/Å and includes 2π, and `cutoff` is in eV. A `Query` may name others for itself."""

    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012
    # A search takes the lowest of these cutoffs that suffices.
    cutoffs: tuple[float, ...] = ()
    usual_cutoff = 0.0

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        for name in settings.keys() & {"kspacing", "cutoff"}:
            if not (isinstance(settings[name], int | float) and 0 < settings[name] < math.inf):
                raise InputError(f"the setting {name} must be a positive number, not {settings[name]!r}")
        self.parameters.update(settings)

    @property
    def takes_cold_smearing(self) -> bool:
        """Whether a search may choose that for a metal."""
        return False

    @abstractmethod
    def compute(self, job: Job) -> dict[str, Any]:
        """Return the results under ASE's names."""

    def refuse_unfit(self, atoms: Atoms) -> None:
        """Raise an `InputError` for a structure that no call could take."""
        if not atoms.pbc.any() and likely_state(atoms).charge:
            raise InputError(
                "with plane waves, an ion's energy depends on its box; use pyscf, or give it a periodic cell"
            )
        self.job_for(atoms, Path()).moments()

    def refuse_missing_program(self) -> None:
        """Raise an `InputError` if no call could run on this machine."""

    def calculate(self, atoms: Any = None, properties: Any = None, system_changes: Any = None) -> None:
        super().calculate(atoms)
        self.results = self.compute(self.job_for(atoms, Path(self.directory)))

    def job_for(self, atoms: Atoms, folder: Path) -> Job:
        query, boxed = Query.of(atoms), _in_a_box(atoms)
        like = boxed.copy()
        if query.mesh_cell is not None:
            like.set_cell(np.reshape(query.mesh_cell, (3, 3)), scale_atoms=True)
        kspacing = query.kspacing or self.parameters.get("kspacing", USUAL_KSPACING)
        if query.is_averaged:
            mesh = mean_value_mesh(boxed, kspacing)
        else:
            mesh = Mesh(tuple(mesh_for(like, kspacing, boxed).tolist()))
        is_molecule = not atoms.pbc.any()
        return Job(
            boxed,
            is_molecule,
            likely_state(atoms) if is_molecule else state_of(atoms),
            mesh,
            query.cutoff or self.parameters.get("cutoff", self.usual_cutoff),
            folder,
            query.is_averaged,
            query.cold_smearing,
        )


def _in_a_box(atoms: Atoms) -> Atoms:
    """Return a periodic copy, with vacuum at right angles to the cell vectors that are periodic already."""
    boxed = atoms.copy()
    if atoms.pbc.all():
        return boxed
    boxed.cell = atoms.cell.array * atoms.pbc[:, None]
    boxed.cell = boxed.cell.complete()
    for axis in np.flatnonzero(~atoms.pbc):
        extent = np.ptp(boxed.positions @ boxed.cell[axis])
        boxed.cell[axis] *= BOX_STEP * math.ceil((extent + BOX_VACUUM) / BOX_STEP)
        boxed.center(axis=int(axis))
    boxed.pbc = True
    return boxed
