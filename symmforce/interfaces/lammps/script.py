"""The lines of LAMMPS's input that use an exported model."""

import os
from pathlib import Path

from ase.data import atomic_masses

from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.inference.guard import limit_of_data
from symmforce.potential import Potential
from symmforce.training.twin_file import Twin

PLUGIN = "symmforceplugin.so"


def input_lines(model: Potential, library: FilePath, twin: Twin | None = None) -> str:
    lines = [f"plugin load ./{PLUGIN}", "units metal", *["atom_style charge"] * bool(model.charges)]
    lines.append("# ... read_data, with the atom types in this order, then:")
    known = twin.model if twin else model
    for kind, (symbol, number) in enumerate(zip(known.elements, known.numbers, strict=True), 1):
        lines.append(f"mass {kind} {atomic_masses[number]:g}  # {symbol}")
    if twin:
        lines += _respa_lines(library, twin)
    else:
        lines += [f"pair_style symmforce {_quoted(library)}", "pair_coeff * * " + " ".join(model.elements)]
    lines += ["kspace_style pppm 1e-5"] * bool(model.charges)
    if limit := limit_of_data(model):
        lines.append(
            f"# An atom with an uncertainty above {limit:.3g} eV/Angstrom is outside the model's data."
        )
    return "\n".join(lines)


def library_of_twin(library: FilePath) -> Path:
    """Return model.twin.so for model.so."""
    return Path(library).with_suffix(".twin" + Path(library).suffix)


def _respa_lines(library: FilePath, twin: Twin) -> list[str]:
    """The inner level has the twin, and the outer one the model less the twin."""
    whole, small = _quoted(library), _quoted(library_of_twin(library))
    return [
        f"pair_style hybrid/scaled 1 symmforce {whole} -1 symmforce {small} 1 symmforce {small}",
        *(f"pair_coeff * * symmforce {number} " + " ".join(twin.model.elements) for number in (1, 2, 3)),
        f"run_style respa 2 {twin.trial.inner_steps} hybrid 2 2 1",
        f"timestep {twin.trial.inner_steps * twin.trial.timestep / 1000:g}  # of an outer step",
    ]


def _quoted(path: FilePath) -> str:
    """The name as one word of LAMMPS's input, in which $, # and & then mean nothing."""
    name = os.fspath(path)
    if '"' in name or not (name.isprintable() and name.isascii()):
        raise InputError(f"{name}: LAMMPS would misread this name; choose a plain one, like model.so")
    return name if all(letter.isalnum() or letter in "._-/+" for letter in name) else f'"{name}"'
