"""Finding a frame's labels among its fields, and converting them to eV and Å."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ase import Atoms
from ase.stress import voigt_6_to_full_3x3_stress

from symmforce.data.formats.text import excerpt, parse_reals
from symmforce.data.geometry import span
from symmforce.data.keys import Certainty, meaning_of
from symmforce.data.units import Conversion
from symmforce.errors import InputError
from symmforce.labels import ENERGY, STRESS, Label, all_forms, label_of
from symmforce.options.reading import DataOptions

NO_KEY = "none"  # As the value of --stress-key and its like, this leaves the label out.

_ENERGY_IN_WORDS = re.compile(r"(\b[Ee]nergy|\bE)[\s:=]+[-+]?\d+\.\d")  # as xtb and ORCA write it
_LARGEST = 1e15  # This is far above any label in any unit, and its square still fits float32.
_NO_VIRIAL = -1e6  # This is GPUMD's mark for a frame that has none.
_VOIGT = [0, 4, 8, 5, 2, 1]  # xx yy zz yz xz xy in a flat 3×3 matrix


@dataclass(frozen=True)
class Candidate:
    """A field that holds a label."""

    key: str
    form: str  # the quantity that the field holds
    value: np.ndarray  # in eV and Å and in the label's shape; a virial has become a stress


@dataclass
class Findings:
    """What the fields of one frame gave. The dictionaries are keyed by the names of the labels."""

    chosen: dict[str, Candidate] = field(default_factory=dict)
    used_keys: list[str] = field(default_factory=list)  # the chosen ones, and those that agree with them
    passed_over: dict[str, str] = field(default_factory=dict)  # for a missing label, a key that resembles it

    def add(self, other: "Findings") -> None:
        self.chosen |= other.chosen
        self.used_keys += other.used_keys
        self.passed_over |= other.passed_over


def named_keys(options: DataOptions) -> dict[str, str]:
    """The keys that the user chose, by the quantity that they hold."""
    return {form: str(key) for form in all_forms() if (key := options.key_of(form)) is not None}


def key_flag(form: str) -> str:
    return f"--{form.replace('_', '-')}-key"


def find_key(name: str, keys: list[str]) -> str | None:
    """`name` among the keys: as written, or else in another case."""
    return name if name in keys else next((key for key in keys if key.lower() == name.lower()), None)


def field_names(atoms: Atoms) -> list[str]:
    return [
        key
        for key in (*atoms.info, *atoms.arrays)
        if isinstance(key, str) and key not in ("numbers", "positions")
    ]


def find_labels(
    atoms: Atoms,
    keys: list[str],
    labels: Iterable[Label],
    named: dict[str, str],
    units: Conversion,
    location: str,
) -> Findings:
    """The `labels` among the fields `keys`, given the `named_keys`. The cell of `atoms` is in Å already."""
    findings = Findings()
    meanings = {key: meaning for key in keys if (meaning := meaning_of(key))}
    for label in labels:
        similar = [key for key, meaning in meanings.items() if meaning.form in label.forms]
        wanted = {form: named[form] for form in label.forms if form in named}
        if wanted and all(name.lower() == NO_KEY for name in wanted.values()):
            continue
        if wanted:
            found = [(key, form) for form, name in wanted.items() if (key := find_key(name, keys))]
        else:
            found = [(key, meanings[key].form) for key in similar if _is_label(atoms, key, label)]
            # Codes with smearing report both. ASE's `get_potential_energy` gives the other one, so we do too.
            found = [(key, form) for key, form in found if not meanings[key].is_free_energy] or found
        if marked := [key for key, _ in found if label is STRESS and _is_marked_missing(atoms, key)]:
            findings.used_keys += marked
            found = [(key, form) for key, form in found if key not in marked]
            similar = [key for key in similar if key not in marked]
        candidates = [_candidate(atoms, key, form, units, location) for key, form in found]
        for other in candidates[1:]:
            _check_agreement(candidates[0], other, location)
        findings.used_keys += [candidate.key for candidate in candidates]
        if not candidates and similar:
            findings.passed_over[label.name] = similar[0]
        elif candidates and not _is_placeholder(candidates[0], atoms):
            findings.chosen[label.name] = candidates[0]
        elif label is ENERGY and _ENERGY_IN_WORDS.search(str(atoms.info.get("comment", ""))):
            findings.passed_over[label.name] = "comment"
    return findings


def as_numbers(value: Any) -> np.ndarray | None:
    """A field's value as floats, or None if it is something else."""
    try:
        array = np.asarray(parse_reals(value) if isinstance(value, str) else value)
    except (ValueError, TypeError, RuntimeError):  # text, a ragged list, or a tensor that numpy cannot see
        return None
    return array.astype(float) if array.dtype.kind in "iuf" else None


def _raw_value(atoms: Atoms, key: str, label: Label) -> Any:
    in_arrays = key in atoms.arrays and (label.per_atom or key not in atoms.info)
    return atoms.arrays[key] if in_arrays else atoms.info[key]


