"""Every option, declared once. Flags, TOML keys and Python arguments all come from these fields.

This module imports nothing heavy, because `symmforce --help` reads it.
"""

import difflib
import math
import numbers
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.labels import LABELS, Label, all_forms, label_of

Group = TypeVar("Group")
Vector = tuple[float, float, float]
Counts = tuple[int, int, int]
CellFreedom = Literal["isotropic", "axes", "full"]
MAX_FIELD = 100.0  # V/Å, which is far more than any atom withstands


def option(default: Any, text: str, low: float | None = None, high: float | None = None) -> Any:
    """A field with its help text and, for a number, its inclusive range."""
    return field(default=default, metadata={"help": text, "low": low, "high": high})


def with_fields(extra: Mapping[str, tuple[Any, Any]]) -> Callable[[type[Group]], type[Group]]:
    """Add fields, each given as its type and its default, to a class that is about to become a dataclass."""

    def add(group: type[Group]) -> type[Group]:
        for name, (kind, default) in extra.items():
            group.__annotations__[name] = kind
            setattr(group, name, default)
        return group

    return add


def _key_option(form: str) -> Any:
    label = label_of(form)
    what = label.description if form == label.name else f"the {form}, if files have it for the {label.name}"
    return option(None, f"Key of {what}. Needed only if candidates differ; `none` leaves the label out.")


# Of a default weight. With less on their energies, the smallest cells would follow their stresses alone.
LEAST_WEIGHT_SHARE = 1 / 6


def _weight_option(label: Label) -> Any:
    text = f"Weight of {label.description} in the loss."
    if label.full_weight_atoms == 1:
        return option(label.weight, text, 0, 1e9)
    text += f" Default: {label.weight:g}, and less for frames of under {label.full_weight_atoms} atoms."
    return option(None, text, 0, 1e9)


@dataclass(frozen=True)
class ReadOptions:
    """What a file may leave unsaid: the units of its numbers, and the elements of its types."""

    energy_unit: str | None = option(
        None, "Unit of energies: eV (default; Hartree in input.data), meV, Hartree, Ry, kcal/mol or kJ/mol."
    )
    length_unit: str | None = option(
        None, "Unit of lengths: Angstrom (default; Bohr in input.data), Bohr or nm."
    )
    stress_unit: str | None = option(None, "Unit of stresses: energy/length³ (default), GPa, kbar or bar.")
    elements: str | None = option(None, "Elements of numbered types, in order, as in Si,O.")


@dataclass(frozen=True)
@with_fields({f"{form}_key": (str | None, _key_option(form)) for form in all_forms()})
class DataOptions(ReadOptions):
    """The options for reading and, as `energy_key` and so on, the keys that hold the labels."""

    dipole_unit: str | None = option(None, "Unit of dipoles: e·length (default), Debye or au.")

    def key_of(self, form: str) -> str | None:
        return getattr(self, f"{form}_key")

    def refuse_keys_of_charges(self) -> None:
        """For a model without charges."""
        for name, label in LABELS.items():
            if label.needs_charges and (self.key_of(name) or "none").lower() != "none":
                raise InputError(f"{name}_key is for a model with charges, which --charges gives")


@dataclass(frozen=True)
class ModelOptions:
    """The model. A size that is not given comes from the preset and the data."""

    preset: Literal["g1", "fast", "balanced", "accurate", "deep"] = option(
        "balanced", "Speed against accuracy."
    )
    cutoff: float | None = option(None, "Range of an atom's neighbourhood, in Å.", 0.5, 20)
    radial: int | None = option(None, "Radial functions for each pair of elements.", 1, 128)
    channels: int | None = option(None, "Channels that the density is mixed into.", 1, 256)
    l_max: int | None = option(None, "Highest angular degree; 0 leaves G1 alone.", 0, 8)
    shifts: int | None = option(None, "Channels that each channel is paired with in 3-body terms.", 1, 32)
    products: int | None = option(None, "Tensor products in a row; one gives 4- and 5-body terms.", 0, 4)
    l_product: int | None = option(None, "Highest angular degree inside the tensor products.", 0, 6)
    hidden: int | None = option(None, "Width of the atomic MLP.", 1, 1024)
    layers: int | None = option(None, "Hidden layers of the atomic MLP.", 1, 8)
    element_rank: int | None = option(None, "Weight matrices that the elements mix their own from.", 1, 32)
    zbl: bool = option(True, "ZBL repulsion below the data's distances, and the priors that go with it.")
    messages: int | None = option(None, "Rounds in which atoms see their neighbours' features.", 0, 3)
    l_message: int | None = option(None, "Highest angular degree of a message; 0 sends scalars.", 0, 2)
    charges: bool = option(False, "Learn charges: for ions, polar systems, dipoles and spectra.")


