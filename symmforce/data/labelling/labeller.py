"""Turning structures into labelled frames."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.data import chemical_symbols
from ase.units import Hartree

from symmforce.data.formats.ase_io import check_results_are_current, detached
from symmforce.data.formats.outputs.cp2k_trajectory import COMMENT_KEYS
from symmforce.data.frame import IN_MEMORY, Frame, location_of
from symmforce.data.geometry import check_structure
from symmforce.data.keys import meaning_of
from symmforce.data.labelling.candidates import (
    NO_KEY,
    Findings,
    field_names,
    find_key,
    find_labels,
    key_flag,
    named_keys,
)
from symmforce.data.labelling.declared_units import Declarations, scale_lengths, take_declarations
from symmforce.data.labelling.free_energy import smearing_of, with_free_energy
from symmforce.data.labelling.placeholders import drop_zero_placeholders
from symmforce.data.labelling.unit_advice import doubts_about
from symmforce.data.labelling.weights import find_weights
from symmforce.data.units import Conversion, conversion
from symmforce.errors import InputError
from symmforce.labels import BORN_CHARGES, LABELS, Label, label_of
from symmforce.options.reading import DataOptions

_ATOMIC_NUMBERS = frozenset(range(1, len(chemical_symbols)))
_ASE_NAMES = {BORN_CHARGES.name: "born_effective_charges"}


class StoredLabels(SinglePointCalculator):
    """The labels that `read` attaches.

    They remember their origin, so they are not converted a second time.
    """

    def __init__(self, frame: Frame, options: DataOptions) -> None:
        results = {_ASE_NAMES.get(name, name): value for name, value in frame.labels.items()}
        super().__init__(frame.atoms, **(results | {"energy": frame.energy}))
        self.smearing = smearing_of(frame) if options.fits_free_energy else None
        self.assumed_units = frame.assumed_units
        self.file = frame.file
        self.index = frame.index
        self.keys = frame.keys
        self.options = options
        self.units = frame.units
        self.other_fields = frozenset(field_names(frame.atoms))

    def forms(self) -> dict[str, str]:
        """The quantity that gave each label."""
        named = {key.lower(): form for form, key in named_keys(self.options).items()}
        forms = {}
        for label, key in self.keys.items():
            meaning = meaning_of(key)
            forms[label] = named.get(key.lower(), meaning.form if meaning else label)
        return forms


class Labeller:
    """Labels frames one by one, and keeps what can be judged only when all are in."""

    def __init__(self, options: DataOptions, charges: bool) -> None:
        self.options = options
        self.labels = _sought(options, charges)
        self.units = conversion(options)
        self.named = named_keys(options)
        self.fields_seen: dict[str, None] = {}  # an ordered set
        self.passed_over: Counter[tuple[str, str, str]] = Counter()  # frames, by file, label and key
        self.cp2k_files: dict[str, None] = {}
        self.placeholders: Counter[tuple[str, str]] = Counter()  # frames, by file and labels
        self.doubts: dict[str, None] = {}
        self.new_frames: list[Frame] = []  # those that `read` has not warned of already

    def from_memory(self, original: Atoms, index: int) -> Frame:
        """The frame of a user's Atoms, which are left as they are."""
        stored = original.calc if isinstance(original.calc, StoredLabels) else None
        location = location_of(stored.file, stored.index) if stored else location_of(IN_MEMORY, index)
        check_structure(original, location)
        check_results_are_current(original, location)
        atoms = detached(original)
        return self._restore(atoms, stored, location) if stored else self.label(atoms, IN_MEMORY, index)

    def label(self, atoms: Atoms, file: str, index: int, has_fixed_units: bool = False) -> Frame:
        """Take the labels out of `atoms`, which becomes the frame's own."""
        declared = take_declarations(atoms.info)
        keys = field_names(atoms)
        self.fields_seen.update(dict.fromkeys(keys))
        units = Conversion() if has_fixed_units else declared.over(self.units, self.options)
        if self.options.energy_unit is None and _is_cp2k(keys) and not declared.factors:
            units = replace(units, energy=Hartree)
            self.cp2k_files[file] = None
        scale_lengths(atoms, units)
        location = location_of(file, index)
        _check_elements(atoms, location)
        findings = find_labels(atoms, keys, self.labels, self.named, units, location)
        self.passed_over.update((file, label, key) for label, key in findings.passed_over.items())
        if zeros := drop_zero_placeholders(findings, atoms):
            self.placeholders[file, " and ".join(zeros)] += 1
        for doubt in doubts_about(declared, units, findings, self.options):
            self.doubts[f"{file}: {doubt}"] = None
        forms = {label: candidate.form for label, candidate in findings.chosen.items()}
        frame = _frame(atoms, findings, forms, file, index, units)
        if self.options.fits_free_energy:
            frame = with_free_energy(frame, smearing_of(frame))
        if not has_fixed_units:
            frame = replace(frame, assumed_units=self._assumed_units(declared))
        self.new_frames.append(frame)
        return frame

    def _assumed_units(self, declared: Declarations) -> tuple[str, ...]:
        """The quantities whose units neither the frame nor an option gives."""
        known = {"energy" if quantity == "forces" else quantity for quantity in declared.factors}
        return tuple(quantity for quantity in self.options.unnamed_units() if quantity not in known)

    def _restore(self, atoms: Atoms, stored: StoredLabels, location: str) -> Frame:
        """A frame from `read`, with whatever labels and weights the user has set since."""
        settled = _sought(stored.options, charges=False)
        for form, name in self.named.items():
            if label_of(form) in settled and name not in (
                stored.options.key_of(form),
                stored.keys.get(label_of(form).name, name),
            ):
                raise InputError(f"{location}: its labels are settled; give {form}_key to symmforce.read")
        for quantity in ("energy", "length", "stress"):
            factor = getattr(self.units, quantity)
            applied = getattr(conversion(stored.options), quantity)
            if getattr(self.options, f"{quantity}_unit") and factor not in (1, applied):
                raise InputError(
                    f"{location}: is in eV and Å already; give {quantity}_unit to symmforce.read"
                )
        self.fields_seen.update(dict.fromkeys([*stored.keys.values(), *named_keys(stored.options).values()]))
        keys = [key for key in field_names(atoms) if key not in stored.other_fields]
        findings = find_labels(
            atoms, keys, [label for label in self.labels if label in settled], {}, Conversion(), location
        )
        # `read` has left the labels of charges among the other fields, in the file's units.
        units = replace(stored.units, declared={**self.units.declared, **stored.units.declared})
        self.fields_seen.update(dict.fromkeys(stored.other_fields))
        others = [label for label in self.labels if label not in settled]
        findings.add(find_labels(atoms, field_names(atoms), others, self.named, units, location))
        frame = _frame(atoms, findings, stored.forms(), stored.file, stored.index, units)
        frame = replace(
            frame,
            keys={label: stored.keys.get(label, key) for label, key in frame.keys.items()},
            assumed_units=tuple(set(stored.assumed_units).intersection(self.options.unnamed_units())),
        )
        return with_free_energy(frame, stored.smearing) if self.options.fits_free_energy else frame

    def check_named_keys(self, files: list[str]) -> None:
        """Refuse a key that an option names and no frame has."""
        seen = list(self.fields_seen)
        for form, name in self.named.items():
            if name.lower() != NO_KEY and find_key(name, seen) is None:
                listed = ", ".join(sorted(seen, key=lambda key: meaning_of(key) is None)[:20]) or "none"
                raise InputError(
                    f"{', '.join(files[:3])}: no frame has {name!r}, "
                    f"which {key_flag(form)} names; the keys are: {listed}"
                )

    def warnings(self) -> Iterator[str]:
        """Messages about fields that look like a label but gave none, and about labels that are in doubt."""
        yield from self.doubts
        for (file, labels), count in self.placeholders.items():
            yield (
                f"{file}: {labels} of exactly 0 in {count} of its frames, whose bonds do not balance, "
                "are placeholders and no labels; they are left out"
            )
        for (file, label, key), count in self.passed_over.items():
            advice = "write it as energy=..." if key == "comment" else f"{key_flag(label)} chooses the key"
            yield f"{file}: no {label} in {count} of its frames; their {key} was not taken for it ({advice})"
        for file in self.cp2k_files:
            yield (
                f"{file}: CP2K's energy was converted from Hartree (--energy-unit overrides that); "
                "frames without a Lattice count as molecules; name the run's log to get its cell and forces"
            )


