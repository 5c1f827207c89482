"""From a model to what its file holds, and back."""

from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import Any, TypeVar

import torch
from ase.data import atomic_numbers
from torch import Tensor

from symmforce.errors import InputError
from symmforce.model.architecture import CONSTANTS, Architecture, choose_architecture
from symmforce.model.definition import Model, checked_shapes
from symmforce.model.uncertainty import Uncertainty
from symmforce.options.declaring import choose
from symmforce.options.training import ModelOptions

UNITS = {"energy": "eV", "length": "Angstrom"}

AnyModel = TypeVar("AnyModel", bound=Model)


def describe(model: Model) -> dict[str, Any]:
    """What `restore` needs besides the tensors."""
    return {"architecture": asdict(model.sizes), "elements": model.elements, "units": UNITS}


def restore(
    kind: type[AnyModel], state: Mapping[str, Tensor], description: Mapping[str, Any], file: str
) -> AnyModel:
    """A model from its state and its description, neither of which is trusted."""
    try:
        stored = {entry.name: description["architecture"][entry.name] for entry in fields(Architecture)}
        numbers = [atomic_numbers[symbol] for symbol in description["elements"]]
        sizes = choose_architecture(choose(ModelOptions, stored, f"{file}: is damaged: "), len(numbers), 5.0)
        sizes = replace(sizes, **{name: stored[name] for name in CONSTANTS if 0.01 <= stored[name] <= 100})
    except (KeyError, TypeError) as error:
        raise InputError(f"{file}: is damaged: its description lacks or garbles {error}") from error
    if asdict(sizes) != stored or not numbers or len(set(numbers)) < len(numbers):
        raise InputError(f"{file}: is damaged: its sizes or elements contradict each other")
    shapes = checked_shapes(sizes, numbers, file)
    has_uncertainty = "uncertainty.probe" in state
    if has_uncertainty:
        with torch.device("meta"):
            tensors = Uncertainty(len(numbers), sizes.features).state_dict(prefix="uncertainty.")
        shapes |= {name: tensor.shape for name, tensor in tensors.items()}
    if shapes != {name: tensor.shape for name, tensor in state.items()}:
        raise InputError(f"{file}: is damaged: its tensors do not fit its description")
    if not all(tensor.is_floating_point() and tensor.isfinite().all() for tensor in state.values()):
        raise InputError(f"{file}: is damaged: it holds weights that are not finite numbers")
    model = kind(sizes, numbers)
    if has_uncertainty:
        model.uncertainty = Uncertainty(len(numbers), sizes.features)
    model.to(state["isolated"].dtype).load_state_dict(state)
    return model
