"""What would help a finished fit most, judged from its errors, its length and its structures."""

import numpy as np

from symmforce.data.electronegativity import electropositivities
from symmforce.labels import ENERGY, FORCES
from symmforce.potential import Potential

OVERFITTED = 1.5  # With a validation error of this many times the training error, the data is the limit.
ENOUGH_EPOCHS = 150  # Before this, twice the time usually takes a tenth off the error.
LARGER_PRESET = {"g1": "balanced", "fast": "balanced", "balanced": "deep", "accurate": "deep"}
# The deviation of the electronegativities in a structure, from which it counts as polar. That of water is
# 0.58, those of oxides and salts are higher, and those of organic molecules and most alloys are lower.
POLAR = 0.5
SMALL_MOLECULE = 40  # atoms, which lie within reach of each other with no round of messages


def advice(model: Potential) -> str | None:
    """One line, or None if the fit has no validation errors to judge by, or has failed."""
    errors, training = model.metadata["errors"], model.metadata["training"]
    shared = errors["train"].keys() & errors.get("valid", {}).keys()
    label = next((label.name for label in (FORCES, ENERGY) if label.name in shared), None)
    if label is None or training["outcome"] != "improved":
        return None
    train, valid = errors["train"][label]["mae"], errors["valid"][label]["mae"]
    if reason := _need_for_charges(model):
        remedy = "--charges"
    elif valid > OVERFITTED * train:
        remedy = "more data" if model.sizes.messages else "more data, or else --preset deep"
        reason = "the training frames fit much better than the validation frames"
    elif training["epochs"] < ENOUGH_EPOCHS:
        remedy = "more time"
        reason = (
            f"the fit had only {training['epochs']:.3g} epochs, and --resume with a larger budget goes on"
        )
    else:
        preset = LARGER_PRESET.get(model.metadata["options"]["preset"])
        remedy = f"a larger model (--preset {preset})" if preset else "a larger model (--messages 2)"
        if model.sizes.messages > 1:
            remedy = "a larger model (more --channels and --hidden)"
        reason = "even the training frames fit no better after many epochs"
    return f"What would help most is {remedy}: {reason}."


def _need_for_charges(model: Potential) -> str | None:
    if model.sizes.charges:
        return None
    is_polar = [
        electropositivities(np.array(outline["numbers"])).std() > POLAR
        and (outline["periodic"] or len(outline["numbers"]) > SMALL_MOLECULE * (1 + model.sizes.messages))
        for outline in model.metadata.get("sample", [])
    ]
    if sum(is_polar) > len(is_polar) / 2:
        return "the frames are polar or ionic, and such atoms feel each other beyond the cutoff"
    return None