@dataclass(frozen=True)
@with_fields({f"{name}_weight": (float | None, _weight_option(label)) for name, label in LABELS.items()})
class FitOptions:
    """The schedule, the priors and, as `energy_weight` and so on, the weights of the labels in the loss."""

    epochs: int | None = option(None, "Passes over the data.", 1, 1e9)
    time: float | None = option(
        None, "Seconds to train for. Without --epochs or --time: until converged.", 1e-3, 1e9
    )
    valid_fraction: float = option(0.05, "Share of frames held out when there is no --valid.", 0, 0.9)
    batch_size: int | None = option(None, "Frames in a step. Default: about 256 atoms.", 1, 1e6)
    learning_rate: float = option(0.01, "Largest learning rate.", 1e-9, 1e9)
    regularization: float = option(
        1.0, "Factor on the L2 penalty, which follows the validation error.", 0, 1e3
    )
    seed: int = option(0, "Seed of the split, the starting weights and the order of frames.", 0, 2**63 - 1)
    keep_bad_frames: bool = option(False, "Train on frames whose labels contradict their structure, too.")
    dimer_prior: bool | None = option(None, "Train close dimers to repel. Default: as --zbl.")
    bond_prior: bool | None = option(None, "Train bonds to hold when stretched. Default: as --zbl.")
    dielectric_constant: float | None = option(
        None,
        "ε∞, which scales Born charges in a cell. Default: learned from their labels, or else 1.",
        1,
        1e4,
    )

    def weight_of(self, name: str, mean_size: float = math.inf) -> float:
        """A label's weight, in a set whose frames have so many atoms on average."""
        label, given = LABELS[name], getattr(self, f"{name}_weight")
        share = min(max(mean_size / label.full_weight_atoms, LEAST_WEIGHT_SHARE), 1)
        return share * label.weight if given is None else given


@dataclass(frozen=True)
class OutputOptions:
    """What a run writes beside the model."""

    report: bool = option(True, "An HTML page of errors and plots.")


@dataclass(frozen=True)
class ComputeOptions:
    """Where and how the model is evaluated."""

    device: str = option("auto", "cpu, cuda or cuda:N. auto takes a GPU for large work.")
    dtype: Literal["float32", "float64"] = option("float32", "Precision. Total energies are always float64.")
    backend: Literal["auto", "reference", "numba", "triton"] = option(
        "auto", "Kernels; auto: the device's own."
    )
    threads: int | None = option(None, "CPU threads. Default: as many as torch uses.", 1, 1024)
    neighbor_list: Literal["vesin", "ase"] = option(
        "vesin", "The library that finds neighbours; ase also replaces the engines' Verlet list."
    )


