"""VASP's XDATCAR, frame by frame. ASE's reader holds the whole file, and fails where two numbers touch."""

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np
from ase import Atoms

from symmforce.data.formats.species import NUMBERS, element_of_label, species_of_types
from symmforce.data.formats.text import CutOffError, NumberedLine, numbered_lines, open_text, parse_reals
from symmforce.errors import InputError
from symmforce.limits import MAX_ATOMS
from symmforce.options.reading import ReadOptions

_FRAME = re.compile(r"\s*(Direct|Cartesian)\s+[ck]onfig", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d*\.\d+(?:[eE][-+]\d\d)?")


def read_xdatcar(path: str, options: ReadOptions) -> Iterator[Atoms]:
    """A run whose cell changes has the header before each frame."""
    with open_text(path) as stream:
        lines = numbered_lines(stream, path)
        header: list[NumberedLine] = []
        template, frames = None, 0
        for number, line in lines:
            if not (start := _FRAME.match(line)):
                header = [*header[-20:], (number, line)] if line.strip() else header
                continue
            if header or template is None:
                template, header = _template(header, options, f"{path}, line {number}"), []
            rows = list(islice(lines, len(template)))
            frames += 1
            table = [_NUMBER.findall(row)[:3] for _, row in rows]
            if len(rows) < len(template) or len(table[-1]) < 3:
                raise CutOffError(f"{path}, frame {frames}: the file is cut off")
            for (place, _), words in zip(rows, table, strict=True):
                if len(words) < 3:
                    raise InputError(f"{path}, line {place}: expected three coordinates")
            coordinates = np.array(table, float)
            is_direct = start[1].lower() == "direct"
            yield Atoms(template, positions=coordinates @ template.cell.array if is_direct else coordinates)
        if header:
            raise CutOffError(f"{path}, frame {frames + 1}: the file is cut off")


def _template(header: list[NumberedLine], options: ReadOptions, location: str) -> Atoms:
    """The atoms and the cell. VASP 4 leaves out the line of the elements."""
    lines = [line for _, line in header]
    try:
        counts = np.array(lines.pop().split(), int)
        labels = lines.pop().split() if lines[-1].strip()[0].isalpha() else []
        (scale,), *vectors = (parse_reals(re.sub(r"(?<=\d)-", " -", line)) for line in lines[-4:])
        cell = np.array(vectors).reshape(3, 3)
        numbers = [element_of_label(label) for label in labels]
        if len(numbers) not in (0, len(counts)) or counts.min() < 0 or not 0 < counts.sum() <= MAX_ATOMS:
            raise ValueError(counts)
    except (ValueError, IndexError, OverflowError):
        raise InputError(f"{location}: the lines before it are no scale, cell, elements and counts") from None
    if not numbers:
        numbers = NUMBERS[species_of_types(np.arange(len(counts)), options.elements, location)].tolist()
    if scale < 0:  # It is the volume.
        scale = (-scale / abs(np.linalg.det(cell))) ** (1 / 3)
    return Atoms(np.repeat(numbers, counts), cell=scale * cell, pbc=True)
