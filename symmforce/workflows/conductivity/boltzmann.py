"""Boltzmann's equation for the phonons of one supercell on one mesh, which phono3py solves in full."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from ase import Atoms

from symmforce.backends.select import make_engine
from symmforce.errors import InputError
from symmforce.inference.evaluator import Evaluator
from symmforce.model.strain import as_matrix
from symmforce.workflows.properties.phonons import (
    IMAGINARY,
    for_phonopy,
    force_constants,
    from_phonopy,
    long_waves,
)
from symmforce.workflows.structures import moved_to

# The third derivatives are differences over these Å, a part of any thermal move, as is usual with phono3py.
MOVE = 0.03
ROUNDING = 1e-8  # eV/Å³. Smaller third derivatives are rounding errors.
HARMONIC_WIDTH = 20.0  # Å. The second derivatives' own supercell is at least this wide.
LOWEST_FREQUENCY = 0.01  # THz. Below this lie only the translations.
BINS = 100  # of the frequencies


class Unstable(Exception):
    """The crystal has an imaginary phonon."""


class Solution(NamedTuple):
    """It has a row for each temperature."""

    mesh: list[int]
    rows: int  # of the collision matrix
    tensors: np.ndarray  # (temperatures, 3, 3) W/(m·K)
    relaxation_time_values: np.ndarray  # (temperatures,) the mean in that approximation
    frequencies: np.ndarray  # (BINS,) THz
    cumulative: np.ndarray  # (temperatures, BINS) the share of the modes up to each frequency


def refuse_missing_phono3py() -> None:
    if not find_spec("phono3py"):
        raise InputError(
            "the conductivity by phonons needs `pip install phono3py`; or give --method dynamics"
        )


def counts_of_width(primitive: Atoms, width: float) -> np.ndarray:
    return np.ceil(width / primitive.cell.lengths() - 1e-6).astype(int)


class Boltzmann:
    """The third derivatives come from a supercell with these `counts` of an exactly symmetric cell."""

    def __init__(
        self, primitive: Atoms, counts: np.ndarray, mass_variances: np.ndarray, threads: int
    ) -> None:
        import phonors
        from phono3py import Phono3py

        with patch.dict(os.environ, RAYON_NUM_THREADS=str(threads)):
            phonors.rayon_max_threads()  # phono3py's pool of threads starts at its first use.
        # phono3py splits degenerate bands along a fixed direction, so every cell is turned to the same axes.
        _, self._axes = primitive.cell.standard_form()
        self._primitive = primitive = self._turned(primitive)
        self._mass_variances = mass_variances
        self._phono3py: Any = Phono3py(
            for_phonopy(primitive),
            counts,
            primitive_matrix="P",
            phonon_supercell_matrix=np.maximum(counts, counts_of_width(primitive, HARMONIC_WIDTH)),
            cutoff_frequency=LOWEST_FREQUENCY,
        )
        self._phono3py.generate_displacements(distance=MOVE)

    def take(self, evaluator: Evaluator, crystal: Atoms) -> None:
        """Find a model's force constants. Its `crystal` may differ a little from the primitive cell."""
        phono3py, crystal = self._phono3py, self._turned(crystal)
        wide = self._like(crystal, phono3py.phonon_supercell)
        phono3py.fc2 = force_constants(evaluator, wide, phono3py.phonon_primitive.p2s_map)
        phono3py.nac_params = long_waves(evaluator, crystal)
        engine = make_engine(evaluator.model, evaluator.compute)
        supercell = self._like(crystal, phono3py.supercell)

        def forces_after(*moves: dict) -> np.ndarray:
            atoms = supercell.copy()
            for move in moves:
                atoms.positions[move["number"]] += move["displacement"]
            return engine(atoms).forces

        # phono3py gets only what two moves give beyond the sum of each alone. A lone move's fourth order
        # would otherwise couple atoms at any distance, and scatter ever more in a larger supercell.
        at_rest = forces_after()
        for first in phono3py.dataset["first_atoms"]:
            first["forces"] = np.zeros_like(at_rest)
            of_first = forces_after(first) - at_rest
            for second in first["second_atoms"]:
                second["forces"] = forces_after(first, second) - forces_after(second) - of_first
        phono3py.produce_fc3()
        is_coupled = abs(phono3py.fc3).max(axis=(3, 4, 5)) > ROUNDING
        phono3py.symmetrize_fc3()
        # phono3py skips the triples of atoms beyond the model's range.
        phono3py.fc3_nonzero_indices = is_coupled.astype("byte")

    def solve(self, length: float, temperatures: Sequence[float]) -> Solution:
        """The mesh has the wave vectors of a supercell that is about this many Å wide.

        Its counts are odd. An even one puts points on the zone's faces, where a screw axis joins the bands in
        pairs with no mean velocity, and an hcp crystal's value along c would swing by 40%.
        """
        phono3py = self._phono3py
        phono3py.mesh_numbers = float(length)
        counts = phono3py.mesh_numbers
        phono3py.mesh_numbers = np.where(counts == 2, 3, counts - 1 + counts % 2)
        phono3py.init_phph_interaction(exclude_gamma_acoustic=True, average_degenerate_weights=True)
        phono3py.run_phonon_solver()
        if (lowest := phono3py.phph_interaction.phonons.frequencies.min()) < IMAGINARY:
            raise Unstable(f"it has an imaginary phonon, of {-lowest:.2g} THz")
        phono3py.run_thermal_conductivity(
            is_LBTE=True,
            temperatures=temperatures,
            is_isotope=bool(self._mass_variances.any()),
            mass_variances=self._mass_variances if self._mass_variances.any() else None,
            transport_type="NJC23",  # It adds the heat that passes between bands of like frequency.
        )
        found = phono3py.thermal_conductivity
        edges = np.linspace(0, found.frequencies.max(), BINS + 1)
        of_modes = found.mode_kappa[0, ..., :3].sum(-1)
        sums = np.cumsum([np.histogram(found.frequencies, edges, weights=row)[0] for row in of_modes], 1)
        return Solution(
            phono3py.mesh_numbers.tolist(),
            3 * found.frequencies.size,
            self._axes.T @ as_matrix(found.kappa[0]) @ self._axes,
            found.kappa_RTA[0, :, :3].mean(1),
            edges[1:],
            sums / sums[:, -1:],
        )

    def _turned(self, atoms: Atoms) -> Atoms:
        """The rounding keeps equal lengths equal, since phono3py chooses among a cell's diagonals by them."""
        return moved_to(atoms, atoms.positions @ self._axes.T, (atoms.cell @ self._axes.T).round(10))

    def _like(self, crystal: Atoms, supercell: Any) -> Atoms:
        """Return one of phono3py's supercells, with the lattice and the sites of this crystal."""
        deformation = np.linalg.solve(self._primitive.cell.array, crystal.cell.array)
        moves = crystal.positions - self._primitive.positions @ deformation
        sites = [supercell.u2u_map[atom] for atom in supercell.s2u_map]
        positions = supercell.positions @ deformation + moves[sites]
        return moved_to(from_phonopy(supercell), positions, supercell.cell @ deformation)
