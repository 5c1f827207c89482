"""A molecule's bonds, the parts of it that can turn, and the stereochemistry that no turning changes."""

from contextlib import suppress
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from ase import Atoms
from ase.data import atomic_masses, covalent_radii
from rdkit import Chem, rdBase
from rdkit.Chem import rdDetermineBonds
from scipy.sparse.csgraph import connected_components
from scipy.spatial.transform import Rotation

from symmforce.data.bonds import Bonds, hand_of
from symmforce.data.electrons import likely_state
from symmforce.workflows.structures import moved_to

ON_AXIS = 0.2  # Å. An atom this near to the line of a bond does not move when that bond turns.
DOUBLE = 0.93  # A bond between two unsaturated atoms is double if it is under this share of their radii.
ORDERS = 30  # RDKit's search for the bond orders depends on the order of the atoms, so this many are tried.
BULKY_ORTHOS = 3  # With this many groups beside it, the bond between two rings cannot turn.

# The ends of a double bond lie flat. Those of an allene, or of a bond between two crowded rings, are crossed.
Lock = Literal["flat", "crossed"]


class Torsion(NamedTuple):
    """A bond that is in no ring, or a straight chain of such bonds, with atoms off its line at both ends."""

    ends: tuple[int, int]  # the atoms at which those branch off
    sides: np.ndarray  # (atoms,) -1 or 1 for those at each end, and 0 for those on the line
    turns: np.ndarray  # (atoms,) whether each lies on the second end's side of the bond
    lock: Lock | None  # None if it can turn

    @property
    def is_rigid(self) -> bool:
        return self.lock is not None

    def axis(self, atoms: Atoms) -> np.ndarray:
        line = atoms.positions[self.ends[1]] - atoms.positions[self.ends[0]]
        return line / np.linalg.norm(line)

    def turned(self, atoms: Atoms, angle: float) -> Atoms:
        """Return a copy in which one side has turned by this many radians."""
        pivot, positions = atoms.positions[self.ends[1]], atoms.positions.copy()
        rotation = Rotation.from_rotvec(angle * self.axis(atoms))
        positions[self.turns] = pivot + rotation.apply(positions[self.turns] - pivot)
        return moved_to(atoms, positions)


