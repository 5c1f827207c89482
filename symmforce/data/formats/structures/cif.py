"""CIF, through gemmi, which knows every setting of the space groups."""

import re
from collections.abc import Iterator
from typing import Any

import gemmi
import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from symmforce.data.formats.species import NUMBERS, set_species, species_of_label
from symmforce.data.formats.structures.occupancy import FULL, Site, ordered_supercell
from symmforce.data.formats.structures.pdb import frames_of
from symmforce.data.formats.text import read_text
from symmforce.data.geometry import check_structure
from symmforce.errors import InputError
from symmforce.options.reading import ReadOptions

SAME_PLACE = 0.05  # Å


def read_cif(path: str, options: ReadOptions) -> Iterator[Atoms]:
    """One frame for each block that has atoms."""
    try:
        blocks = gemmi.cif.read_string(read_text(path))
        for block in blocks:
            location = path if len(blocks) == 1 else f"{path}, block {block.name}"
            if block.find_values("_atom_site.Cartn_x"):
                yield from frames_of(gemmi.make_structure_from_block(block), location)
            elif block.find_values("_atom_site_label") or block.find_values("_atom_site_type_symbol"):
                yield _crystal(block, options, location)
    except InputError:
        raise
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"{path}: is no valid CIF: {re.sub(r'^(data|string):', 'line ', str(error))}"
        ) from error


def _crystal(block: Any, options: ReadOptions, location: str) -> Atoms:
    small = gemmi.make_small_structure_from_block(block)
    cell = np.array(small.cell.orth.mat.tolist()).T
    if not small.cell.is_crystal():
        raise InputError(f"{location}: lacks the lengths and angles of its cell")
    check_structure(Atoms(cell=cell, pbc=True), location)
    sites = _expanded(_listed_sites(block, cell, location), _operations(small, location), cell)
    _refuse_missing_elements(block, sites, location)
    partial = [site for site in sites if sum(site.shares.values()) < FULL or len(site.shares) > 1]
    if partial and options.draw_occupancies is None:
        advice = "--draw-occupancies SEED draws an ordered supercell"
        raise InputError(f"{location}: the site {partial[0].label} is partly occupied; {advice}")
    if partial:
        return ordered_supercell(sites, cell, options.draw_occupancies or 0, location)
    atoms = Atoms(scaled_positions=[site.fractions for site in sites], cell=cell, pbc=True)
    set_species(atoms, [next(iter(site.shares)) for site in sites])
    return atoms


def _listed_sites(block: Any, cell: np.ndarray, location: str) -> list[Site]:
    def column(name: str) -> list[str]:
        return list(block.find_values(f"_atom_site_{name}"))

    def numbers(name: str) -> np.ndarray:
        return np.array([gemmi.cif.as_number(value) for value in column(name)])

    labels = [gemmi.cif.as_string(label) for label in column("label") or column("type_symbol")]
    kinds = [gemmi.cif.as_string(kind) for kind in column("type_symbol")] or [""] * len(labels)
    formula = _formula_elements(block)
    fractions = np.transpose([numbers(f"fract_{axis}") for axis in "xyz"])
    if not len(fractions):
        fractions = np.transpose([numbers(f"Cartn_{axis}") for axis in "xyz"]) @ np.linalg.inv(cell)
    if fractions.shape != (len(labels), 3) or not np.isfinite(fractions).all():
        raise InputError(f"{location}: a site lacks its coordinates")
    if np.nansum(numbers("attached_hydrogens")):
        raise InputError(f"{location}: counts hydrogens that it gives no positions for; add them first")
    occupancies = np.nan_to_num(numbers("occupancy"), nan=1) if column("occupancy") else np.ones(len(labels))
    sites = []
    for label, kind, place, occupancy in zip(labels, kinds, fractions, occupancies, strict=True):
        try:
            if occupancy > 0:
                species = species_of_label(kind) if kind else _species_of_site(label, labels, formula)
                sites.append(Site(label, place, {species: occupancy}))
        except ValueError as error:
            raise InputError(f"{location}: at the site {label}, {error}") from None
    if not sites:
        raise InputError(f"{location}: has no occupied site")
    return sites


