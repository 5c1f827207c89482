"""From files and `ase.Atoms` to labelled frames in eV and Å."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ase import Atoms

from symmforce.data.checks.units import unit_warnings
from symmforce.data.formats import read_structures
from symmforce.data.frame import IN_MEMORY, Frame, location_of
from symmforce.data.labelling.labeller import Labeller, StoredLabels
from symmforce.errors import DataWarning, InputError
from symmforce.files import FilePath
from symmforce.labels import LABELS
from symmforce.options import DataOptions, refuse_unknown

Source = FilePath | Atoms | Iterable[FilePath | Atoms]
_NO_OPTIONS = DataOptions()


def read(source: Source, **data_options: str | None) -> list[Atoms]:
    """Read one or more files into `ase.Atoms` in eV and Å, with energy, forces and stress attached.

    The options are `energy_key`, `forces_key`, `stress_key`, `virial_key`, `energy_unit`, `length_unit` and
    `stress_unit`. Other fields stay in `info` and `arrays`.
    """
    refuse_unknown(data_options, [DataOptions])
    options = DataOptions(**data_options)
    frames = load_frames(source, options)
    for frame in frames:
        frame.atoms.calc = StoredLabels(frame, options)
    return [frame.atoms for frame in frames]


def load_frames(source: Source, options: DataOptions = _NO_OPTIONS) -> list[Frame]:
    """The frames of files and Atoms, in order. The Atoms are left as they are."""
    labeller = Labeller(options)
    frames: list[Frame] = []
    for index, item in enumerate(listed(source)):
        if isinstance(item, Atoms):
            frames.append(labeller.from_memory(item, index))
        else:
            structures = read_structures(item, options)
            frames += [
                labeller.label(atoms, os.fspath(item), number) for number, atoms in enumerate(structures)
            ]
    if not frames:
        raise InputError("no frames were given")
    labeller.check_named_keys(list(_by_file(frames)))
    messages = list(labeller.warnings())
    for file, group in _by_file(labeller.new_frames).items():
        messages += [f"{file}: {message}" for message in unit_warnings(group, options)]
    for message in messages:
        warnings.warn(message, DataWarning, stacklevel=2)
    return frames


def structures_of(source: Source) -> list[tuple[str, Atoms]]:
    """Each structure, after what a message calls it. Labels are not looked at."""
    found = []
    for index, item in enumerate(listed(source)):
        if isinstance(item, Atoms):
            found.append((location_of(IN_MEMORY, index), item))
        else:
            found += [
                (location_of(os.fspath(item), k), atoms) for k, atoms in enumerate(read_structures(item))
            ]
    return found


def describe_keys(frames: list[Frame]) -> list[str]:
    """One line for each file: which keys gave which label, in how many frames."""
    lines = []
    for file, group in _by_file(frames).items():
        parts = []
        for label in LABELS:
            counts = Counter(frame.keys[label] for frame in group if label in frame.keys)
            sources = " and ".join(f"{key} ({count})" for key, count in counts.items())
            parts.append(f"{label} from {sources}" if counts else f"no {label}")
        if any("free_energy" in frame.atoms.info for frame in group):
            parts.append("free_energy not used")
        lines.append(f"{file}: {', '.join(parts)}")
    return lines


def _by_file(frames: list[Frame]) -> dict[str, list[Frame]]:
    groups: dict[str, list[Frame]] = {}
    for frame in frames:
        groups.setdefault(frame.file, []).append(frame)
    return groups


def listed(source: Any) -> list[FilePath | Atoms]:
    """A `Source` as a list of its paths and Atoms."""
    single = str | os.PathLike | Atoms
    items = list(source) if isinstance(source, Iterable) and not isinstance(source, single) else [source]
    for item in items:
        if not isinstance(item, single):
            raise InputError(
                f"expected a path, an ase.Atoms or a list of those, but got {type(item).__name__}"
            )
    return items
