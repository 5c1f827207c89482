"""Liquids and solutions, which Packmol packs into a periodic cube."""

import logging
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import ase.io
import numpy as np
from ase import Atoms
from ase.data import covalent_radii, vdw_alvarez

from symmforce.data.bonds import is_metal
from symmforce.data.electrons import State, likely_state
from symmforce.data.formats.smiles import from_smiles
from symmforce.data.geometry import filled_directions, superposed, unboxed
from symmforce.data.neighbors import find_neighbors
from symmforce.dynamics.thermo import GRAMS_PER_CUBIC_CENTIMETRE
from symmforce.errors import InputError
from symmforce.limits import MAX_PACKED_ATOMS
from symmforce.options.building import BuildOptions

logger = logging.getLogger(__name__)

SPACING = 2.0  # Å. Packmol tries to keep the atoms of two molecules at least this far apart.
CONTACT = 0.82  # Larger atoms keep this share of their van der Waals radii, or less if they are crowded.
CLOSEST = 1.6  # Å. With any that are closer, the packing has failed.
FILLED_SHARE = 0.56  # Molecules fill about this share of a liquid with their van der Waals spheres.
MOST_FILLED = 1.0  # More than this cannot be packed.
LOOPS = 60  # of Packmol's
GRID = 0.25  # Å, on which a molecule's volume is counted
LONE_RADIUS = 1.8  # Å. A lone metal ion is far smaller than its atom, and so no sphere is larger than this.


class Component(NamedTuple):
    molecule: Atoms
    copies: int


def is_mixture(source: object) -> bool:
    """A colon in a SMILES lies within brackets or before an atom, so a count at the end tells."""
    is_text = isinstance(source, str) and not os.path.lexists(source)
    return is_text and bool(re.search(r":\s*-?[\d.]+\s*,?\s*$|,", str(source)))


def mixture_of(recipe: str) -> list[Component]:
    components = []
    for part in filter(None, map(str.strip, recipe.split(","))):
        smiles, _, count = map(str.strip, part.rpartition(":"))
        if not (count.isascii() and count.isdecimal() and int(count) and (molecule := from_smiles(smiles))):
            raise InputError(f"{part!r} must be a SMILES and a count above 0, as O:64")
        components.append(Component(molecule, int(count)))
    if (atoms := sum(len(each.molecule) * each.copies for each in components)) > MAX_PACKED_ATOMS:
        advice = "pack fewer, and repeat them with `md --repeat`"
        raise InputError(f"{atoms:,} atoms are past the limit of {MAX_PACKED_ATOMS:,}; {advice}")
    if not components:
        raise InputError("a mixture needs a SMILES and a count, as O:64")
    return components


def packed(solutes: Sequence[Atoms], components: Sequence[Component], options: BuildOptions) -> list[Atoms]:
    """Return the mixture, or one frame for each solute. Their one solvent leaves room for each."""
    solutes = _aligned(solutes)
    everything = [*(Component(atoms, 1) for atoms in solutes[:1]), *components]
    mass = sum(each.copies * each.molecule.get_masses().sum() for each in everything)
    filled = sum(each.copies * _volume_of(each.molecule) for each in everything)
    volume = mass / GRAMS_PER_CUBIC_CENTIMETRE / options.density if options.density else filled / FILLED_SHARE
    side, density = volume ** (1 / 3), mass / GRAMS_PER_CUBIC_CENTIMETRE / volume
    too_dense = InputError(f"these molecules cannot be packed at {density:.3g} g/cm³; give a lower --density")
    if filled > MOST_FILLED * volume:
        raise too_dense
    widest = max(each.molecule.get_all_distances().max() for each in everything)
    if widest + SPACING > side:
        raise InputError(
            f"a molecule of {widest:.1f} Å would touch its image in a cell of {side:.1f} Å; "
            "give more molecules"
        )
    for atoms in solutes:
        atoms.positions += side / 2
    pieces = [each.molecule for each in components for _ in range(each.copies)]
    solvent = _joined(pieces)
    contact = CONTACT * min(1, FILLED_SHARE * volume / filled) ** (1 / 3)
    solvent.positions = _packmol(solutes, components, side, contact, options.seed)
    frames = [_joined([atoms, solvent]) for atoms in solutes] or [solvent]
    for atoms, parts in zip(frames, [[each, *pieces] for each in solutes] or [pieces], strict=True):
        atoms.cell, atoms.pbc = [side] * 3, True
        _declare_state(atoms, parts)
        molecule = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        center, neighbor, _ = find_neighbors(atoms, CLOSEST)
        if (molecule[center] != molecule[neighbor]).any():
            raise too_dense
    if not options.density:
        logger.info("The density of %.3g g/cm³ is a guess; `md --pressure 0` lets it settle.", density)
    return frames


