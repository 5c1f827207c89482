"""What the start, the loss and the schedule need to know of the training set."""

from dataclasses import dataclass

import numpy as np

from symmforce.training.examples import Example, ExampleSet

FORCE_SCALE_RANGE = 0.05, 5.0  # eV/Å. Relaxed structures or a wild frame must not set an absurd scale.
NEGLIGIBLE_FORCE = 1e-3  # eV/Å


@dataclass(frozen=True)
class Statistics:
    frames: int
    atoms_by_element: np.ndarray  # (elements,)
    mean_neighbors: float  # of an atom
    mean_weight: float  # of a frame
    force_scale: float  # the RMS force in eV/Å, which is also about how much a site energy varies in eV
    has_forces: bool
    shortest: np.ndarray  # (elements, elements) Å, infinite for a pair that is nowhere within the cutoff

    @classmethod
    def of(cls, examples: ExampleSet, elements: int) -> "Statistics":
        counts = np.sum(examples.map(lambda example: example.composition(elements)), 0)
        return cls(
            frames=examples.size,
            atoms_by_element=counts,
            mean_neighbors=sum(examples.map(lambda example: len(example.neighborhoods.pair))) / counts.sum(),
            mean_weight=float(np.mean(examples.map(lambda example: example.frame.weight))),
            force_scale=_force_scale(examples),
            has_forces=any(examples.map(_has_forces)),
            shortest=examples.minimum(lambda some: _shortest_distances(some, elements)),
        )

    @property
    def atoms(self) -> int:
        return int(self.atoms_by_element.sum())

    @property
    def mean_size(self) -> float:
        """The atoms in a frame."""
        return self.atoms / self.frames


def _has_forces(example: Example) -> bool:
    """Those of an ideal crystal vanish by symmetry, and teach nothing."""
    return bool(example.frame.weight_of("forces") and abs(example.targets["forces"]).max() > NEGLIGIBLE_FORCE)


def _force_scale(examples: ExampleSet) -> float:
    weights = examples.map(lambda example: example.frame.weight_of("forces"))
    squares = examples.map(lambda example: np.mean(np.square(example.targets.get("forces", 0))))
    if not any(weights):
        return 1.0
    return float(np.clip(np.sqrt(np.average(squares, weights=weights)), *FORCE_SCALE_RANGE))


def _shortest_distances(examples: list[Example], elements: int) -> np.ndarray:
    shortest = np.full((elements, elements), np.inf)
    for example in examples:
        structure = example.neighborhoods
        np.minimum.at(shortest.ravel(), structure.pair, structure.distances.astype(float))
    return shortest
