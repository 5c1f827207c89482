"""Copying a file with a model's results added."""

from typing import Any

from symmforce.compute import Compute
from symmforce.data.formats import read_structures
from symmforce.data.formats.writing import check_extxyz_name, write_structures
from symmforce.data.reading import load_frames, molecule_named
from symmforce.files import FilePath
from symmforce.inference.evaluator import ase_results, evaluate_frames
from symmforce.inference.screening import with_dielectric
from symmforce.options.declaring import choose
from symmforce.options.dynamics import DielectricOptions
from symmforce.options.reading import DataOptions
from symmforce.potential import load
from symmforce.runs.outputs import claim

FRAME_RESULTS = "energy", "stress", "dipole", "screened_dipole"
ATOM_RESULTS = (
    "forces",
    "energies",
    "uncertainty",
    "charges",
    "born_effective_charges",
    "screened_born_effective_charges",
)


def predict(
    model: FilePath, data: FilePath, output: FilePath, overwrite: bool = False, **options: Any
) -> int:
    """Write the file's frames with the results in eV and Å, and return how many there are."""
    check_extxyz_name(output)
    with claim([output], [model], overwrite):
        potential = with_dielectric(load(model), choose(DielectricOptions, options).dielectric_constant)
        compute = Compute.choose(**options)
        reading = choose(DataOptions, options)
        molecule = molecule_named(data)
        frames = load_frames(molecule or data, reading)
        # These keep the file's own keys and units.
        originals = [molecule] if molecule else read_structures(data, reading)
        potential.check_states((frame.location, frame.atoms) for frame in frames)
        evaluated = evaluate_frames(potential, compute, frames, lambda _: True)
        for frame, atoms, outputs in zip(frames, originals, evaluated, strict=True):
            results = ase_results(outputs, frame.atoms, potential)
            atoms.info |= {f"symmforce_{name}": results[name] for name in FRAME_RESULTS if name in results}
            atoms.arrays |= {f"symmforce_{name}": results[name] for name in ATOM_RESULTS if name in results}
        write_structures(output, originals)
    return len(originals)
