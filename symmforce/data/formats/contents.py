"""What a file gave, and the message about what it did not."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

_NAMED = 3  # A message names this many files or reasons, and counts the others.


@dataclass(frozen=True)
class Contents:
    file: str
    structures: list[Any]  # as the caller has converted them
    left_out: Counter[str] = field(default_factory=Counter)  # steps of a calculation, by the reason
    remarks: Counter[str] = field(default_factory=Counter)  # structures, by what is doubtful about them
    is_cut_off: bool = False


def describe_losses(files: list[Contents]) -> str:
    """One sentence that counts the steps which gave no frame. It is empty if nothing is amiss."""
    parts = []
    if left_out := sum((contents.left_out for contents in files), Counter[str]()):
        total = left_out.total() + sum(len(contents.structures) for contents in files)
        reasons = _listed([f"{count} {reason}" for reason, count in left_out.most_common()], 2 * _NAMED)
        parts.append(f"left out {left_out.total()} of {total} steps: {reasons}")
    remarks = sum((contents.remarks for contents in files), Counter[str]())
    parts += [f"kept {count} {remark}" for remark, count in remarks.items()]
    if len(files) == 1:
        if files[0].is_cut_off:
            parts.append("the file is cut off, or its run did not finish")
        return "; ".join(parts)
    groups = {
        "steps are left out of": [contents.file for contents in files if contents.left_out],
        "cut off:": [contents.file for contents in files if contents.is_cut_off],
        "no step in": [contents.file for contents in files if not (contents.structures or contents.left_out)],
    }
    parts += [f"{words} {_listed(names, _NAMED)}" for words, names in groups.items() if names]
    return "; ".join(parts)


def _listed(items: list[str], limit: int) -> str:
    text = ", ".join(items[:limit])
    return f"{text} and {len(items) - limit} more" if len(items) > limit else text
