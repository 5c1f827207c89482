"""Copying a file with a model's results added."""

from typing import Any

from symmforce.compute import Compute
from symmforce.data.formats import read_structures
from symmforce.data.formats.writing import check_extxyz_name, write_structures
from symmforce.data.reading import load_frames
from symmforce.files import FilePath, claimed
from symmforce.inference.evaluator import ase_results, evaluate_frames
from symmforce.options import DataOptions, choose
from symmforce.potential import load

FRAME_RESULTS = "energy", "stress", "dipole"
ATOM_RESULTS = "forces", "energies", "uncertainty", "charges", "born_effective_charges"


def predict(
    model: FilePath, data: FilePath, output: FilePath, overwrite: bool = False, **options: Any
) -> int:
    """Write the file's frames with the results in eV and Å, and return how many there are."""
    check_extxyz_name(output)
    with claimed(output, overwrite):
        potential = load(model)
        compute = Compute.choose(**options)
        reading = choose(DataOptions, options)
        frames = load_frames(data, reading)
        originals = read_structures(data, reading)  # These keep the file's own keys and units.
        potential.check_states((frame.location, frame.atoms) for frame in frames)
        evaluated = evaluate_frames(potential, compute, frames, lambda _: True)
        for frame, atoms, outputs in zip(frames, originals, evaluated, strict=True):
            results = ase_results(outputs, frame.atoms)
            atoms.info |= {f"symmforce_{name}": results[name] for name in FRAME_RESULTS if name in results}
            atoms.arrays |= {f"symmforce_{name}": results[name] for name in ATOM_RESULTS if name in results}
        write_structures(output, originals)
    return len(originals)