class Topology:
    """`molecule` is RDKit's with its atoms in a canonical `order`, or None if it finds no closed shell."""

    def __init__(self, atoms: Atoms) -> None:
        self.atoms = atoms
        self._bonds = Bonds.of(atoms, with_metals=True).with_one_for_each_hydrogen(atoms.numbers)
        self._links = np.zeros((len(atoms), len(atoms)), bool)
        self._links[self._bonds.center, self._bonds.neighbor] = True
        self._classes = self._bonds.classes(kinds_of(atoms))
        self.is_one_molecule = connected_components(self._links)[0] == 1
        self.molecule, self.order = self._with_bond_orders()
        self.torsions = self._find_torsions()
        self._signature = self._signature_of(atoms)
        self.smiles = self._signature[0]
        # A flat drawing of an allene has no hand, so it is given one.
        for torsion in self.torsions:
            if torsion.lock == "crossed" and self._signature_of(_mirrored(atoms)) == self._signature:
                atoms = torsion.turned(atoms, 0.01)
                self._signature = self._signature_of(atoms)
        self.is_chiral = self._signature != self._signature_of(_mirrored(atoms))

    def same_compound(self, atoms: Atoms) -> Atoms | None:
        """Return a shape or else its mirror image, if either is still this compound."""
        return next(filter(self._holds_in, (atoms, _mirrored(atoms))), None)

    def _holds_in(self, atoms: Atoms) -> bool:
        """Whether a shape is still this compound. The parts of a complex may rearrange as they like."""
        if not self.is_one_molecule:
            return True
        own, given = (Bonds.of(each).with_one_for_each_hydrogen(each.numbers) for each in (atoms, self.atoms))
        return own.pairs() == given.pairs() and self._signature_of(atoms) == self._signature

    def _with_bond_orders(self) -> tuple[Chem.Mol | None, np.ndarray]:
        state, masses = likely_state(self.atoms), self.atoms.get_masses()
        bare = Chem.RWMol()
        for number, mass in zip(self.atoms.numbers.tolist(), masses, strict=True):
            atom = Chem.Atom(number)
            atom.SetNoImplicit(True)
            if np.ptp(np.append(masses[self.atoms.numbers == number], atomic_masses[number])) > 0.6:
                atom.SetIsotope(round(mass) * (round(mass) != round(atomic_masses[number])))
            bare.AddAtom(atom)
        for a, b in self._bonds.pairs():
            bare.AddBond(a, b, Chem.BondType.SINGLE)
        bare.UpdatePropertyCache(strict=False)
        canonical = np.argsort(list(Chem.CanonicalRankAtoms(bare)))
        rng = np.random.default_rng(0)
        is_closed_shell = self.is_one_molecule and state.multiplicity == 1 and len(self.atoms) > 1
        for order in (canonical[rng.permutation(len(canonical))] for _ in range(ORDERS * is_closed_shell)):
            molecule = _placed(Chem.RenumberAtoms(bare, order.tolist()), self.atoms.positions[order])
            with suppress(ValueError, RuntimeError, IndexError), rdBase.BlockLogs():
                rdDetermineBonds.DetermineBondOrders(
                    molecule, charge=round(state.charge), maxIterations=10_000
                )
                Chem.AssignStereochemistryFrom3D(molecule)
                return molecule, order
        return None, canonical

    def _find_torsions(self) -> list[Torsion]:
        positions, found = self.atoms.positions, {}
        for a, b in sorted(self._bonds.pairs(), key=lambda pair: sorted(np.argsort(self.order)[list(pair)])):
            links = self._links.copy()
            links[a, b] = links[b, a] = False
            part = connected_components(links)[1]
            line = (positions[b] - positions[a]) / np.linalg.norm(positions[b] - positions[a])
            is_off = np.linalg.norm(np.cross(positions - positions[a], line), axis=1) > ON_AXIS
            sides = is_off * ((part == part[b]).astype(int) - (part == part[a]))
            if sides.min() < 0 < sides.max():
                ends = self._branching(b, a), self._branching(a, b)
                found[frozenset(ends)] = Torsion(ends, sides, part == part[b], self._lock_of(*ends))
        return list(found.values())

    def _branching(self, start: int, atom: int) -> int:
        """Return the first atom at which the straight line from `start` through `atom` bends or branches."""
        while len(onward := np.setdiff1d(np.flatnonzero(self._links[atom]), start)) == 1:
            if self.atoms.get_angle(start, atom, onward[0]) < 160:
                break
            start, atom = atom, int(onward[0])
        return atom

    def _lock_of(self, first: int, last: int) -> Lock | None:
        if self._links[[first, last]].sum(1).max() > 3:
            return None
        if self.molecule is None:
            radii = covalent_radii[self.atoms.numbers[[first, last]]].sum()
            return "flat" if self.atoms.get_distance(first, last) < DOUBLE * radii else None
        place = np.argsort(self.order)
        chain = Chem.GetShortestPath(self.molecule, int(place[first]), int(place[last]))
        bonds = [self.molecule.GetBondBetweenAtoms(*pair) for pair in pairwise(chain)]
        if all(bond.GetBondType() == Chem.BondType.DOUBLE for bond in bonds):
            return "flat" if len(bonds) % 2 else "crossed"
        return "crossed" if _crowding(bonds[0]) >= BULKY_ORTHOS else None

    def _signature_of(self, atoms: Atoms) -> tuple[str | None, list[tuple]]:
        """Return the SMILES, and the hand of each centre and rigid axis, which that does not always hold."""
        positions, classes = atoms.positions, self._classes
        elements: list[tuple] = []
        for center in np.flatnonzero(self._links.sum(1) == 4):
            if len(arms := self._ranked(np.flatnonzero(self._links[center]))):
                bonds = positions[arms] - positions[center]
                elements.append(
                    (classes[center], -1, hand_of(bonds / np.linalg.norm(bonds, axis=1)[:, None]))
                )
        for torsion in filter(lambda each: each.is_rigid, self.torsions):
            groups = [
                self._ranked(np.flatnonzero(self._links[end] & (torsion.sides != 0))) for end in torsion.ends
            ]
            if all(map(len, groups)):
                dihedral = np.radians(atoms.get_dihedral(groups[0][0], *torsion.ends, groups[1][0]))
                hand = np.cos(dihedral) if torsion.lock == "flat" else np.sin(dihedral)
                elements.append((*sorted(classes[list(torsion.ends)]), 1 if hand > 0 else -1))
        if self.molecule is None:
            return None, sorted(elements)
        molecule = _placed(self.molecule, positions[self.order])
        with rdBase.BlockLogs():
            Chem.AssignStereochemistryFrom3D(molecule)
            return Chem.MolToSmiles(Chem.RemoveHs(molecule)), sorted(elements)

    def _ranked(self, arms: np.ndarray) -> np.ndarray:
        """Return some atoms in the order of their classes, or none if two are alike and so give no hand."""
        classes = self._classes[arms]
        return arms[np.argsort(classes)] if len(set(classes)) == len(arms) else arms[:0]


def kinds_of(atoms: Atoms) -> np.ndarray:
    """Return a number for each atom, which is the same for those of one isotope."""
    return 1000 * atoms.numbers + atoms.get_masses().round().astype(int)


def _mirrored(atoms: Atoms) -> Atoms:
    return moved_to(atoms, -atoms.positions)


def _placed(molecule: Chem.Mol, positions: np.ndarray) -> Chem.Mol:
    copy, conformer = Chem.Mol(molecule), Chem.Conformer(len(positions))
    conformer.SetPositions(np.ascontiguousarray(positions))
    copy.RemoveAllConformers()
    copy.AddConformer(conformer)
    return copy


def _crowding(bond: Chem.Bond) -> int:
    """Count the groups larger than hydrogen beside a bond between six-membered aromatic rings."""
    ends = bond.GetBeginAtom(), bond.GetEndAtom()
    if not all(end.GetIsAromatic() and end.IsInRingSize(6) for end in ends):
        return 0
    indices = [end.GetIdx() for end in ends]
    orthos = [atom for end in ends for atom in end.GetNeighbors() if atom.GetIdx() not in indices]
    return sum(sum(other.GetAtomicNum() > 1 for other in atom.GetNeighbors()) == 3 for atom in orthos)
