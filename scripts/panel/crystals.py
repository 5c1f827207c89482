"""Crystals, whose direct figures come from ASE and phonopy in the supercells that `properties` takes."""

from functools import partial
from pathlib import Path

import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.calculator import Calculator
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS
from ase.spacegroup import crystal
from ase.stress import voigt_6_to_full_3x3_strain
from phonopy import Phonopy
from phonopy.structure.atoms import PhonopyAtoms

from scripts.panel.case import ENERGY, WAVENUMBER, Case, Row, row_of
from scripts.teachers import lammps_teacher, sevennet_teacher
from symmforce.workflows.properties.defects import slabs
from symmforce.workflows.properties.symmetry import crystal_symmetry

WIDTH = 14.0  # Å
IN_WAVENUMBERS = 33.356  # of a THz


def relaxed(start: Atoms, teacher: Calculator, fmax: float, pressure: float | None = None) -> Atoms:
    atoms = start.copy()
    atoms.calc = teacher
    moving = atoms if pressure is None else FrechetCellFilter(atoms, scalar_pressure=pressure * units.GPa)
    BFGS(moving, logfile=None).run(fmax, 300)
    return atoms


def elastic_constants(primitive: Atoms, teacher: Calculator) -> np.ndarray:
    stresses = []
    for strain in 0.005 * np.concatenate([np.eye(6), -np.eye(6)]):
        atoms = primitive.copy()
        atoms.set_cell(atoms.cell @ voigt_6_to_full_3x3_strain(strain), scale_atoms=True)
        stresses.append(relaxed(atoms, teacher, 2e-4).get_stress() / units.GPa)
    slopes = np.subtract(stresses[:6], stresses[6:]) / 0.01
    return (slopes + slopes.T) / 2


def phonons(primitive: Atoms, counts: np.ndarray, teacher: Calculator) -> Phonopy:
    cell = PhonopyAtoms(
        list(primitive.symbols), scaled_positions=primitive.get_scaled_positions(), cell=primitive.cell[:]
    )
    found = Phonopy(cell, np.diag(counts), primitive_matrix=np.eye(3), symprec=1e-3)
    found.generate_displacements(distance=0.01)
    moved = (
        Atoms(each.numbers, each.positions, cell=each.cell, pbc=True)
        for each in found.supercells_with_displacements
    )
    found.forces = [teacher.get_forces(atoms) for atoms in moved]
    found.produce_force_constants()
    found.symmetrize_force_constants(show_drift=False)
    found.run_mesh(60.0)
    return found


def vibrations(primitive: Atoms, counts: np.ndarray, elastic: np.ndarray, teacher: Calculator) -> dict:
    """The expansion is quasi-harmonic, from the energies at nine pressures and the phonons at three."""
    points = primitive.cell.bandpath(npoints=0).special_points
    own = phonons(primitive, counts, teacher)
    found = {"points": {name: own.run_qpoints([q]).frequencies[0].tolist() for name, q in points.items()}}
    if own.run_mesh(60.0).frequencies.min() < -0.1:
        return found
    modulus = 1 / np.linalg.inv(elastic)[:3, :3].sum()
    tension = 0.03 if elastic[2, 2] < 0.1 * elastic[0, 0] else 0.06  # Layers part under more.
    shares = [*np.linspace(-tension, 0, 4), *np.linspace(0.02, 0.1, 5)]
    cells = [relaxed(primitive, teacher, 2e-4, share * modulus) for share in shares]
    volumes = np.array([atoms.cell.volume for atoms in cells])
    energy = np.polynomial.Polynomial.fit(
        volumes ** (-2 / 3), [teacher.get_potential_energy(each) for each in cells], 3
    )
    three = [phonons(cells[1], counts, teacher), own, phonons(cells[4], counts, teacher)]
    thermal = [
        each.run_thermal_properties(temperatures=[290, 300, 310], cutoff_frequency=0.01) for each in three
    ]
    free = np.array([each.free_energy for each in thermal]) * units.kJ / units.mol
    grid = np.linspace(volumes.min(), volumes.max(), 400_001)
    sums = (
        np.polynomial.Polynomial.fit([volumes[1], primitive.cell.volume, volumes[4]], column, 2)
        for column in free.T
    )
    cold, _, warm = (grid[np.argmin(energy(grid ** (-2 / 3)) + each(grid))] for each in sums)
    return found | {
        "capacity": thermal[1].heat_capacity[1] / len(primitive),
        "expansion": np.log(warm / cold) / 60,
    }


