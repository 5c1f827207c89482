"""The chain of migrations, each of which takes a file's contents from one format version to the next.

To change what a file holds, append a migration here, and then run tests/stored/make.py. A new field of
`Architecture` needs a line such as `contents.model["architecture"]["ranges"] = 1`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from symmforce.storage.outcome import IMPROVEMENT


@dataclass(frozen=True)
class Contents:
    """What a file holds. A migration changes it in place."""

    tensors: dict[str, Tensor]
    description: dict[str, Any]

    @property
    def is_checkpoint(self) -> bool:
        return self.description["kind"] == "checkpoint"

    @property
    def model(self) -> dict[str, Any]:
        """The description of the model, wherever this kind of file keeps it."""
        return self.description["model"] if self.is_checkpoint else self.description


def _version_1_to_2(contents: Contents) -> None:
    """Version 2 added the uncertainty and the learning curve.

    A model may still lack both, so nothing changes.
    """


def _version_2_to_3(contents: Contents) -> None:
    """Version 3 has messages and charges, leaves bad frames out, rehearses, and says how a fit ended."""
    contents.model["architecture"] |= {"messages": 0, "l_message": 0, "charges": False}
    options = contents.model.get("options", {})
    if contents.is_checkpoint:
        options["keep_bad_frames"] = True  # The run must go on with the frames that it began with.
        options |= {"messages": None, "l_message": None, "charges": False}
        contents.description["run"]["rehearsed"] = []
    if training := contents.model.get("training"):
        epochs = training["epochs"] / (options.get("epochs") or math.inf)
        seconds = training["seconds"] / (options.get("time") or math.inf)
        training["fraction_done"] = min(1.0, max(epochs, seconds))
        losses = contents.model.get("history", {}).get("valid_loss")
        is_unimproved = losses and min(losses) >= IMPROVEMENT * losses[0] and not options.get("fine_tuning")
        training["outcome"] = "unimproved" if is_unimproved else "improved"


def _version_3_to_4(contents: Contents) -> None:
    """Version 4 fits the free energy, holds out blocks, stores the constants, and keeps no coordinates.

    The structures of an older model's sample are left for `load`, which needs the model to summarise them.
    """
    contents.model["architecture"] |= {"smearing": 1.35, "max_message_norm": 2.0, "readout_scale": 0.3}
    if options := contents.model.get("options"):
        options |= {"free_energy": False, "valid_blocks": False}
    if "sample" in contents.model:
        contents.model["sample_structures"] = contents.model.pop("sample")


def _version_4_to_5(contents: Contents) -> None:
    """Version 5 has the committee, which only the data can give. Zeros stand for none."""
    for name in [name for name in contents.tensors if name.endswith("uncertainty.probe")]:
        elements, features, _ = (probe := contents.tensors[name]).shape
        contents.tensors[name.removesuffix("probe") + "committee"] = probe.new_zeros(
            elements, features + 1, 16
        )


def _version_5_to_6(contents: Contents) -> None:
    """Version 6 may set a wall back from its pair's onset."""
    for name in [name for name in contents.tensors if name.endswith("repulsion.wall")]:
        wall = contents.tensors[name]
        contents.tensors[name.removesuffix("wall") + "setback"] = wall.new_zeros(wall.shape)


MIGRATIONS: list[Callable[[Contents], None]] = [
    _version_1_to_2,
    _version_2_to_3,
    _version_3_to_4,
    _version_4_to_5,
    _version_5_to_6,
]
FORMAT_VERSION = len(MIGRATIONS) + 1


def migrate(contents: Contents) -> None:
    """Bring the contents of a file of any older version up to FORMAT_VERSION."""
    for migration in MIGRATIONS[contents.description["format_version"] - 1 :]:
        migration(contents)
