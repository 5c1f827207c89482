"""Telling the user when a simulation has left what the model knows, and why."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.data.batch import element_indices
from symmforce.data.neighbors import find_neighbors
from symmforce.errors import InputError, UncertaintyError, UncertaintyWarning
from symmforce.model.definition import Model
from symmforce.model.outputs import Outputs
from symmforce.options import GuardOptions, choose


class Guard:
    """It warns once, or raises, when an atom's uncertainty is above the limit in `GuardOptions`."""

    def __init__(self, model: Model, options: Mapping[str, Any]) -> None:
        self.model = model
        self.options = choose(GuardOptions, options)
        self.has_warned = False
        if self.options.max_uncertainty is not None:
            model.required_uncertainty()
        elif self.options.on_uncertain == "raise":
            raise InputError("on_uncertain needs a max_uncertainty to hold the atoms to")

    def check(self, atoms: Atoms, outputs: Outputs[np.ndarray], when: str = "") -> None:
        """`when` starts the message, as in "at step 5, "."""
        limit, uncertainty = self.options.max_uncertainty, outputs.uncertainty
        if limit is None or self.has_warned or uncertainty is None or (uncertainty <= limit).all():
            return
        index = int(uncertainty.argmax())
        size = f"an uncertainty of {uncertainty[index]:.3g} eV/Å, above the limit of {limit:g}"
        cause = likeliest_cause(self.model, atoms, index)
        message = f"{when}the {atoms[index].symbol} atom with index {index} has {size}: {cause}"
        if self.options.on_uncertain == "raise":
            raise UncertaintyError(message)
        self.has_warned = True
        warnings.warn(message, UncertaintyWarning, stacklevel=2)


def likeliest_cause(model: Model, atoms: Atoms, index: int) -> str:
    """How an uncertain atom's surroundings differ from those in the training data."""
    seen, cutoff, symbol = model.required_uncertainty(), model.cutoff, atoms[index].symbol
    element = element_indices(atoms, model.numbers, "the structure")
    center, neighbor, vectors = find_neighbors(atoms, cutoff)
    others = neighbor[center == index]
    distances = np.linalg.norm(vectors[center == index], axis=1)
    shortest = seen.shortest[element[index]].cpu().numpy()[element[others]]
    if (distances < 0.99 * shortest).any():
        k = (distances / shortest).argmin()
        other = atoms[others[k]].symbol
        limit = "never meet" if shortest[k] > 0.999 * cutoff else f"come no closer than {shortest[k]:.2f} Å"
        near = f"it is {distances[k]:.2f} Å from the {other} atom with index {others[k]}"
        return f"{near}, and in the training data {symbol} and {other} {limit}"
    fewest, most = seen.neighbors[element[index]].tolist()
    if not most and len(others):
        return f"in the training data no {symbol} atom has neighbours"
    if not fewest <= len(others) <= most:
        usual = f"in the training data {symbol} has {fewest:.0f} to {most:.0f}"
        return f"it has {len(others)} neighbours within {cutoff:g} Å, and {usual}"
    return f"its neighbours are arranged unlike those of any {symbol} atom in the training data"
