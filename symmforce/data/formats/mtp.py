"""The `.cfg` files of MLIP's moment tensor potentials."""

from dataclasses import dataclass, field

import numpy as np
from ase import Atoms

from symmforce.data.formats.species import set_species, species_of_types
from symmforce.data.formats.text import excerpt, numbered_lines, open_text, parse_real
from symmforce.errors import InputError
from symmforce.options.reading import ReadOptions

# The first version of MLIP wrote Stress for what is now PlusStress. Either is the virial, in eV.
_KEYWORDS = {name: name for name in ("size", "supercell", "atomdata", "energy")}
_KEYWORDS |= {"plusstress": "virial", "stress": "virial"}
_VOIGT = "xx", "yy", "zz", "yz", "xz", "xy"


@dataclass
class _Section:
    """The rows of numbers under a keyword, and the names of their columns if it gives any."""

    columns: list[str]
    rows: list[list[float]] = field(default_factory=list)

    def take(self, *names: str) -> np.ndarray:
        if missing := [name for name in names if name not in self.columns]:
            raise ValueError(f"the frame has no column {missing[0]}")
        table = np.reshape(self.rows, (-1, len(self.columns)))
        return table[:, [self.columns.index(name) for name in names]]


def read_mtp(path: str, options: ReadOptions) -> list[Atoms]:
    frames: list[Atoms] = []
    sections: dict[str, _Section] | None = None
    with open_text(path) as stream:
        for number, line in numbered_lines(stream, path):
            words = line.lstrip("\ufeff").lower().replace(":", " ").split()
            if not words or words[0] == "feature" or words[0].startswith("#"):
                continue
            location = f"{path}, frame {len(frames) + 1}, line {number}"
            try:
                if sections is None:
                    if words != ["begin_cfg"]:
                        raise ValueError(f"expected BEGIN_CFG, found {excerpt(line)}")
                    sections = {}
                elif words == ["end_cfg"]:
                    atoms, types = _frame(sections)
                    set_species(atoms, species_of_types(types, options.elements, path))
                    frames.append(atoms)
                    sections = None
                elif line.endswith("\n"):
                    _add_line(sections, words)
            except InputError:
                raise
            except ValueError as error:
                raise InputError(f"{location}: {error}") from None
    if sections is not None:
        raise InputError(f"{path}, frame {len(frames) + 1}: the file is cut off; the frame has no END_CFG")
    return frames


def _add_line(sections: dict[str, _Section], words: list[str]) -> None:
    if name := _KEYWORDS.get(words[0]):
        if name in sections:
            raise ValueError(f"a second {words[0]} in one frame")
        has_columns = name in ("atomdata", "virial")
        sections[name] = _Section(words[1:] if has_columns else [])
        words = [] if has_columns else words[1:]
    if not words:
        return
    if not sections or words[0] == "begin_cfg":
        raise ValueError(f"{excerpt(words[0])} is out of place")
    section = next(reversed(sections.values()))
    section.rows.append([parse_real(word) for word in words])
    if section.columns and len(words) != len(section.columns):
        raise ValueError(f"{len(words)} values, where the heading names {len(section.columns)}")


def _frame(sections: dict[str, _Section]) -> tuple[Atoms, np.ndarray]:
    """The structure without its elements, and the type of each atom."""
    table = sections.get("atomdata")
    if table is None or "size" not in sections or sections["size"].rows != [[len(table.rows)]]:
        raise ValueError("Size is not the number of rows of AtomData")
    vectors = sections["supercell"].rows if "supercell" in sections else []
    if len(vectors) > 3 or any(len(vector) != 3 for vector in vectors):
        raise ValueError("Supercell should be up to three rows of three numbers")
    cell = np.array(vectors + [[0.0] * 3] * (3 - len(vectors)))
    if "direct_x" in table.columns:
        positions = table.take("direct_x", "direct_y", "direct_z") @ cell
    else:
        positions = table.take("cartes_x", "cartes_y", "cartes_z")
    atoms = Atoms(positions=positions, cell=cell, pbc=np.arange(3) < len(vectors))
    if "fx" in table.columns:
        atoms.arrays["forces"] = table.take("fx", "fy", "fz")
    if "energy" in sections:
        if [len(row) for row in sections["energy"].rows] != [1]:
            raise ValueError("Energy should be one number")
        atoms.info["energy"] = sections["energy"].rows[0][0]
    # Zeros stand in for a virial that was not computed.
    if "virial" in sections and np.any(sections["virial"].rows):
        atoms.info["virial"] = sections["virial"].take(*_VOIGT).ravel()
    types = table.take("type").ravel()
    if not all(kind.is_integer() for kind in types.tolist()):
        raise ValueError("a type is not a whole number")
    return atoms, types.astype(int)