@dataclass(frozen=True)
class DynamicsOptions:
    """A simulation."""

    steps: int = option(1000, "Steps of the whole run, a resumed part included.", 0, 1e15)
    timestep: float = option(1.0, "In fs.", 1e-6, 1e3)
    temperature: float | None = option(None, "In K: of the thermostat, or in NVE of the start.", 0, 1e7)
    final_temperature: float | None = option(
        None, "In K: the thermostat goes to it at a steady rate.", 0, 1e7
    )
    ensemble: Literal["langevin", "csvr", "nve"] | None = option(
        None, "Default: langevin if a temperature is given. csvr keeps the dynamics, as transport needs."
    )
    friction: float = option(0.01, "Of the thermostat, in 1/fs.", 1e-9, 1e3)
    pressure: float | None = option(None, "In GPa: it adds a barostat.", -1e3, 1e4)
    cell: CellFreedom | None = option(None, "What the barostat changes. Default: isotropic.")  # noqa: RUF009
    barostat_time: float = option(
        1000.0, "In fs: the volume's relaxation time at a modulus of 10 GPa.", 1e-6, 1e15
    )
    free_center: bool | None = option(
        None, "Let the centre of mass move. Default: only if it does so in NVE."
    )
    repeat: Counts | None = option(None, "Copies of the start along each cell vector.", 1, 1e4)  # noqa: RUF009
    interval: int = option(100, "Steps between frames of the trajectory.", 1, 1e15)
    log_interval: int | None = option(None, "Steps between rows of the log. Default: as --interval.", 1, 1e15)
    dipole_interval: int | None = option(None, "Steps between rows of a log of the dipole.", 1, 1e15)
    heat_interval: int | None = option(None, "Steps between rows of a log of the heat current.", 1, 1e15)
    seed: int = option(0, "Seed of the starting velocities and the thermostat.", 0, 2**63 - 1)

    @property
    def thermostat(self) -> bool:
        return self.temperature is not None and self.ensemble != "nve"


@dataclass(frozen=True)
class RelaxOptions:
    """A search for the nearest minimum."""

    fmax: float = option(0.01, "In eV/Å: the largest force, and virial per atom in eV, to end at.", 1e-9, 1e3)
    cell: CellFreedom | None = option(None, "What of the cell relaxes too. Default: full under --pressure.")  # noqa: RUF009
    pressure: float | None = option(None, "In GPa.", -1e3, 1e4)
    steps: int = option(500, "Force calls after which a frame is given up.", 0, 1e9)

    @property
    def freedom(self) -> CellFreedom | None:
        """`cell`, or its default."""
        return self.cell or (None if self.pressure is None else "full")


@dataclass(frozen=True)
class CrystalOptions:
    """How a crystal's properties are found."""

    symprec: float = option(0.01, "In Å: how far atoms may lie from their symmetric places.", 1e-8, 1)
    supercell: float = option(14.0, "In Å: the least width of supercells and slabs.", 3, 100)
    max_temperature: float = option(1000.0, "In K: of the heat capacity and the thermal expansion.", 300, 1e4)


@dataclass(frozen=True)
class AnalysisOptions:
    """What a trajectory may leave unsaid."""

    skip: float | None = option(
        None, "In ps: the start to leave out. Default: until it has settled.", 0, 1e12
    )
    frame_time: float | None = option(None, "In fs: between frames that have no time_fs.", 1e-6, 1e12)


@dataclass(frozen=True)
class LearnOptions:
    """Learning from a calculator."""

    tolerance: float | None = option(
        None, "In eV/Å: of the errors on new labels. Default: 0.05, or in md 5% of the RMS force.", 1e-9, 1e3
    )
    max_labels: int = option(300, "Labels at which to stop in any case.", 1, 1e6)
    max_uncertainty: float | None = option(
        None, "In eV/Å: at which an atom is new. Default: ten times the tolerance.", 1e-9, 1e9
    )
    workers: int | None = option(None, "Calls of the teacher at a time.", 1, 1e4)
    timeout: float | None = option(None, "Seconds after which a call of the teacher is given up.", 1e-3, 1e9)
    fmax: float = option(0.01, "In eV/Å: the model's largest force at a minimum or on a path.", 1e-9, 1e3)
    keep_bad_frames: bool = option(False, "Train on the frames of --data that look wrong, too.")
    images: int = option(5, "Of a path, between its ends.", 1, 100)


@dataclass(frozen=True)
class GuardOptions:
    """What to do about atoms that the model does not know."""

    max_uncertainty: float | None = option(None, "In eV/Å, for any one atom.", 0, 1e9)
    on_uncertain: Literal["warn", "raise"] = option("warn", "Above that: warn once, or stop.")


@dataclass(frozen=True)
class FieldOptions:
    """What acts on a model with charges from outside."""

    electric_field: Vector | None = option(None, "A uniform field in V/Å, along x, y and z.")  # noqa: RUF009


@dataclass(frozen=True)
class SelectOptions:
    """A choice of frames to label."""

    count: int = option(50, "Frames to pick.", 1, 1e9)


