"""The factor √ε∞ on the dipoles and Born charges of bulk matter, which energies and forces do not show."""

from copy import deepcopy
from typing import TypeVar

from ase import Atoms

from symmforce.data.geometry import filled_directions
from symmforce.errors import InputError
from symmforce.model.definition import Model

AnyModel = TypeVar("AnyModel", bound=Model)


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
    if not model.charges or not atoms.pbc.all() or model.charges.knows_dielectric:
        return False
    return bool(filled_directions(atoms).all())


def refuse_screened(model: Model, atoms: Atoms, what: str) -> None:
    if is_screened(model, atoms):
        raise InputError(
            f"{what} of bulk matter needs ε∞, which the model's data did not show; "
            "give it as --dielectric-constant, or dielectric_constant= in Python"
        )
