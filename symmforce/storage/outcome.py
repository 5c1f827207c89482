"""How the fit of a model ended, as its metadata keeps it under `training`."""

from collections.abc import Mapping
from typing import Any, Literal

Outcome = Literal["improved", "unimproved", "diverged"]

# A model is better than its start if its validation loss is under this share of the first.
IMPROVEMENT = 0.95


def shortcomings(metadata: Mapping[str, Any]) -> str | None:
    """What a user must know before trusting the model, as the end of a sentence that begins "the model"."""
    training = metadata.get("training", {})
    is_fine_tuned = metadata.get("options", {}).get("fine_tuning")
    start = "the model that it was fine-tuned from" if is_fine_tuned else "its untrained start"
    found = []
    if training.get("outcome", "improved") != "improved":
        found.append(f"is no better than {start}")
    if training.get("outcome") == "diverged":
        found.append("comes from a fit that diverged (try a smaller --learning-rate)")
    if (fraction := training.get("fraction_done", 1)) < 1:
        found.append(f"is unfinished: its fit stopped at {int(100 * fraction)}%, and --resume goes on")
    if metadata.get("learning", {}).get("stopped", "converged") is None:
        found.append("is unfinished: learn has not yet tested it, and --resume goes on")
    return ", and ".join(found) or None
