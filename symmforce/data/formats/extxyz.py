"""A strict reader of extended XYZ.

ASE's reader silently misreads several common spellings (a blank line between frames, `lattice=`, an empty
string, an undeclared column). This one reads them, or names the line that it cannot read.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.data.formats.extxyz_columns import (
    PLAIN_XYZ,
    Column,
    parse_in_bulk,
    parse_logical,
    parse_properties,
    parse_word_by_word,
)
from symmforce.data.formats.extxyz_comment import parse_comment_line
from symmforce.data.formats.species import NUMBERS, set_species, species_of_numbers
from symmforce.data.formats.text import (
    CutOffError,
    NumberedLine,
    excerpt,
    numbered_lines,
    open_text,
    parse_reals,
)
from symmforce.errors import InputError
from symmforce.limits import MAX_ATOMS

_LINES_AT_ONCE = 8192  # bounds the text held in memory, however large a frame is or claims to be


def read_extxyz(path: str, elements: str | None = None) -> Iterator[Atoms]:
    """Every frame, with each field under its own key in `info` or `arrays`."""
    last, count = None, 0  # A frame is held back, since its cell may follow it.
    with open_text(path) as stream:
        lines = numbered_lines(stream, path)
        for number, line in lines:
            text = line.lstrip("\ufeff").strip()  # joined files keep their byte order marks
            if not text:
                continue
            if last is not None and re.match(r"VEC[123]\s", text):
                _set_cell_vector(last, text, f"{path}, line {number}")
                continue
            if not text.isdecimal():
                hint = "" if last is None else f"; is frame {count}'s count of {len(last)} too low?"
                raise InputError(
                    f"{path}, line {number}: expected an atom count, found {excerpt(text)}{hint}"
                )
            if float(text) > MAX_ATOMS:
                raise InputError(
                    f"{path}, line {number}: {excerpt(text)} atoms are above the limit of {MAX_ATOMS:,}"
                )
            if last is not None:
                yield last
            count += 1
            last = _read_frame(lines, int(float(text)), path, count, elements)
    if last is not None:
        yield last


def _read_frame(
    lines: Iterator[NumberedLine], count: int, path: str, frame: int, elements: str | None
) -> Atoms:
    number, comment = next(lines, (0, ""))
    if not comment.endswith("\n") and count:
        raise _cut_off(path, frame, 0, count)
    try:
        info = parse_comment_line(comment)
        declaration = _pop(info, "properties")
        # For a frame of no atoms, ASE declares the symbols as real numbers.
        columns = parse_properties(PLAIN_XYZ if declaration is None or count == 0 else str(declaration))
        cell, pbc = _pop_cell(info)
    except ValueError as error:
        raise InputError(f"{path}, frame {frame}, line {number}: {error}") from None

    blocks = []
    for start in range(0, max(count, 1), _LINES_AT_ONCE):
        wanted = min(_LINES_AT_ONCE, count - start)
        rows = list(islice(lines, wanted))
        try:
            blocks.append(parse_in_bulk([line for _, line in rows], columns))
        except ValueError:
            _check_widths(rows, columns, declaration is not None, path, frame, start, count)
            blocks.append(parse_word_by_word(rows, columns, path))
        if len(rows) < wanted:
            raise _cut_off(path, frame, start + len(rows), count)
    arrays = {}
    for column, *pieces in zip(columns, *blocks, strict=True):
        table = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
        arrays[column.name] = table[:, 0] if column.width == 1 else table

    species = arrays.pop("species", None)
    if species is not None and (species < 0).any():
        location, is_of_lammps = f"{path}, frame {frame}", "Timestep:" in comment
        if (species > 0).any():
            raise InputError(f"{location}: mixes numbers with the symbols of elements")
        species = species_of_numbers(-species, elements, is_of_lammps, location)
    if (
        species is not None
        and "numbers" in arrays
        and (differs := NUMBERS[species] != arrays["numbers"]).any()
    ):
        line = number + 1 + int(np.argmax(differs))
        raise InputError(f"{path}, line {line}: the symbol and the atomic number name different elements")
    atoms = Atoms(cell=cell, pbc=pbc, info=info)
    atoms.arrays.update(arrays)  # the constructor would copy and check them again
    if species is not None:
        set_species(atoms, species)
    return atoms


def _cut_off(path: str, frame: int, found: int, count: int) -> InputError:
    return CutOffError(
        f"{path}, frame {frame}: the file is cut off; the frame has {found} of its {count} atoms"
    )


def _check_widths(
    rows: list[NumberedLine],
    columns: tuple[Column, ...],
    declared: bool,
    path: str,
    frame: int,
    start: int,
    count: int,
) -> None:
    expected = sum(column.width for column in columns)
    for atom, (number, line) in enumerate(rows, start):
        found = len(line.split())
        if found == expected:
            continue
        if found < expected and not line.endswith("\n"):
            raise _cut_off(path, frame, atom, count)
        if found == 0 or line.strip().isdecimal():
            cause = f"frame {frame} ends here, with {atom} of its {count} atoms"
        elif declared:
            cause = f"{found} columns where Properties declares {expected}"
        else:
            cause = f"{found} columns where plain XYZ has 4; name them with Properties= on the comment line"
        raise InputError(f"{path}, line {number}: {cause}")


def _pop(info: dict[str, Any], name: str) -> Any:
    """Remove and return the field `name`, written in any case."""
    values = [info.pop(key) for key in list(info) if key.lower() == name]
    if any(not np.array_equal(value, values[0]) for value in values[1:]):
        raise ValueError(f"{name} is given twice, with different values")
    return values[0] if values else None


def _pop_cell(info: dict[str, Any]) -> tuple[np.ndarray | None, list[bool]]:
    lattice, pbc = _pop(info, "lattice"), _pop(info, "pbc")
    if pbc is None:
        periodic = [lattice is not None] * 3
    else:
        words = re.findall(r"[\w.]+", pbc) if isinstance(pbc, str) else np.ravel(pbc).tolist()
        try:
            periodic = [parse_logical(str(word)) for word in words]
        except ValueError:
            periodic = []
        if len(periodic) not in (1, 3):
            raise ValueError(f'pbc={excerpt(pbc)} should be three of T or F, as in pbc="T T F"')
        periodic *= 3 // len(periodic)

    if lattice is None:
        if any(periodic):
            raise ValueError("pbc says that the frame is periodic, but its Lattice is missing")
        for key, value in info.items():
            # Reading on would turn a crystal into a molecule.
            if pbc is None and re.match(r"(lattice|(unit_?)?cell|box)(_vectors)?\b", key.lower()):
                raise ValueError(f'{excerpt(f"{key}={value}")} is not read as a cell; write Lattice="..."')
        return None, periodic
    try:
        cell = np.array(parse_reals(lattice) if isinstance(lattice, str) else lattice, float).reshape(3, 3)
    except (ValueError, TypeError):
        raise ValueError(f"Lattice={excerpt(lattice)} should be nine numbers in quotation marks") from None
    return cell, periodic


def _set_cell_vector(atoms: Atoms, text: str, location: str) -> None:
    """ADF, and ASE on request, put the cell after the atoms, as `VEC1 x y z`."""
    axis = int(text[3]) - 1
    try:
        x, y, z = parse_reals(text[4:])
    except ValueError:
        raise InputError(f"{location}: expected three numbers after {text[:4]}") from None
    atoms.cell[axis] = x, y, z
    atoms.pbc[axis] = True