def direct(start: Atoms, teacher: Calculator, _: Path, __: dict) -> dict:
    at_rest = relaxed(crystal_symmetry(start, 0.01, "").primitive, teacher, 1e-4, 0.0)
    symmetry = crystal_symmetry(at_rest, 1e-3, "")
    primitive, counts = symmetry.primitive, symmetry.supercell_counts(WIDTH)
    energy = teacher.get_potential_energy(primitive) / len(primitive)
    elastic = elastic_constants(primitive, teacher)
    found = {
        "cell": symmetry.conventional.cell.lengths().tolist(),
        "elastic": elastic.tolist(),
        "surfaces": {},
    }
    found |= vibrations(primitive, counts, elastic, teacher)
    cheapest = {}
    for site in symmetry.sites:
        atoms = primitive.repeat(counts)
        symbol = atoms.pop(site).symbol
        atoms.rattle(0.02, seed=0)
        excess = relaxed(atoms, teacher, 5e-3).get_potential_energy() - energy * len(atoms)
        cheapest[symbol] = min(excess, cheapest.get(symbol, np.inf))
    found["vacancy"] = np.mean([cheapest[symbol] for symbol in primitive.symbols])
    for plane in symmetry.low_index_planes():
        energies = []
        for slab in slabs(symmetry.conventional, plane, WIDTH):
            slab.center(vacuum=6, axis=2)
            slab.pbc = True
            excess = relaxed(slab, teacher, 5e-3).get_potential_energy() - energy * len(slab)
            energies.append(excess / (2 * slab.cell.area(2)) / (units.J / units.m**2))
        found["surfaces"]["".join(map(str, plane))] = min(energies)
    return found


def rows(answer: dict, theirs: dict) -> list[Row]:
    """Of the frequencies at one special point, only the worst counts."""
    row = partial(row_of, answer)
    lengths = {
        round(length, 3): name for name, length in reversed(list(zip("abc", theirs["cell"], strict=True)))
    }
    found = [
        row("lattice", name, answer["conventional_cell"][name], length) for length, name in lengths.items()
    ]
    elastic, seen = np.array(theirs["elastic"]), set()
    for i, j in zip(*np.triu_indices(6), strict=True):
        if abs(elastic[i, j]) > 0.005 * elastic.max() and (key := f"{elastic[i, j]:.3g}") not in seen:
            seen.add(key)
            found.append(row("elastic", f"C{i + 1}{j + 1}", answer["standard_elastic"][i][j], elastic[i, j]))
    for name, frequencies in answer["phonons"]["special_points"].items():
        pairs = IN_WAVENUMBERS * np.array([frequencies, theirs["points"][name]]).T
        worst = max(pairs, key=lambda pair: abs(pair[0] - pair[1]) / max(WAVENUMBER, 0.03 * abs(pair[1])))
        found.append(row("phonons", f"phonon {name}", *worst, WAVENUMBER))
    for key, part, name in (
        ("heat_capacity", "values", "capacity"),
        ("thermal_expansion", "linear_coefficient", "expansion"),
    ):
        if name in theirs:
            curve = (answer[key] or {}).get(part, [])
            found.append(row(key, name, curve[30] if len(curve) > 30 else None, theirs[name]))
    found.append(row("vacancy_energy", "vacancy", answer["vacancy_energy"], theirs["vacancy"], ENERGY))
    for name, energy in theirs["surfaces"].items():
        found.append(
            row(f"surfaces.{name}", f"({name})", answer["surfaces"].get(name, {}).get("energy"), energy)
        )
    return found


def case(start: Atoms, teacher: object) -> Case:
    return Case("properties", start.copy, teacher, partial(direct, start), rows)


def lammps(*arguments: str) -> object:
    return partial(lammps_teacher, *arguments)


def graphite() -> Atoms:
    return crystal(
        "CC", [(0, 0, 0.25), (1 / 3, 2 / 3, 0.25)], spacegroup=194, cellpar=[2.44, 2.44, 6.7, 90, 90, 120]
    )


CASES = {
    "Cu": case(bulk("Cu"), lammps("eam/alloy", "Cu_mishin1.eam.alloy", "Cu")),
    "W": case(bulk("W"), lammps("eam/alloy", "W_zhou.eam.alloy", "W")),
    "Fe": case(bulk("Fe"), lammps("eam/fs", "Fe_mm.eam.fs", "Fe")),
    "Mg": case(bulk("Mg"), lammps("eam/fs", "Mg_mm.eam.fs", "Mg")),
    "Ti": case(bulk("Ti"), lammps("meam/spline", "Ti.meam.spline", "Ti")),
    "NiAl": case(
        bulk("NiAl", "cesiumchloride", 2.88), lammps("eam/alloy", "NiAlH_jea.eam.alloy", "Ni", "Al")
    ),
    "Si": case(bulk("Si"), lammps("sw", "Si.sw", "Si")),
    "SiC": case(bulk("SiC", "zincblende", 4.36), lammps("tersoff", "SiC_Erhart-Albe.tersoff", "Si", "C")),
    "GaN": case(bulk("GaN", "wurtzite", 3.19, c=5.19), lammps("sw", "GaN.sw", "Ga", "N")),
    "InP": case(bulk("InP", "zincblende", 5.87), lammps("vashishta", "InP.vashishta", "In", "P")),
    "graphite": case(graphite(), lammps("lcbop", "C.lcbop", "C")),
    "MgO": case(bulk("MgO", "rocksalt", 4.21), sevennet_teacher),
    "Ni": case(Atoms(bulk("Ni"), magmoms=[0.6]), sevennet_teacher),
}
