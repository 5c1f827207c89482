"""A crystal's slab, its distinct sites, and a molecule on each. Tags count the layers from the top."""

import math
import re
import warnings
from collections import Counter
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
import spglib
from ase import Atoms
from ase.data import covalent_radii
from ase.geometry import find_mic, minkowski_reduce
from scipy.spatial import Delaunay

from symmforce.data.bonds import Bonds
from symmforce.data.electrons import likely_state
from symmforce.errors import InputError
from symmforce.limits import MAX_PACKED_ATOMS
from symmforce.options.building import BuildOptions
from symmforce.options.relaxation import CrystalOptions
from symmforce.workflows.properties.defects import slabs
from symmforce.workflows.properties.symmetry import bulk_crystal, crystal_symmetry

VACUUM = 12.0  # Å, above the adsorbate
APART = 5.0  # Å, between an adsorbate and its images
LAYER = 0.3  # Å. Atoms whose heights differ by less are of one layer.
EXPOSED = 0.9  # Å. An atom that lies no deeper makes sites.
SAME = 0.15  # Å. Sites or distances that differ by less are the same.
BOND = 0.95  # The binding atom starts at this share of the covalent radii from the slab.
CONTACT = 1.35  # The molecule's other atoms keep this share of them away.
VALENCES = {"H": 1, "C": 4, "N": 3, "O": 2, "S": 2}
KINDS = {1: "top", 2: "bridge"}  # by the number of nearest atoms. With more, a site is a hollow.


class Site(NamedTuple):
    name: str
    place: np.ndarray  # (2,) Å