def _aligned(solutes: Sequence[Atoms]) -> list[Atoms]:
    """Return copies that lie on each other, around the origin."""
    if any(filled_directions(atoms).any() for atoms in solutes):
        raise InputError("a solvent goes around a molecule or a cluster, and this structure is periodic")
    if any(not np.array_equal(atoms.numbers, solutes[0].numbers) for atoms in solutes):
        raise InputError("structures that share a solvent must have the same atoms, in the same order")
    copies = [unboxed(atoms) for atoms in solutes]
    for atoms in copies:
        atoms.positions = superposed(atoms.positions, copies[0].positions - copies[0].positions.mean(0))
    return copies


def _joined(parts: Sequence[Atoms]) -> Atoms:
    atoms = Atoms(
        *(np.concatenate([part.arrays[name] for part in parts]) for name in ("numbers", "positions"))
    )
    if any("masses" in part.arrays for part in parts):
        atoms.set_masses(np.concatenate([part.get_masses() for part in parts]))
    return atoms


def _declare_state(atoms: Atoms, parts: Sequence[Atoms]) -> None:
    """The charges add up, and so do the unpaired electrons, unless they pair up in a molten metal."""
    states = [likely_state(part) for part in parts]
    unpaired = 0 if is_metal(atoms).all() else sum(each.multiplicity - 1 for each in states)
    total = State(sum(each.charge for each in states), 1 + unpaired)
    atoms.info |= {
        name: round(value) for name, value in total._asdict().items() if value != getattr(State(), name)
    }


def _radii_of(molecule: Atoms) -> np.ndarray:
    """Return the van der Waals radii. A metal's atoms touch at their far smaller covalent ones."""
    radii = np.where(
        is_metal(molecule), covalent_radii[molecule.numbers], vdw_alvarez.vdw_radii[molecule.numbers]
    )
    return np.fmin(radii, LONE_RADIUS)


def _radius_lines(molecule: Atoms, contact: float) -> list[str]:
    """Return the lines that give Packmol the radius of each atom."""
    lines = []
    for number, radius in enumerate(np.maximum(contact * _radii_of(molecule), SPACING / 2), 1):
        lines += [f"atoms {number}", f"radius {radius:.3f}", "end atoms"]
    return lines


def _volume_of(molecule: Atoms) -> float:
    """Return the Å³ within its atoms' van der Waals spheres."""
    radii = _radii_of(molecule)
    steps = np.arange(-LONE_RADIUS // GRID, LONE_RADIUS // GRID + 2)
    cube = np.stack(np.meshgrid(steps, steps, steps), -1).reshape(-1, 3)
    inside = []
    for center, radius in zip(molecule.positions / GRID, radii / GRID, strict=True):
        points = cube + center.round()
        inside.append(points[np.linalg.norm(points - center, axis=1) < radius])
    return len(np.unique(np.concatenate(inside), axis=0)) * GRID**3


def _packmol(
    solutes: Sequence[Atoms], components: Sequence[Component], side: float, contact: float, seed: int
) -> np.ndarray:
    """Return the positions of the components' atoms, in their order. The solutes stay where they are."""
    from packmol.cli import get_binary_path

    lines = [f"tolerance {SPACING}", "filetype xyz", "output packed.xyz"]
    lines += [f"seed {seed + 1}", f"nloop {LOOPS}", f"pbc {side} {side} {side}"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if solutes:
            ase.io.write(folder / "solute.xyz", _joined(solutes), format="xyz")
            lines += ["structure solute.xyz", "number 1", "fixed 0 0 0 0 0 0"]
            lines += [*_radius_lines(_joined(solutes), contact), "end structure"]
        for index, (molecule, copies) in enumerate(components):
            ase.io.write(folder / f"{index}.xyz", molecule, format="xyz")
            lines += [f"structure {index}.xyz", f"number {copies}"]
            lines += [*_radius_lines(molecule, contact), "end structure"]
        (folder / "input").write_text("\n".join([*lines, ""]), "utf-8")
        with (folder / "input").open("rb") as commands:
            done = subprocess.run(
                [get_binary_path()], stdin=commands, cwd=folder, capture_output=True, text=True
            )
        if not (folder / "packed.xyz").exists():
            raise InputError(f"Packmol has failed: {' '.join(done.stdout.split()[-40:])}")
        positions = np.loadtxt(folder / "packed.xyz", skiprows=2, usecols=(1, 2, 3), ndmin=2)
    return positions[sum(map(len, solutes)) :]
