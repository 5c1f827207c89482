"""The conformers and the spectrum of paracetamol, learned from xTB, against xTB's own. It needs tblite.

python -m scripts.answers.molecule --max-labels 600
"""

import argparse
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
from ase import Atoms
from ase.optimize import BFGS
from ase.vibrations import Infrared
from rdkit import Chem
from rdkit.Chem import rdDistGeom, rdForceFieldHelpers
from tblite.ase import TBLite

import symmforce

KM_PER_MOLE = 42.255  # in (D/Å)²/amu


def molecule_of(smiles: str) -> Atoms:
    molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
    rdDistGeom.EmbedMolecule(molecule, randomSeed=2)
    rdForceFieldHelpers.MMFFOptimizeMolecule(molecule)
    return Atoms(
        [atom.GetAtomicNum() for atom in molecule.GetAtoms()], molecule.GetConformer().GetPositions()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--smiles", default="CC(=O)Nc1ccc(O)cc1")
    parser.add_argument("--max-labels", type=int)
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    start, began = molecule_of(options.smiles), perf_counter()
    arguments = {
        "task": "properties",
        "charges": True,
        "max_labels": options.max_labels,
        "resume": bool(options.output),
    }
    record = symmforce.learn(start, "xtb", options.output, **arguments).metadata["learning"]
    found, teachers = record["answer"], []
    print(
        f"{record['stopped']} at {record['labels']} labels, in {perf_counter() - began:.0f} s",
        *found["notes"],
    )
    for conformer, error in zip(found["conformers"], found["model_error"]["conformer_energies"], strict=True):
        teachers.append(
            Atoms(start.numbers, conformer["positions"], calculator=TBLite(verbosity=0, accuracy=0.01))
        )
        BFGS(teachers[-1], logfile=None).run(3e-4, 1000)
        energy = teachers[-1].get_potential_energy() - teachers[0].get_potential_energy()
        print(
            f"  conformer at {1000 * conformer['energy']:.1f} ± {1000 * error:.1f} meV; "
            f"xTB has {1000 * energy:.1f}"
        )
    with tempfile.TemporaryDirectory() as folder:
        infrared = Infrared(teachers[0], name=folder, delta=0.003)
        infrared.run()
        frequencies, intensities = infrared.get_frequencies()[6:].real, KM_PER_MOLE * infrared.intensities[6:]
    errors = abs(found["frequencies"] - frequencies)
    stated = np.array(found["model_error"]["frequencies"])
    print(
        f"  frequencies: mean error {errors.mean():.1f} cm⁻¹, largest {errors.max():.1f}, "
        f"{np.mean(errors < 5):.0%} within 5"
    )
    print(f"  {np.mean(errors < 2 * stated):.0%} lie within two model errors")
    is_strong = intensities > intensities.max() / 5
    ratios = np.array(found["infrared_intensities"])[is_strong] / intensities[is_strong]
    print(
        "  strong bands over xTB's:",
        *(f"{a:.0f}: {b:.2f}" for a, b in zip(frequencies[is_strong], ratios, strict=True)),
    )


if __name__ == "__main__":
    main()