def _formula_elements(block: Any) -> list[str]:
    formula = gemmi.cif.as_string(block.find_value("_chemical_formula_sum") or "?")
    symbols = ("H" if symbol == "D" else symbol for symbol in re.findall(r"[A-Z][a-z]?", formula))
    return [symbol for symbol in symbols if symbol in chemical_symbols[1:]]


def _species_of_site(label: str, labels: list[str], formula: list[str]) -> int:
    """Return the species of a site that has only a label. The formula decides between its readings.

    Mineralogists call the oxygen of water Wat, and HO2 is usually the hydrogen on O2.
    """
    if label.lower().startswith("wat"):
        return species_of_label("O")
    species = species_of_label(label)
    symbol, initial = chemical_symbols[NUMBERS[species]], label[0].upper()
    is_spelled_otherwise = label[:2].isupper() and any(other.startswith(symbol) for other in labels)
    if symbol in formula and not (is_spelled_otherwise and initial in formula):
        return species
    if initial in formula:
        return species_of_label(initial)
    if formula:
        raise ValueError(f"its label means {symbol}, which the formula lacks; add _atom_site_type_symbol")
    lone_letters = {other[0].upper() for other in labels if other and not other[1:2].isalpha()}
    if len(symbol) > 1 and label[1].isupper() and (label[1] if initial == "H" else initial) in lone_letters:
        raise ValueError(f"its label may mean {symbol} or {initial}; add _atom_site_type_symbol")
    return species


def _operations(small: Any, location: str) -> list[Any]:
    """Return those that the file lists, or else those of its Hall symbol, its group's name or its number."""
    if small.symops:
        return [gemmi.Op(triplet) for triplet in small.symops]
    if small.spacegroup_hall:
        return list(gemmi.symops_from_hall(small.spacegroup_hall))
    # The ICSD writes the first origin as S, and the second as Z.
    name = re.sub(r" Z$", " :2", re.sub(r" S$", " :1", small.spacegroup_hm.strip()))
    if not name and not small.spacegroup_number:
        return [gemmi.Op()]
    name = name or gemmi.find_spacegroup_by_number(small.spacegroup_number).hm
    group = gemmi.find_spacegroup_by_name(name, small.cell.alpha, small.cell.gamma)
    if group is None:
        raise InputError(f"{location}: lists no symmetry operations, and its space group {name!r} is unknown")
    if group.ext in ("1", "2") and ":" not in name:
        advice = f"write '{group.hm} :1' or '{group.hm} :2', or list the operations"
        raise InputError(
            f"{location}: the space group {group.hm} has two origins, and it names neither; {advice}"
        )
    return list(group.operations())


def _expanded(listed: list[Site], operations: list[Any], cell: np.ndarray) -> list[Site]:
    """All sites of the cell. Those that coincide become one, with the shares of all their species."""
    seitz = np.array([operation.float_seitz() for operation in operations])
    sites: list[Site] = []
    places = np.zeros((0, 3))
    for site in listed:
        for image in (seitz[:, :3, :3] @ site.fractions + seitz[:, :3, 3]) % 1:
            gaps = np.linalg.norm(((places - image + 0.5) % 1 - 0.5) @ cell, axis=1)
            if len(same := np.flatnonzero(gaps < SAME_PLACE)):
                sites[same[0]].shares.update(site.shares)
            else:
                sites.append(Site(site.label, image, dict(site.shares)))
                places = np.vstack([places, image])
    return sites


def _refuse_missing_elements(block: Any, sites: list[Site], location: str) -> None:
    """X-rays often miss hydrogen, which the formula then shows."""
    present = {chemical_symbols[NUMBERS[species]] for site in sites for species in site.shares}
    for symbol in _formula_elements(block):
        if symbol not in present:
            raise InputError(
                f"{location}: its formula has {symbol}, but none of its sites has; add those atoms first"
            )
