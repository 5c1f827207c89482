"""A molecule's conformers: guesses from RDKit, and telling apart those that a model has relaxed."""

from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from rdkit import Chem, rdBase
from rdkit.Chem import rdDetermineBonds, rdDistGeom, rdForceFieldHelpers, rdMolDescriptors
from scipy.spatial.distance import cdist, pdist

from symmforce.data.electrons import state_of
from symmforce.workflows.structures import moved_to

GUESSES = 30, 400  # the least and the most. Each bond that can turn triples them.
SAME_SHAPE = 0.08  # Å, in every distance, or between an atom and the image of another under a symmetry


class Topology:
    """The bonds and the stereochemistry of a structure.

    `smiles` is None if RDKit finds no one molecule in it.
    """

    def __init__(self, atoms: Atoms) -> None:
        self._atoms, self._molecule = atoms, _molecule_of(atoms)
        self.smiles = _smiles(self._molecule)
        self.is_chiral = self.smiles != _smiles(_molecule_of(moved_to(atoms, -atoms.positions)))

    def holds_in(self, atoms: Atoms) -> bool:
        return self.smiles is None or _smiles(_molecule_of(atoms)) == self.smiles

    def guesses(self) -> list[Atoms]:
        """The structure itself, and the distinct minima of a classical force field from random shapes."""
        if self._molecule is None:
            return [self._atoms]
        molecule = Chem.Mol(self._molecule)
        settings: Any = rdDistGeom.KDG()
        settings.randomSeed, settings.forceTransAmides = 1, False
        turning = rdMolDescriptors.CalcNumRotatableBonds(
            molecule, rdMolDescriptors.NumRotatableBondsOptions.NonStrict
        )
        with rdBase.BlockLogs():
            rdDistGeom.EmbedMultipleConfs(
                molecule, min(GUESSES[1], GUESSES[0] * 3 ** max(0, turning - 2)), settings
            )
            if molecule.GetNumConformers() and rdForceFieldHelpers.MMFFHasAllMoleculeParams(molecule):
                found = rdForceFieldHelpers.MMFFOptimizeMoleculeConfs(molecule, maxIters=2000)
                order = np.argsort([energy for _, energy in found]).tolist()
            else:
                order = list(range(molecule.GetNumConformers()))
        shapes = [moved_to(self._atoms, molecule.GetConformer(index).GetPositions()) for index in order]
        return [self._atoms, *(shapes[index] for index in distinct(shapes))]


def _molecule_of(atoms: Atoms) -> Chem.Mol | None:
    molecule, conformer = Chem.RWMol(), Chem.Conformer(len(atoms))
    for index, atom in enumerate(atoms):
        molecule.AddAtom(Chem.Atom(int(atom.number)))
        conformer.SetAtomPosition(index, atom.position.tolist())
    molecule.AddConformer(conformer)
    state = state_of(atoms).rounded()
    try:
        with rdBase.BlockLogs():
            rdDetermineBonds.DetermineBonds(molecule, charge=round(state.charge), maxIterations=10_000)
            Chem.AssignStereochemistryFrom3D(molecule)
    except (ValueError, RuntimeError):
        return None
    return molecule.GetMol() if len(Chem.GetMolFrags(molecule)) == 1 and state.multiplicity == 1 else None


def _smiles(molecule: Chem.Mol | None) -> str | None:
    return None if molecule is None else Chem.MolToSmiles(Chem.RemoveHs(molecule))


def distinct(structures: Iterable[Atoms]) -> list[int]:
    """The indices of the first of each shape.

    A mirror image, or like atoms in each other's places, is no other.
    """
    kept: dict[int, np.ndarray] = {}
    for index, atoms in enumerate(structures):
        first, second = (atoms.numbers[ends] for ends in np.triu_indices(len(atoms), 1))
        distances = pdist(atoms.positions)
        distances = distances[np.lexsort([distances, first * second, first + second])]
        if all(abs(distances - other).max() > SAME_SHAPE for other in kept.values()):
            kept[index] = distances
    return list(kept)


class PointGroup(NamedTuple):
    rotations: int  # the symmetry number
    has_mirror: bool  # or any other operation that makes it its own mirror image
    is_linear: bool

    @classmethod
    def of(cls, atoms: Atoms) -> "PointGroup":
        """An operation is fixed by where it takes two atoms, and by its handedness."""
        arms = atoms.positions - atoms.get_center_of_mass()
        masses = atoms.get_masses()
        is_unlike = masses != masses[:, None]

        def is_symmetry(images: np.ndarray) -> bool:
            return bool(np.where(is_unlike, np.inf, cdist(images, arms)).min(1).max() < SAME_SHAPE)

        def axes(first: int, second: int) -> np.ndarray:
            normal = np.cross(arms[first], arms[second])
            vectors = np.array([arms[first], np.cross(normal, arms[first]), normal])
            return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)

        radii = np.linalg.norm(arms, axis=1)
        first = int(radii.argmax())
        offsets = np.linalg.norm(np.cross(arms[first] / radii[first], arms), axis=1)
        second = int(offsets.argmax())
        if offsets[second] < SAME_SHAPE / 10:
            return cls(1 + is_symmetry(-arms), True, True)
        like = [
            np.flatnonzero(~is_unlike[atom] & (abs(radii - radii[atom]) < SAME_SHAPE))
            for atom in (first, second)
        ]
        gap = atoms.get_distance(first, second)
        coordinates = arms @ axes(first, second).T
        counts = [0, 0]
        for a, b in product(*like):
            if abs(np.linalg.norm(arms[a] - arms[b]) - gap) < SAME_SHAPE:
                for kind, hand in enumerate((1, -1)):
                    counts[kind] += is_symmetry(coordinates * [1, 1, hand] @ axes(int(a), int(b)))
        return cls(counts[0], counts[1] > 0, False)