def _sought(options: DataOptions, charges: bool) -> list[Label]:
    """Dipoles and Born charges stay ordinary fields, unless a model has charges or an option names them."""
    return [
        label for label in LABELS.values() if charges or not label.needs_charges or options.key_of(label.name)
    ]


def _is_cp2k(keys: list[str]) -> bool:
    """Whether the only label is that of CP2K's own comment line, in its xyz or its extxyz."""
    labels = [key for key in keys if meaning_of(key)]
    return any(step in keys and labels == [energy] for step, _, energy in COMMENT_KEYS)


def _check_elements(atoms: Atoms, location: str) -> None:
    if len(atoms) == 0:
        raise InputError(f"{location}: has no atoms")
    if not _ATOMIC_NUMBERS.issuperset(atoms.numbers.tolist()):
        raise InputError(f"{location}: has an atom that is no element, such as a dummy atom X")


def _frame(
    atoms: Atoms, findings: Findings, forms: Mapping[str, str], file: str, index: int, units: Conversion
) -> Frame:
    for fields in (atoms.info, atoms.arrays):
        for key in findings.used_keys:
            fields.pop(key, None)
        # ASE cannot write Atoms that have one of these keys both here and in their calculator.
        for key in findings.chosen:
            if key in fields:
                fields[f"unused_{key}"] = fields.pop(key)
    weight, label_weights = find_weights(atoms.info, forms, location_of(file, index))
    config_type = find_key("config_type", field_names(atoms))
    return Frame(
        atoms=atoms,
        labels={label: candidate.value for label, candidate in findings.chosen.items()},
        keys={label: candidate.key for label, candidate in findings.chosen.items()},
        weight=weight,
        label_weights=label_weights,
        config_type=str(atoms.info.get(config_type, "")),
        file=file,
        index=index,
        units=units,
    )
