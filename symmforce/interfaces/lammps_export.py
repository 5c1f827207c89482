"""The file that LAMMPS loads: a pickle of one call, `pair_style(model's bytes, settings)`."""

import os
import pickle
from typing import Any

from ase.data import atomic_masses

from symmforce import storage
from symmforce.backends.weights import is_fused
from symmforce.errors import InputError
from symmforce.files import FilePath, replacing
from symmforce.interfaces.lammps import pair_style
from symmforce.options.compute import ExportOptions
from symmforce.options.declaring import choose, refuse_unknown
from symmforce.potential import load
from symmforce.runs.outputs import claim
from symmforce.storage.models import describe


def export(model: FilePath, output: FilePath, overwrite: bool = False, **options: Any) -> str:
    """Write the file for LAMMPS, and return the lines of input that use it."""
    refuse_unknown(options, [ExportOptions])
    settings = choose(ExportOptions, options)
    loaded = load(model)
    name = _quoted(output)
    if loaded.charges:
        raise InputError(
            f"{model}: has charges, which LAMMPS cannot run exactly: they depend on every atom, and its "
            "mliap interface gives a model only the neighbours on one rank; use `symmforce md` or ASE"
        )
    if not is_fused(loaded):
        raise InputError(f"{model}: has a stage that LAMMPS cannot run")
    with claim([output], [model], overwrite), replacing(output) as temporary:
        contents = storage.serialize("model", loaded.state_dict(), describe(loaded))
        temporary.write_bytes(pickle.dumps(_Call(contents, vars(settings)), protocol=4))
    lines = ["units metal", "newton on", "# ... read_data, with the atom types in this order, then:"]
    for kind, (symbol, number) in enumerate(zip(loaded.elements, loaded.numbers, strict=True), 1):
        lines.append(f"mass {kind} {atomic_masses[number]:g}  # {symbol}")
    return "\n".join(
        [*lines, f"pair_style mliap unified {name} 0", "pair_coeff * * " + " ".join(loaded.elements)]
    )


def _quoted(path: FilePath) -> str:
    """The name as one word of LAMMPS's input, in which $, # and & then mean nothing."""
    name = os.fspath(path)
    if (
        name.endswith((".pt", ".pth"))
        or name == "EXISTS"
        or '"' in name
        or not (name.isprintable() and name.isascii())
    ):
        raise InputError(f"{name}: LAMMPS would misread this name; choose a plain one, like model.lammps")
    return name if all(letter.isalnum() or letter in "._-/+" for letter in name) else f'"{name}"'


class _Call:
    """Unpickling this calls `pair_style` with the arguments."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __reduce__(self) -> tuple:
        return pair_style, self.arguments