def _shaped(atoms: Atoms, key: str, label: Label) -> np.ndarray | None:
    """A field in the label's shape, or None if it has another. A stress is still a whole 3×3 matrix."""
    array = as_numbers(_raw_value(atoms, key, label))
    if array is None:
        return None
    if label.per_atom:
        shape = len(atoms), *label.shape
        flat_shapes = (len(atoms), label.components), (len(atoms) * label.components,)
        return array.reshape(shape) if array.shape in (shape, *flat_shapes) else None
    if key not in atoms.info:  # It has a value for each atom, even if their count happens to fit.
        return None
    if label is STRESS:
        if array.size == 6:
            return voigt_6_to_full_3x3_stress(array.ravel())
        return array.reshape(3, 3) if array.size == 9 else None
    return array.reshape(label.shape) if array.size == label.components else None


def _expected_shape(label: Label) -> str:
    if label is STRESS:
        return "six or nine numbers"
    count = {1: "one number", 3: "three numbers"}.get(label.components, f"{label.components} numbers")
    return f"{count} for each atom" if label.per_atom else count


def _is_label(atoms: Atoms, key: str, label: Label) -> bool:
    meaning = meaning_of(key)
    if meaning is None or meaning.certainty is Certainty.RELATED:
        return False
    is_where_expected = key in (atoms.arrays if label.per_atom else atoms.info)
    # A setting such as calc_stress=T is no label.
    is_setting = isinstance(atoms.info.get(key), bool | np.bool_) and key.lower() != meaning.form
    if meaning.certainty is Certainty.SURE and is_where_expected and not is_setting:
        return True
    return _shaped(atoms, key, label) is not None


def _candidate(atoms: Atoms, key: str, form: str, units: Conversion, location: str) -> Candidate:
    label = label_of(form)
    value = _shaped(atoms, key, label)
    if value is None:
        raise InputError(
            f"{location}: {key} should be {_expected_shape(label)}, "
            f"but is {excerpt(_raw_value(atoms, key, label))}; "
            f"correct it, or choose another key with {key_flag(form)}"
        )
    if not np.abs(value).max() < _LARGEST:
        bad = value[~(np.abs(value) < _LARGEST)].flat[0]
        raise InputError(f"{location}: {key} holds {bad}; a label must be finite and below {_LARGEST:g}")
    if label is STRESS:
        return Candidate(key, form, _as_stress(value, atoms, key, form, units, location).take(_VOIGT))
    return Candidate(key, form, value * units.factor(key, form))


def _as_stress(
    tensor: np.ndarray, atoms: Atoms, key: str, form: str, units: Conversion, location: str
) -> np.ndarray:
    largest = np.abs(tensor).max()
    if largest == 0:
        return tensor
    volume = span(atoms.cell.array.tolist())
    if volume < 1e-10:
        raise InputError(
            f"{location}: has {key}, but no cell with a volume; add a Lattice, or leave the label out with "
            f"--{form}-key {NO_KEY}"
        )
    factor = units.factor(key, form) if form == "stress" else -units.factor(key, form) / volume
    # Rounding and numerical derivatives leave a little asymmetry; more means that the order is wrong.
    if (tensor - tensor.T).max() > 1e-2 * largest + 1e-6 / abs(factor):
        raise InputError(
            f"{location}: {key} is not symmetric; nine values are a 3×3 matrix, and six are xx yy zz yz xz xy"
        )
    return (tensor + tensor.T) * (factor / 2)


def _is_marked_missing(atoms: Atoms, key: str) -> bool:
    value = _shaped(atoms, key, STRESS)
    return value is not None and bool((value == _NO_VIRIAL).any())


def _is_placeholder(candidate: Candidate, atoms: Atoms) -> bool:
    """Tools that need a stress in every frame give zeros to molecules."""
    if candidate.form not in STRESS.forms or np.count_nonzero(candidate.value):
        return False
    return not atoms.pbc.any() or atoms.cell.volume < 1e-10


def _check_agreement(first: Candidate, second: Candidate, location: str) -> None:
    """Candidates may differ by the rounding of a text file, and no more."""
    tolerance = 1e-6 + 1e-3 * np.abs(first.value).max() if first.form in STRESS.forms else 1e-5
    difference = np.abs(first.value - second.value).max()
    if difference <= tolerance:
        return
    if np.abs(first.value + second.value).max() <= tolerance:
        cause = "imply values of opposite sign"
    elif first.form == second.form:
        cause = f"differ by {difference:.3g}"
    else:
        cause = "differ (virial = -stress × volume; is --stress-unit right?)"
    raise InputError(
        f"{location}: {first.key} and {second.key} {cause}; choose one with "
        f"{key_flag(first.form)} {first.key} or {key_flag(second.form)} {second.key}"
    )
