"""Keeping a fine-tuning from forgetting what its frames do not show.

Every model keeps the outlines of some training structures. A fine-tuning makes up structures for those that
hold a lacking element, has its starting model label rattled copies of them, and trains on these too.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.data import chemical_symbols, covalent_radii
from torch import Tensor

from symmforce.compute import Compute
from symmforce.data.batch import Neighborhoods
from symmforce.data.electrons import declared_state
from symmforce.data.frame import Frame
from symmforce.errors import DataWarning
from symmforce.inference.evaluator import Evaluator
from symmforce.potential import Potential
from symmforce.training.examples import Example, ExampleSet
from symmforce.training.inversion import made_up_structures

SAMPLE_ATOMS = 4000  # in a model's sample, shared out among its elements
MIN_SAMPLE_FRAMES = 3  # of each element, even if they hold more atoms than its share

POOL_ATOMS = 20_000  # in all rattled copies together
RATTLE = 0.02  # Å
MIN_BATCH_ATOMS = 128  # of copies. The noise of fewer would itself make the model forget.
WEIGHT = 3.0  # of all copies in a batch, over that of its new frames

StoredStructure = dict[str, Any]  # the arguments of `Atoms`, as JSON can hold them


def draw_sample(examples: ExampleSet) -> list[Atoms]:
    """Structures at random, until each element is in its share of them."""
    contents = examples.map(lambda example: (np.unique(example.frame.atoms.numbers), example.size))
    share = SAMPLE_ATOMS / len(np.unique(np.concatenate([numbers for numbers, _ in contents])))
    atoms, frames = np.zeros((2, len(chemical_symbols)))
    chosen = set()
    for index in np.random.default_rng(0).permutation(len(contents)).tolist():
        numbers, size = contents[index]
        is_wanted = (atoms[numbers] < share) | (frames[numbers] < MIN_SAMPLE_FRAMES)
        if is_wanted.any() and size > 1:
            chosen.add(index)
            atoms[numbers] += size / len(numbers)
            frames[numbers] += 1
    ids = examples.map(lambda example: example.id)
    chosen_ids = {ids[index] for index in chosen}
    sample = examples.map(lambda example: example.frame.atoms if example.id in chosen_ids else None)
    return list(filter(None, sample))


def structures_to_rehearse(
    parent: Potential, examples: ExampleSet, compute: Compute
) -> list[StoredStructure]:
    """Return structures that the parent knows, and that the fit could make it forget.

    Those are the ones with an element that the new frames lack. A new element is learned mostly by weights
    that all elements share, so it puts every structure at risk.
    """
    present = set[int]().union(*examples.map(lambda example: set(example.frame.atoms.numbers)))
    lacking = set(parent.numbers) - present
    if present - set(parent.numbers) and parent.uncertainty is not None and "sample" in parent.metadata:
        lacking = set(parent.numbers)
    if not lacking:
        return []
    if "sample" in parent.metadata:
        outlines = [outline for outline in parent.metadata["sample"] if lacking & set(outline["numbers"])]
        return [_stored(atoms) for atoms in made_up_structures(parent, outlines, compute)]
    symbols = ", ".join(chemical_symbols[number] for number in sorted(lacking))
    warnings.warn(
        f"the new frames lack {symbols}, and the model to fine-tune keeps no sample of its own data, "
        "so it may forget some of what it knew; give its old frames too, if you have them",
        DataWarning,
        stacklevel=2,
    )
    return _substituted(draw_sample(examples), parent, sorted(lacking))


class Rehearsal:
    """The rattled copies, labelled by the model as it is now."""

    def __init__(
        self, structures: list[StoredStructure], model: Potential, compute: Compute, weight: float
    ) -> None:
        rng = np.random.default_rng(0)
        copies = []
        for _ in range(POOL_ATOMS // sum(len(stored["numbers"]) for stored in structures) + 1):
            copies += [Atoms(**stored) for stored in structures]
        for atoms in copies:
            atoms.positions += rng.normal(0, RATTLE, atoms.positions.shape)
        evaluator = Evaluator(model, compute)
        neighborhoods = [evaluator.prepare(atoms, "the sample") for atoms in copies]
        results = list(evaluator(neighborhoods))
        # The examples' labels are views of these two arrays, so that a checkpoint can restore them.
        self._energies = np.array([outputs.energy for outputs in results])
        self._forces = np.concatenate([outputs.forces for outputs in results])
        forces = np.split(self._forces, np.cumsum([len(atoms) for atoms in copies]))
        self._examples = [
            _example(atoms, neighborhoods[index], self._energies[index, ...], forces[index])
            for index, atoms in enumerate(copies)
        ]
        self._weight = weight

    def draw(self, rng: np.random.Generator, batch_atoms: float) -> list[Example]:
        """Examples of about as many atoms as the batch has, weighted as if they had exactly as many."""
        count = max(1, round(max(batch_atoms, MIN_BATCH_ATOMS) * len(self._examples) / len(self._forces)))
        examples = [self._examples[index] for index in rng.integers(len(self._examples), size=count)]
        weight = WEIGHT * self._weight * batch_atoms / sum(example.size for example in examples)
        return [replace(example, frame=replace(example.frame, weight=weight)) for example in examples]

    def state(self) -> dict[str, Tensor]:
        return {"energies": torch.from_numpy(self._energies), "forces": torch.from_numpy(self._forces)}


def _example(atoms: Atoms, neighborhoods: Neighborhoods, energy: np.ndarray, forces: np.ndarray) -> Example:
    return Example.of(-1, Frame(atoms, {"energy": energy, "forces": forces}), neighborhoods)


def _stored(atoms: Atoms) -> StoredStructure:
    return {
        "numbers": atoms.numbers.tolist(),
        "positions": atoms.positions.round(3).tolist(),
        "cell": atoms.cell.array.round(4).tolist(),
        "pbc": atoms.pbc.tolist(),
        "info": {name: value for name, value in declared_state(atoms).items() if np.isfinite(value)},
    }


def _substituted(sample: list[Atoms], parent: Potential, lacking: Sequence[int]) -> list[StoredStructure]:
    """A stand-in for a parent's sample: the new structures, with lacking elements in place of some atoms.

    Each is scaled by a random part of the change in its mean covalent radius.
    """
    rng = np.random.default_rng(0)
    structures = []
    for original in sample * 4:
        atoms = original.copy()
        before = covalent_radii[atoms.numbers].mean()
        is_replaced = (rng.random(len(atoms)) < rng.random()) | ~np.isin(atoms.numbers, parent.numbers)
        is_replaced[rng.integers(len(atoms))] = True
        atoms.numbers[is_replaced] = rng.choice(lacking, is_replaced.sum())
        scale = (covalent_radii[atoms.numbers].mean() / before) ** rng.random()
        atoms.positions *= scale
        atoms.cell *= scale
        structures.append(_stored(atoms))
    return structures
