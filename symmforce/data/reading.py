"""From files and `ase.Atoms` to labelled frames in eV and Å."""

import logging
import math
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from ase import Atoms

from symmforce.data.checks.units import unit_doubts
from symmforce.data.formats import Convert, read_contents
from symmforce.data.formats.ase_io import detached
from symmforce.data.formats.contents import describe_losses
from symmforce.data.formats.smiles import from_smiles
from symmforce.data.frame import IN_MEMORY, Frame, location_of
from symmforce.data.labelling.declared_units import convert_in_place
from symmforce.data.labelling.labeller import Labeller, StoredLabels
from symmforce.data.spool import Spool
from symmforce.data.units import Conversion, conversion
from symmforce.errors import DataWarning, InputError
from symmforce.files import FilePath
from symmforce.labels import labels_to_show
from symmforce.options.declaring import refuse_unknown
from symmforce.options.reading import DataOptions, ReadOptions

logger = logging.getLogger(__name__)

Source = FilePath | Atoms | Iterable[FilePath | Atoms]
_NO_OPTIONS = DataOptions()
FRAME_BYTES, ATOM_BYTES = 3000, 60  # about what a frame takes in memory, and each of its atoms


def read(source: Source, **data_options: Any) -> list[Atoms]:
    """Read files or folders into `ase.Atoms` in eV and Å, with energy, forces and stress attached.

    The options are `energy_key`, `forces_key`, `stress_key`, `virial_key`, `energy_unit`, `length_unit`,
    `stress_unit` and `elements`. Other fields stay in `info` and `arrays`. As in ASE, the energy is that
    without smearing, though a fit to these frames takes their free energy.
    """
    refuse_unknown(data_options, [DataOptions])
    options = DataOptions(**data_options)
    frames = load_frames(source, replace(options, free_energy=False))
    for frame in frames:
        frame.atoms.calc = StoredLabels(frame, options)
    return [frame.atoms for frame in frames]


def load_frames(
    source: Source,
    options: DataOptions = _NO_OPTIONS,
    max_bytes: float = math.inf,
    watch: Callable[[Frame], None] = lambda frame: None,
    charges: bool = False,
    refuses_wrong_units: bool = False,
) -> list[Frame]:
    """The frames of files and Atoms, in order. The Atoms are left as they are.

    Once the frames take `max_bytes` bytes, the rest keep their atoms and labels on disk. `watch` sees each
    frame as soon as it is read. With `charges`, dipoles and Born charges are labels too.
    """
    labeller = Labeller(options, charges)
    spool = Spool(("atoms", "labels"), max_bytes)

    def spooled(frame: Frame) -> Frame:
        watch(frame)
        spool.add(frame, FRAME_BYTES + ATOM_BYTES * len(frame.atoms))
        return frame

    frames: list[Frame] = []
    for index, item in enumerate(listed(source)):
        if isinstance(item, Atoms):
            frames.append(spooled(labeller.from_memory(item, index)))
        else:
            frames += _read_path(item, options, lambda *found: spooled(labeller.label(*found)))
    if not frames:
        raise InputError("no frames were given")
    labeller.check_named_keys(list(_by_file(frames)))
    messages = list(labeller.warnings())
    for file, group in _by_file(frames if refuses_wrong_units else labeller.new_frames).items():
        for doubt in unit_doubts(group):
            if refuses_wrong_units and doubt.is_plain:
                raise InputError(f"{file}: {doubt.message}")
            messages.append(f"{file}: {doubt.message}")
    for message in messages:
        warnings.warn(message, DataWarning, stacklevel=2)
    return frames


def structures_of(source: Source, options: ReadOptions = _NO_OPTIONS) -> list[tuple[str, Atoms]]:
    """Each structure in eV and Å, after what a message calls it. No label is chosen or checked."""

    def located(atoms: Atoms, file: str, index: int, has_fixed_units: bool) -> tuple[str, Atoms]:
        if not has_fixed_units:
            convert_in_place(atoms, options)
        return location_of(file, index), atoms

    found: list[tuple[str, Atoms]] = []
    for index, item in enumerate(listed(source)):
        if not isinstance(item, Atoms):
            molecule = molecule_named(item)
            found += [(str(item), molecule)] if molecule else _read_path(item, options, located)
        elif conversion(options) == Conversion():
            found.append((location_of(IN_MEMORY, index), item))
        else:
            found.append(located(detached(item), IN_MEMORY, index, False))
    return found


def molecule_named(name: FilePath | Atoms) -> Atoms | None:
    """Return the molecule whose SMILES stands in place of a file, if one does."""
    if isinstance(name, Atoms) or os.path.lexists(name) or not (atoms := from_smiles(str(name))):
        return None
    logger.info("%s is no file, and is taken as the SMILES of %s.", name, atoms.get_chemical_formula())
    return atoms


def _read_path(path: FilePath, options: ReadOptions, convert: Convert) -> list[Any]:
    """The converted structures of a file or a folder, with one warning for all steps that are left out."""
    files = read_contents(path, options, convert)
    if losses := describe_losses(files):
        name = files[0].file if len(files) == 1 else os.fspath(path)
        warnings.warn(f"{name}: {losses}", DataWarning, stacklevel=3)
    return [structure for contents in files for structure in contents.structures]


def describe_keys(frames: list[Frame]) -> list[str]:
    """One line for each file: which keys gave which label, in how many frames."""
    lines = []
    for file, group in _by_file(frames).items():
        parts = []
        for label in labels_to_show(name for frame in group for name in frame.keys):
            counts = Counter(frame.keys[label] for frame in group if label in frame.keys)
            sources = " and ".join(f"{key} ({count})" for key, count in counts.items())
            parts.append(f"{label} from {sources}" if counts else f"no {label}")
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