@dataclass(frozen=True)
class ExportOptions:
    """How LAMMPS will evaluate the model."""

    dtype: Literal["float32", "float64"] = option("float32", "Precision. Total energies are always float64.")
    threads: int = option(1, "CPU threads of each rank, unless SYMMFORCE_THREADS is set.", 1, 1024)


TRAINING_GROUPS = (DataOptions, ModelOptions, FitOptions, OutputOptions, ComputeOptions)
LEARNING_GROUPS = (LearnOptions, DynamicsOptions, FieldOptions, ModelOptions, DataOptions, ComputeOptions)


def choose(group: type[Group], values: Mapping[str, Any], origin: str = "") -> Group:
    """One group of options, checked, from a mapping that may hold others too. None means the default."""
    given = [entry for entry in fields(group) if values.get(entry.name) is not None]  # type: ignore[arg-type]
    return group(**{entry.name: _checked(entry, values[entry.name], origin) for entry in given})


def options_of(group: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the values that belong to a group, unchecked."""
    return {entry.name: values[entry.name] for entry in fields(group) if entry.name in values}


def refuse_unknown(names: Iterable[str], groups: Iterable[type], origin: str = "") -> None:
    known = [entry.name for group in groups for entry in fields(group)]
    for name in names:
        if name not in known:
            hint = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name, known, 1))
            raise InputError(f"{origin}unknown option {name!r}{hint}")


def read_config(path: FilePath) -> dict[str, Any]:
    """Training options from a TOML file. The files that it names are relative to its own folder."""
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path}: is not a TOML file in UTF-8: {error}") from error
    values = {key.replace("-", "_"): value for key, value in table.items()}
    if len(values) < len(table):
        raise InputError(f"{path}: gives an option twice, once with - and once with _")
    files = {name: values.pop(name) for name in ("valid", "output", "init") if name in values}
    refuse_unknown(values, TRAINING_GROUPS, f"{path}: ")
    for group in TRAINING_GROUPS:
        choose(group, values, f"{path}: ")
    for name, value in files.items():
        listed = value if name == "valid" and isinstance(value, list) else [value]
        if not all(isinstance(file, str) for file in listed):
            raise InputError(f"{path}: {name} must be a file name, not {value!r}")
        paths = [Path(path).parent / file for file in listed]
        values[name] = paths if name == "valid" else paths[0]
    return values


def value_type(entry: Field) -> Any:
    """A field's type without its `| None`."""
    if get_origin(entry.type) in (Union, UnionType):
        return next(kind for kind in get_args(entry.type) if kind is not NoneType)
    return entry.type


def _checked(entry: Field, value: Any, origin: str) -> Any:
    kind = value_type(entry)
    if entry.name == "elements" and isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    if kind in (int, float):
        low, high = entry.metadata["low"], entry.metadata["high"]
        wanted = f"{'a whole number' if kind is int else 'a number'} from {low:g} to {high:g}"
        is_number = isinstance(value, numbers.Integral if kind is int else numbers.Real)
        if is_number and not isinstance(value, bool) and low <= value <= high:
            return kind(value)
    elif kind == Vector:
        wanted = f"three numbers from {-MAX_FIELD:g} to {MAX_FIELD:g}"
        parts = list(value) if isinstance(value, Iterable) else []
        if len(parts) == 3 and all(isinstance(x, numbers.Real) and abs(float(x)) <= MAX_FIELD for x in parts):
            return tuple(map(float, parts))
    elif kind == Counts:
        low, high = entry.metadata["low"], entry.metadata["high"]
        wanted = f"three whole numbers from {low:g} to {high:g}"
        parts = list(value) if isinstance(value, Iterable) else [value] * 3
        if len(parts) == 3 and all(isinstance(n, numbers.Integral) and low <= n <= high for n in parts):
            return tuple(map(int, parts))
    elif kind in (bool, str):
        wanted = "true or false" if kind is bool else "text"
        if isinstance(value, kind):
            return value
    else:
        wanted = "one of " + ", ".join(get_args(kind))
        if isinstance(value, str) and value in get_args(kind):
            return value
    raise InputError(f"{origin}{entry.name} must be {wanted}, not {value!r}")
