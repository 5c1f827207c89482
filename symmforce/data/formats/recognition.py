"""Telling a file's format, by its content where that is possible."""

import re
from contextlib import suppress
from pathlib import Path

from ase.io.formats import UnknownFileTypeError, filetype, get_compression, ioformats

from symmforce.data.formats.text import open_text
from symmforce.errors import InputError

_HEAD = 100_000  # characters; a batch script may print much before the program starts
_STRUCTURE_HEAD = 5000
_VECTOR = r"([ \t]*+[\d.eE+-]++){3}[ \t]*+([!#].*)?\n"
_ATOM_COUNT = r"\s*\d+[ \t]*\n"

# The formats that have readers of our own, under ASE's names where it has any.
_SIGNATURES = {
    "vasp-out": r"^[ \t]*POTCAR:[ \t]",
    "vasp-xml": r"<modeling>",
    "espresso-out": r"^[ \t]*Program[ \t]+PWSCF",
    "cp2k-out": r"^[ \t]*(CP2K|DBCSR)\|",
    "gaussian-out": r"^[ \t]*(Entering[ \t]+Gaussian[ \t]+System|Gaussian \d\d: )",
    "orca-output": r"^[ \t]*\*\s+O\s+R\s+C\s+A\s+\*",
    "castep-castep": r"^[ \t]*\|.*\sCASTEP\s+version",
    "aims-output": r"^[ \t]*(Invoking FHI-aims|FHI-aims version)",
    "vasp-ml-ab": r"^[ \t]*The[ \t]+number[ \t]+of[ \t]+configurations\s",
    "mtp": r"^[ \t]*BEGIN_CFG",
    "lammps-dump-text": r"^ITEM: TIMESTEP",
    "vasp-xdatcar": r"^[ \t]*Direct[ \t]+configuration=",
}
# Files of structures, which a folder of outputs may hold too. Their names need not tell their format.
_STRUCTURE_SIGNATURES = {
    "lammps-data": r"(?s)^[ \t]*\d+[ \t]+atoms\b.*\b(xlo xhi|avec)\b",
    "sdf": r"\A(.*\n){3}.*V[23]000[ \t]*$",
    "cif": r"(?si)^data_.*^\s*_(cell_length_a|atom_site)",
    "proteindatabank": r"^(ATOM  |HETATM).{24}[ \d-]{4}\.\d",
    "vasp": rf"\A.*\n[ \t]*-?[\d.]+.*\n{3 * _VECTOR}(.*\n){{1,3}}[ \t]*(?i:dir|cart)",
}
_STRUCTURE_SUFFIXES = {
    ".cif": "cif",
    ".mol": "sdf",
    ".sd": "sdf",
    ".sdf": "sdf",
    ".gjf": "gaussian-in",
    ".com": "gaussian-in",
}
# ASE would take some of these for another format, because of their names.
_NOT_READ = {
    "an HDF5 file": r"\A.HDF\n",
    "a single NumPy array (for DeePMD's data, name the folder)": r"\A.NUMPY",
    "a zip archive or a spreadsheet": r"\APK\x03\x04",
    "a SymmForce model or another safetensors file": r'(?s)\A.{1,4}\0\0\0\0\{"',
    "Gaussian's formatted checkpoint (name the log)": r"^Number of atoms {20,}I ",
    "VASP's OSZICAR or screen output (name OUTCAR or vasprun.xml)": r"^ +N +E +dE +d eps",
    "Quantum ESPRESSO's XML (name the output of pw.x)": r"<qes:espresso",
    "the output of a Quantum ESPRESSO program other than pw.x": r"^ +Program [\w.-]+ v\.\S+.* starts on",
    "ORCA's .engrad file (name the output)": r"^# The current total energy in Eh",
    "the log of LAMMPS": r"\ALAMMPS \(\d",
    "the output of ABACUS": r"^ +(WELCOME TO )?ABACUS\b",
    "the output of SIESTA": r"\* +WELCOME TO SIESTA +\*",
    "the output of Q-Chem": r"Welcome to Q-Chem",
    "the output of Psi4": r"Psi4: An Open-Source",
    "the output of Molpro": r"PROGRAM SYSTEM MOLPRO",
    "the output of xtb": r"\| +x T B +\|",
    "the output of DFTB+": r"^\| +DFTB\+ ",
}


def recognised_format(path: str) -> str | None:
    """The format, if it is one that has a reader of our own."""
    return _own_format(path, _head(path))


def format_of(path: str) -> str:
    """The name of one of our formats or of ASE's."""
    head = _head(path)
    if own := _own_format(path, head):
        return own
    if not head.strip():
        return "extxyz"
    for description, pattern in _NOT_READ.items():
        if re.search(pattern, head, re.MULTILINE):
            raise InputError(f"{path}: is {description}; SymmForce does not read this format")
    if by_suffix := _STRUCTURE_SUFFIXES.get(Path(get_compression(path)[0]).suffix.lower()):
        return by_suffix
    for name, pattern in _STRUCTURE_SIGNATURES.items():
        if re.search(pattern, head[:_STRUCTURE_HEAD], re.MULTILINE):
            return name
    with suppress(UnknownFileTypeError, OSError, EOFError):
        # ASE takes a relative name that starts with "mysql" or "postgres" for a server.
        guess = filetype(str(Path(path).absolute()))
        # It also takes any .out or .log for the output of one particular program.
        if guess in ioformats and (guess not in _SIGNATURES or guess.startswith(("vasp", "castep"))):
            return guess
    if re.match(_ATOM_COUNT, head):
        return "extxyz"
    raise InputError(
        f"{path}: not extxyz, input.data, the output of a known program, or any format that ASE recognises"
    )


def _head(path: str) -> str:
    with open_text(path) as stream:
        return stream.read(_HEAD)


def _own_format(path: str, head: str) -> str | None:
    suffix = Path(get_compression(path)[0]).suffix.lower()
    if suffix in (".xyz", ".extxyz") or re.match(_ATOM_COUNT + r".*(properties|lattice)\s*=", head, re.I):
        return "extxyz"
    if suffix == ".npz":
        return "npz"
    if re.match(r"(?:\s*+#.*+)*+\s*+begin\b.*\s+(comment|lattice|atom|energy|charge|c|#)\s", head, re.I):
        return "runnerdata"
    if "\0" in head[:1000]:  # An archive or a database may hold the text of an output.
        return None
    # One program's output may quote another's, so the first signature counts.
    matches = {name: re.search(pattern, head, re.MULTILINE) for name, pattern in _SIGNATURES.items()}
    starts = {name: match.start() for name, match in matches.items() if match}
    return min(starts, key=starts.__getitem__, default=None)
