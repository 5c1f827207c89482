"""The lines of LAMMPS's input that use an exported model."""

import os

from ase.data import atomic_masses

from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.inference.guard import limit_of_data
from symmforce.potential import Potential

PLUGIN = "symmforceplugin.so"


def input_lines(model: Potential, library: FilePath) -> str:
    lines = [f"plugin load ./{PLUGIN}", "units metal", *["atom_style charge"] * bool(model.charges)]
    lines.append("# ... read_data, with the atom types in this order, then:")
    for kind, (symbol, number) in enumerate(zip(model.elements, model.numbers, strict=True), 1):
        lines.append(f"mass {kind} {atomic_masses[number]:g}  # {symbol}")
    lines += [f"pair_style symmforce {_quoted(library)}", "pair_coeff * * " + " ".join(model.elements)]
    lines += ["kspace_style pppm 1e-5"] * bool(model.charges)
    if limit := limit_of_data(model):
        lines.append(
            f"# An atom with an uncertainty above {limit:.3g} eV/Angstrom is outside the model's data."
        )
    return "\n".join(lines)


def _quoted(path: FilePath) -> str:
    """The name as one word of LAMMPS's input, in which $, # and & then mean nothing."""
    name = os.fspath(path)
    if '"' in name or not (name.isprintable() and name.isascii()):
        raise InputError(f"{name}: LAMMPS would misread this name; choose a plain one, like model.so")
    return name if all(letter.isalnum() or letter in "._-/+" for letter in name) else f'"{name}"'
