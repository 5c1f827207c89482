"""What a workflow returns: typed fields to compute with, and the same figures as JSON can hold them."""

import math
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import numpy as np


def optional() -> Any:
    """A field whose key is left out while it is None."""
    return field(default=None, kw_only=True, metadata={"is_optional": True})


def under_key(key: str) -> Any:
    """A field whose key is not its name."""
    return field(metadata={"key": key})


def as_plain(value: Any) -> Any:
    """Dataclasses become dicts, arrays become lists, and a number that is not finite becomes None."""
    if is_dataclass(value):
        shown = [
            e
            for e in fields(value)
            if not e.metadata.get("is_optional") or getattr(value, e.name) is not None
        ]
        value = {entry.metadata.get("key", entry.name): getattr(value, entry.name) for entry in shown}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True, eq=False)
class Result(dict):
    """As a dict, it is what its command prints with `--json`. Its attributes are the same, with types."""

    notes: list[str] = field(kw_only=True)  # what the reader must know, in whole sentences

    def __post_init__(self) -> None:
        self.update(as_plain(self))

    def table(self) -> list[list[str]]:
        """A header, and a row for each figure."""
        raise NotImplementedError
