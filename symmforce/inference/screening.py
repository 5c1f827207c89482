"""What acts on charges from outside: an electric field, and the factor √ε∞ by which bulk matter screens."""

from copy import deepcopy
from typing import Any, TypeVar

import numpy as np
from ase import Atoms

from symmforce.data.geometry import filled_directions
from symmforce.errors import InputError
from symmforce.model.definition import Model
from symmforce.options.declaring import choose
from symmforce.options.dynamics import FieldOptions

AnyModel = TypeVar("AnyModel", bound=Model)


def electric_field_for(model: Model, given: Any) -> np.ndarray | None:
    """A user's field in V/Å, checked, as `Engine.electric_field` takes it."""
    field = choose(FieldOptions, {"electric_field": given}).electric_field
    if field is None or not any(field):
        return None
    if not model.charges:
        raise InputError("an electric field needs a model with charges; train one with --charges")
    return np.array(field)


def with_dielectric(model: AnyModel, dielectric_constant: float | None) -> AnyModel:
    """A copy that has this ε∞, or with None the model itself."""
    if dielectric_constant is None:
        return model
    model = deepcopy(model)
    if not model.charges:
        raise InputError("dielectric_constant is for a model with charges, which --charges gives")
    model.charges.given_dielectric.fill_(dielectric_constant)
    return model


def is_screened(model: Model, atoms: Atoms) -> bool:
    """Whether the model's dipole and Born charges for this structure are too small by an unknown √ε∞."""
    if not all(atoms.pbc.tolist()) or not model.charges or model.charges.knows_dielectric:
        return False
    return bool(filled_directions(atoms).all())


def refuse_screened(model: Model, atoms: Atoms, what: str) -> None:
    if is_screened(model, atoms):
        raise InputError(
            f"{what} of bulk matter needs ε∞, which the model's data did not show; "
            "give it as --dielectric-constant, or dielectric_constant= in Python"
        )