def slab_of(crystal: Atoms, location: str, options: BuildOptions, molecule: Atoms | None) -> Atoms:
    """Cut through the widest gap between layers. The lower half is fixed."""
    symmetry = crystal_symmetry(bulk_crystal(crystal, location), CrystalOptions.symprec, location)
    normal = _miller_indices(str(options.surface)) @ symmetry.conventional.cell.reciprocal()
    # A centred cell leaves halves or thirds in the primitive cell's indices.
    plane = np.rint(6 * symmetry.primitive.cell.array @ normal).astype(int)
    slab = slabs(symmetry.primitive, tuple(plane // math.gcd(*plane)), options.thickness)[0]
    slab.cell = [*minkowski_reduce(slab.cell, [True, True, False])[0][:2], np.zeros(3)]
    if np.cross(*slab.cell[:2])[2] < 0:
        slab.cell = slab.cell[[1, 0, 2]]
    size = molecule.get_all_distances().max() if molecule else 0.0
    across = 2 * np.linalg.norm(_upright(molecule).positions[:, :2], axis=1).max() if molecule else 0.0
    width = options.width or (APART + across if molecule else 1.0)
    counts = np.ceil(width / slab.cell.lengths()[:2] - 1e-6).astype(int)
    if len(slab) * counts.prod() > MAX_PACKED_ATOMS:
        raise InputError(f"the slab would be past the limit of {MAX_PACKED_ATOMS:,} atoms")
    slab.wrap(pbc=[True, True, False])
    slab = slab.repeat([*counts, 1])
    slab = slab[np.argsort(slab.positions[:, 2], kind="stable")]
    slab.positions[:, 2] += VACUUM / 2 - slab.positions[0, 2]
    heights = slab.positions[:, 2]
    slab.cell[2, 2] = np.ptp(heights) + size + VACUUM + (2 if molecule else 0)
    slab.pbc = True
    layers = np.append(0, np.diff(heights) > LAYER).cumsum()
    slab.set_tags(layers[-1] + 1 - layers)
    slab.arrays["move_mask"] = layers >= (layers[-1] + 1) // 2
    if np.allclose(slab.get_masses(), Atoms(slab.numbers).get_masses()):
        slab.set_masses(None)
    slab.info.clear()
    return slab


def _miller_indices(text: str) -> np.ndarray:
    """Of the four indices of a hexagonal face, the third follows from the first two."""
    bare = text.strip("() ")
    words = re.split(r"[,\s]+", bare) if re.search(r"[,\s]", bare) else re.findall(r"-?.", bare)
    if all(re.fullmatch(r"-?[0-9]", word) for word in words):
        indices = list(map(int, words))
        if len(indices) == 4 and sum(indices[:3]) == 0:
            del indices[2]
        if len(indices) == 3 and any(indices):
            return np.array(indices)
    raise InputError(
        f"surface must be Miller indices of one digit each, as 111, 1,-1,0 or 0001, not {text!r}"
    )


def sites_of(slab: Atoms) -> list[Site]:
    """Return one of each kind of the exposed atoms, their triangles' edges, and those triangles' centres."""
    cell, heights = slab.cell.array[:2, :2], slab.positions[:, 2]
    exposed = slab.positions[heights > heights.max() - EXPOSED, :2]
    points = np.concatenate([exposed + shift @ cell for shift in product(range(-2, 3), repeat=2)])
    triangles = points[Delaunay(points).simplices]
    triangles = triangles[(abs(triangles.mean(1) @ np.linalg.inv(cell) - 0.5) < 1).all(1)]
    middles = [(a + b) / 2 for corners in triangles for a, b in combinations(corners, 2)]
    places = np.array([*exposed, *middles, *map(_center_of, triangles)])
    places = places[np.argsort(np.linalg.norm(places - cell.sum(0) / 2, axis=1).round(2), kind="stable")]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        symmetry = spglib.get_symmetry((slab.cell.array, slab.get_scaled_positions(), slab.numbers), SAME / 3)
    assert symmetry
    is_upright = symmetry["rotations"][:, 2, 2] > 0
    rotations, translations = (
        symmetry["rotations"][is_upright, :2, :2],
        symmetry["translations"][is_upright, :2],
    )
    distinct, images = [], np.zeros((0, 2))
    for fractions in places @ np.linalg.inv(cell):
        apart = (images - fractions + 0.5) % 1 - 0.5
        if np.linalg.norm(apart @ cell, axis=1).min(initial=math.inf) > SAME:
            distinct.append(fractions @ cell)
            images = np.concatenate([images, rotations @ fractions + translations])
    named = sorted(((_name_of(slab, place), place) for place in distinct), key=lambda pair: pair[0])
    counts, seen, sites = Counter(name for (_, _, name), _ in named), Counter[str](), []
    for (_, _, name), place in named:
        seen[name] += 1
        sites.append(Site(f"{name} {seen[name]}" if counts[name] > 1 else name, place))
    return sites


def _center_of(corners: np.ndarray) -> np.ndarray:
    """Return the point that is as far from each corner, or if that lies outside, an edge's middle."""
    sides = np.square(np.roll(corners, 1, 0) - np.roll(corners, -1, 0)).sum(1)
    weights = np.maximum(sides * (sides.sum() - 2 * sides), 0)
    if not weights.all():
        weights = (sides < sides.max()).astype(float)
    return weights @ corners / weights.sum()


def _name_of(slab: Atoms, place: np.ndarray) -> tuple[int, float, str]:
    """Return the number of nearest exposed atoms, their distance, and the site's name."""
    wide = slab.repeat([2, 2, 1])  # One atom's images may all be nearest.
    apart = np.column_stack([wide.positions[:, :2] - place, np.zeros(len(wide))])
    distances = find_mic(apart, wide.cell, wide.pbc)[1]
    is_exposed = wide.positions[:, 2] > wide.positions[:, 2].max() - EXPOSED
    closest = distances[is_exposed].min()
    nearest = wide.symbols[is_exposed & (distances < closest + SAME)]
    name = KINDS.get(len(nearest), "hollow")
    below = wide.get_tags()[distances < SAME]
    if len(set(slab.numbers)) > 1:
        name += " " + nearest.get_chemical_formula()
    elif len(nearest) == 3 and set(wide.get_tags()[is_exposed]) == {1}:
        name = "hcp" if 2 in below else "fcc"
    return len(nearest), round(float(closest), 2), name


def on_each_site(slab: Atoms, molecule: Atoms) -> list[Atoms]:
    """The molecule's atoms come last, with the tag 0 and with the binding one first."""
    state = likely_state(molecule)
    if state.charge:
        raise InputError("an adsorbate must be neutral, since a periodic slab cannot hold a charge")
    upright, frames = _upright(molecule), []
    # The slab may quench unpaired electrons, so they are only a guess to start from.
    if unpaired := state.multiplicity - 1:
        upright.set_initial_magnetic_moments([unpaired] + [0] * (len(upright) - 1))
    upright.arrays["move_mask"] = np.ones(len(upright), bool)
    radii = covalent_radii[upright.numbers][:, None] + covalent_radii[slab.numbers]
    radii *= np.where(np.arange(len(upright)), CONTACT, BOND)[:, None]
    for site in sites_of(slab):
        placed = upright.copy()
        placed.positions[:, :2] += site.place
        apart = (placed.positions[:, None] - slab.positions) * [1, 1, 0]
        distances = find_mic(apart.reshape(-1, 3), slab.cell, slab.pbc)[1].reshape(radii.shape)
        touching = slab.positions[:, 2] + np.sqrt(np.maximum(radii**2 - distances**2, 0))
        lifts = np.where(distances < radii, touching, -math.inf) - placed.positions[:, 2:]
        placed.positions[:, 2] += max(lifts.max(), slab.positions[:, 2].max() + LAYER)
        frames.append(slab + placed)
        frames[-1].info["site"] = site.name
    return frames


def _upright(molecule: Atoms) -> Atoms:
    """Return a copy whose binding atom comes first, lies at the origin, and has its bonds pointing up."""
    bonds = Bonds.of(molecule, with_metals=True)
    binding = 0
    # The atom that lacks the most bonds has the unpaired electron.
    if likely_state(molecule).multiplicity > 1:
        valences = [VALENCES.get(symbol, 0) for symbol in molecule.symbols]
        binding = int(np.argmax(valences - np.bincount(bonds.center, minlength=len(molecule))))
    order = [binding, *(index for index in range(len(molecule)) if index != binding)]
    atoms = Atoms(molecule.numbers[order], molecule.positions[order] - molecule.positions[binding])
    if "masses" in molecule.arrays:
        atoms.set_masses(molecule.get_masses()[order])
    arms = bonds.vectors[bonds.center == binding]
    up = (arms / np.linalg.norm(arms, axis=1, keepdims=True)).sum(0)
    if np.linalg.norm(up) < 0.3:  # Its bonds lie in a plane or a line, or point everywhere.
        up = np.linalg.svd(atoms.positions)[2][-1]
        up *= np.sign(up @ atoms.positions.mean(0)) or 1
    atoms.rotate(up, "z")
    return atoms
