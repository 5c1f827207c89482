"""The chain of migrations, each of which takes a file's contents from one format version to the next.

To change what a file holds, append a migration here, and then run tests/stored/make.py. A new field of
`Architecture` needs a line such as `contents.model["architecture"]["messages"] = 0`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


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


MIGRATIONS: list[Callable[[Contents], None]] = [_version_1_to_2]
FORMAT_VERSION = len(MIGRATIONS) + 1


def migrate(contents: Contents) -> None:
    """Bring the contents of a file of any older version up to FORMAT_VERSION."""
    for migration in MIGRATIONS[contents.description["format_version"] - 1 :]:
        migration(contents)
