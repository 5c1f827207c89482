"""The entropies that `learn --task properties` gives for unlike molecules, against xTB's own.

    python -m scripts.answers.entropies [--only toluene ethyl]

For those, xTB relaxes RDKit's shapes, pymatgen gives their point groups and ASE their thermochemistry.
A methyl group that is known to turn freely gets the textbook's rotor in place of the lowest mode.
"""

import argparse
import tempfile
import time
import warnings
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.optimize import BFGS
from ase.thermochemistry import IdealGasThermo
from ase.vibrations import Vibrations
from pymatgen.io.ase import AseAtomsAdaptor
from pymatgen.symmetry.analyzer import PointGroupAnalyzer
from scipy.special import logsumexp, softmax

import symmforce
from scripts.teachers import from_smiles, xtb_teacher

KELVIN = 298.15
MOLAR = units.mol / units.J
SHAPES = 40


class Case(NamedTuple):
    smiles: str
    is_chiral: bool = False
    spin: float = 0
    with_rotor: int = 0  # the whole symmetry number of a molecule whose first atom's hydrogens turn freely


CASES = {
    "toluene": Case("Cc1ccccc1", with_rotor=6),
    "nitromethane": Case("C[N+](=O)[O-]", with_rotor=6),
    "acetate": Case("CC(=O)[O-]", with_rotor=6),
    "allyl": Case("C=C[CH2]", spin=0.5),
    "cyclohexane": Case("C1CCCCC1"),
    "difluoroethane": Case("FCCF"),
    "peroxide": Case("OO"),
    "sulfoxide": Case("CS(C)=O"),
    "fluoropropanol": Case("C[C@H](F)CO", is_chiral=True),
    "spiropentane": Case("C1CC12CC2"),
    "ammonium": Case("[NH4+]"),
    "glyoxal": Case("O=CC=O"),
    "hydrazine": Case("NN"),
    "cyclobutanol": Case("OC1CCC1"),
    "pentadiene": Case("CC=C=CC", is_chiral=True),
    "methylborane": Case("CB(F)F", with_rotor=6),
    "fluoroethoxy": Case("FCC[O]", spin=0.5),
    "diacetylene": Case("C#CC#C"),
    "phosphine": Case("CP(C)C"),
    "disulfide": Case("CSSC"),
    "oxetane": Case("C1COC1"),
    "hydroxylamine": Case("NO"),
    "cyanogen": Case("N#CC#N"),
    "thiophene": Case("c1ccsc1"),
    "propargyl": Case("C#C[CH2]", spin=0.5),
    "methyloxirane": Case("C[C@H]1CO1", is_chiral=True),
    "guanidinium": Case("NC(N)=[NH2+]"),
    "methylsilane": Case("C[SiH3]"),
    "chloroethanol": Case("OCCCl"),
    "formate": Case("COC=O", with_rotor=3),
}


def minima_of(case: Case) -> list[tuple[Atoms, np.ndarray]]:
    """Return xTB's distinct minima, each with its quanta in eV."""
    found: list[tuple[Atoms, np.ndarray]] = []
    seen: list[float] = []
    for seed in range(1, SHAPES + 1):
        atoms = from_smiles(case.smiles, seed)
        atoms.rattle(0.02, seed)
        atoms.calc = xtb_teacher(charge=atoms.info.get("charge", 0), accuracy=0.01)
        BFGS(atoms, logfile=None).run(3e-4, 500)
        if all(abs(atoms.get_potential_energy() - other) > 3e-4 for other in seen):
            seen.append(atoms.get_potential_energy())
            with tempfile.TemporaryDirectory() as folder:
                vibrations = Vibrations(atoms, name=folder, delta=0.005)
                vibrations.run()
                quanta = vibrations.get_energies()
            if quanta.imag.max() < 40 * units.invcm or case.with_rotor:
                found.append((atoms, np.sort(abs(quanta))[6 - (atoms.get_moments_of_inertia()[0] < 0.01) :]))
    return found


def free_methyl(atoms: Atoms) -> tuple[float, float]:
    """Return the enthalpy and the free energy of a free rotor with labelled atoms (Pitzer and Gwinn 1942)."""
    distances = atoms.get_distances(0, range(len(atoms)))
    hydrogens = (atoms.numbers == 1) & (distances < 1.3)
    axis = atoms.get_distance(0, 1, vector=True) / distances[1]
    own = atoms.get_masses()[hydrogens] @ np.square(
        np.cross(atoms.positions[hydrogens] - atoms.positions[0], axis)
    ).sum(1)
    moments, axes = atoms.get_moments_of_inertia(vectors=True)
    reduced = own * (1 - own * np.sum((axes @ axis) ** 2 / moments))
    planck = units._hplanck * units.J * units.second
    thermal_energy = units.kB * KELVIN
    return thermal_energy / 2, -thermal_energy * np.log(
        np.sqrt(8 * np.pi**3 * reduced * thermal_energy) / planck
    )


def teachers_own(case: Case) -> tuple[float, int]:
    """Return the entropy in J/(mol·K), and the number of conformers."""
    rows, thermal_energy = [], units.kB * KELVIN
    for atoms, quanta in minima_of(case):
        group = PointGroupAnalyzer(AseAtomsAdaptor.get_molecule(atoms, charge_spin_check=False), 0.1, 1e-3)
        hands = [np.linalg.det(each.rotation_matrix) for each in group.get_symmetry_operations()]
        is_linear = "*" in group.sch_symbol
        rotations = 1 + group.sch_symbol.startswith("D") if is_linear else np.sum(np.greater(hands, 0))
        degeneracy = 1 if case.is_chiral or is_linear or min(hands) < 0 or case.with_rotor else 2
        shape, energy = "linear" if is_linear else "nonlinear", atoms.get_potential_energy()
        gas = IdealGasThermo(
            quanta[bool(case.with_rotor) :],
            shape,
            energy,
            atoms,
            case.with_rotor or rotations,
            case.spin,
            vib_selection="all",
        )
        enthalpy, free_energy = gas.get_enthalpy(KELVIN, False), gas.get_gibbs_energy(KELVIN, 101325, False)
        rotor = free_methyl(atoms) if case.with_rotor else (0, 0)
        rows.append((enthalpy + rotor[0], free_energy + rotor[1] - thermal_energy * np.log(degeneracy)))
    enthalpies, free_energies = np.transpose(rows[:1] if case.with_rotor else rows)
    logits = -free_energies / thermal_energy
    return MOLAR * (softmax(logits) @ enthalpies + thermal_energy * logsumexp(logits)) / KELVIN, len(logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    warnings.simplefilter("ignore")
    for name in parser.parse_args().only:
        start, began = from_smiles(CASES[name].smiles), time.perf_counter()
        record = symmforce.learn(start, "xtb", task="properties").metadata["learning"]
        seconds, (entropy, conformers) = time.perf_counter() - began, teachers_own(CASES[name])
        found = record["answer"]
        print(
            f"{name}: {record['stopped']} with {record['labels']} labels in {seconds:.0f} s;",
            f"S = {MOLAR * found['entropy']:.1f} for {entropy:.1f};",
            f"{len(found['conformers'])} conformers for {conformers}.",
            *(note for note in found["notes"] if "Infrared" not in note),
            flush=True,
        )


if __name__ == "__main__":
    main()
