"""The options that a run goes on with, as each one's `OnResume` says."""

from collections.abc import Iterable, Mapping
from dataclasses import Field, fields
from typing import Any

from symmforce.errors import InputError
from symmforce.options.declaring import OnResume, checked_value, without_none

Values = Mapping[str, Any]  # options by name, in which None stands for the default


def kept_options(values: Values, groups: Iterable[type]) -> dict[str, Any]:
    """Return those of the values that a run stores for going on."""
    names = [entry.name for entry, rule in _rules(groups) if rule is not OnResume.OF_THE_MACHINE]
    return {name: values[name] for name in names if values.get(name) is not None}


def fixed_options(values: Values, groups: Iterable[type]) -> dict[str, Any]:
    """Return the options that must not change while a run goes on, with their defaults filled in."""
    fixed = [entry for entry, rule in _rules(groups) if rule is OnResume.FIXED]
    return {
        entry.name: checked_value(entry, values[entry.name]) if entry.name in values else entry.default
        for entry in fixed
    }


def resumed_options(given: Values, stored: Values, groups: Iterable[type], run: object) -> dict[str, Any]:
    """Return the given options over the stored ones, and refuse a change to a fixed one."""
    for entry, rule in _rules(groups):
        if rule is not OnResume.FIXED or given.get(entry.name) is None:
            continue
        now = checked_value(entry, given[entry.name])
        before = stored.get(entry.name)
        before = entry.default if before is None else checked_value(entry, before, f"{run}: ")
        if now != before:
            was = "the default" if before is None else f"{entry.name} = {before!r}"
            raise InputError(
                f"{run}: was begun with another {entry.name}: it has {was}, and cannot go on with {now!r}"
            )
    return kept_options(stored, groups) | without_none(given)


def _rules(groups: Iterable[Any]) -> list[tuple[Field, OnResume]]:
    return [
        (entry, entry.metadata["on_resume"] or group.on_resume) for group in groups for entry in fields(group)
    ]
