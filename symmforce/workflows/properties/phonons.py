"""Phonons from the analytic Hessian, through phonopy, and the thermal properties that follow."""

from itertools import pairwise
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.dft.kpoints import parse_path_string
from numpy.polynomial import Polynomial
from phonopy import Phonopy
from phonopy.structure.atoms import PhonopyAtoms
from scipy.optimize import minimize_scalar

from symmforce.inference.evaluator import Evaluator
from symmforce.inference.hessian import hessian
from symmforce.model.coulomb import COULOMB
from symmforce.workflows.properties.mechanics import EquationOfState
from symmforce.workflows.properties.results import (
    BandSegment,
    DensityOfStates,
    PhononSpectrum,
    ThermalExpansion,
)

MESH_LENGTH, ROUGH_MESH_LENGTH = 60.0, 20.0  # Å. The mesh of wave vectors is that of a supercell so wide.
PATH_POINTS = 240
IMAGINARY = -0.1  # THz. A frequency below this is no rounding error.
JOULES_PER_MOLE = units.kJ / 1000 / units.mol  # in eV


def for_phonopy(crystal: Atoms) -> PhonopyAtoms:
    """No atom is wrapped, so the supercells of two like crystals list their atoms alike."""
    return PhonopyAtoms(
        crystal.get_chemical_symbols(),
        masses=crystal.get_masses(),
        magnetic_moments=crystal.arrays.get("initial_magmoms"),
        scaled_positions=crystal.get_scaled_positions(wrap=False),
        cell=crystal.cell.array,
    )


def from_phonopy(cell: PhonopyAtoms) -> Atoms:
    return Atoms(cell.numbers, cell.positions, cell=cell.cell, masses=cell.masses, pbc=True)


def force_constants(evaluator: Evaluator, supercell: Atoms, of_atoms: np.ndarray) -> np.ndarray:
    """Return (of_atoms, atoms, 3, 3) eV/Å², which is phonopy's compact form."""
    rows = hessian(evaluator.model, supercell, evaluator.compute, of_atoms=of_atoms)
    return rows.reshape(len(of_atoms), 3, -1, 3).transpose(0, 2, 1, 3).copy()


def long_waves(evaluator: Evaluator, primitive: Atoms) -> Any:
    """Return phonopy's `nac_params`. A supercell's sum leaves out the waves that split LO from TO."""
    if not (head := evaluator.model.charges):
        return None
    born_charges = evaluator.of(primitive, wants_born_charges=True).born_charges
    return {"born": born_charges, "dielectric": head.screening().item() ** 2 * np.eye(3), "factor": COULOMB}


def in_supercell(primitive: Atoms, counts: np.ndarray) -> Phonopy:
    """The search for a supercell's symmetry would take longer than all that it saves, so there is none."""
    return Phonopy(for_phonopy(primitive), np.diag(counts), primitive_matrix=np.eye(3), is_symmetry=False)


def constants_in(evaluator: Evaluator, phonopy: Phonopy) -> np.ndarray:
    """Return the model's force constants in its supercell."""
    return force_constants(evaluator, from_phonopy(phonopy.supercell), phonopy.primitive.p2s_map)


class Phonons:
    """The phonons of a primitive cell, from a supercell with the given counts along its vectors."""

    def __init__(
        self,
        evaluator: Evaluator,
        primitive: Atoms,
        counts: np.ndarray,
        is_rough: bool = False,
        constants: np.ndarray | None = None,
    ) -> None:
        """Rough phonons have a coarser mesh, only the ends of the bands, and no density of states.

        Given `constants` take the place of the model's own.
        """
        self._primitive, self._is_rough = primitive, is_rough
        self._phonopy = phonopy = in_supercell(primitive, counts)
        phonopy.force_constants = constants_in(evaluator, phonopy) if constants is None else constants
        phonopy.nac_params = long_waves(evaluator, primitive)
        self._mesh = phonopy.run_mesh(ROUGH_MESH_LENGTH if is_rough else MESH_LENGTH)

    @property
    def is_stable(self) -> bool:
        return bool(self._mesh.frequencies.min() > IMAGINARY)

    def results(self) -> PhononSpectrum:
        path = self._primitive.cell.bandpath(npoints=0)
        pieces = [piece for names in parse_path_string(path.path) for piece in pairwise(names)]
        steps = np.linspace(0, 1, 2 if self._is_rough else max(PATH_POINTS // len(pieces), 8))[:, None]
        points = [path.special_points[a] * (1 - steps) + path.special_points[b] * steps for a, b in pieces]
        bands = self._phonopy.run_band_structure(points)
        density = DensityOfStates(np.zeros(0), np.zeros(0))
        if not self._is_rough:
            total: Any = self._phonopy.run_total_dos()
            density = DensityOfStates(total.frequency_points, total.dos / len(self._primitive))
        segments = [
            BandSegment(distances, frequencies, *ends)
            for ends, distances, frequencies in zip(pieces, bands.distances, bands.frequencies, strict=True)
        ]
        special_points: dict[str, np.ndarray] = {}
        for segment in segments:
            special_points.setdefault(segment.start, segment.frequencies[0])
            special_points.setdefault(segment.end, segment.frequencies[-1])
        everything = np.concatenate([self._mesh.frequencies, *bands.frequencies])
        return PhononSpectrum(
            stable=bool(everything.min() > IMAGINARY),
            lowest=everything.min(),
            highest=everything.max(),
            lo_to_splitting=self._phonopy.nac_params is not None,
            special_points=special_points,
            bands=segments,
            density_of_states=density,
        )

    def thermal(self, temperatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The free energy in eV and the heat capacity at constant volume in J/(K·mol), each for one atom."""
        found: Any = self._phonopy.run_thermal_properties(temperatures=temperatures, cutoff_frequency=0.01)
        atoms = len(self._primitive)
        return 1000 * JOULES_PER_MOLE * found.free_energy / atoms, found.heat_capacity / atoms


def thermal_expansion(
    state: EquationOfState, volumes: np.ndarray, free_energies: np.ndarray, temperatures: np.ndarray
) -> ThermalExpansion:
    """Apply the quasi-harmonic approximation to the phonons' free energies (volumes, temperatures).

    It ends at the temperature where the volume leaves those of the equation of state.
    """
    low, high = state.volumes.min(), state.volumes.max()
    found = []
    for column in free_energies.T:
        vibrations = Polynomial.fit(volumes, column, 2)
        volume = minimize_scalar(
            lambda v, vibrations=vibrations: state.energy(v) + vibrations(v),
            bounds=(low, high),
            options={"xatol": 1e-9},
        ).x
        if not low * 1.0001 < volume < high / 1.0001:
            break
        found.append(volume)
    reached = temperatures[: len(found)]
    linear = np.gradient(np.log(found), reached) / 3 if len(found) > 1 else np.zeros(len(found))
    return ThermalExpansion(reached, np.array(found), linear)
