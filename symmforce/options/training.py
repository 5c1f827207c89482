"""The options of `train`, and the TOML file that may hold them."""

import math
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.labels import LABELS, Label
from symmforce.options.borrowing import BorrowOptions
from symmforce.options.compute import ComputeOptions
from symmforce.options.declaring import OnResume, choose, option, refuse_unknown, with_fields
from symmforce.options.reading import DataOptions

# Of a default weight. With less on their energies, the smallest cells would follow their stresses alone.
LEAST_WEIGHT_SHARE = 1 / 6


def _weight_option(label: Label) -> Any:
    text = f"Weight of {label.description} in the loss."
    if label.full_weight_atoms == 1:
        return option(label.weight, text, 0, 1e9)
    text += f" Default: {label.weight:g}, and less for frames of under {label.full_weight_atoms} atoms."
    return option(None, text, 0, 1e9)


@dataclass(frozen=True)
class ModelOptions:
    """The model. A size that is not given comes from the preset and the data."""

    on_resume = OnResume.FIXED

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
    charges: bool | None = option(None, "Learn charges: for ions, polar systems, dipoles and spectra.")


@dataclass(frozen=True)
@with_fields({f"{name}_weight": (float | None, _weight_option(label)) for name, label in LABELS.items()})
class FitOptions:
    """The schedule, the priors and, as `energy_weight` and so on, the weights of the labels in the loss."""

    on_resume = OnResume.FIXED

    epochs: int | None = option(None, "Passes over the data.", 1, 1e9, OnResume.CHANGEABLE)
    time: float | None = option(
        None,
        "Seconds to train for. Without --epochs or --time: until converged.",
        1e-3,
        1e9,
        OnResume.CHANGEABLE,
    )
    valid_fraction: float = option(0.05, "Share of frames held out when there is no --valid.", 0, 0.9)
    valid_blocks: bool = option(True, "Hold out whole blocks of a trajectory, and cross-validate few frames.")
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
        "ε∞, for the dipoles and Born charges of bulk matter. Default: learned from their labels.",
        1,
        1e4,
    )

    def weight_of(self, name: str, mean_size: float = math.inf) -> float:
        """A label's weight, in a set whose frames have the given mean number of atoms."""
        label, given = LABELS[name], getattr(self, f"{name}_weight")
        share = min(max(mean_size / label.full_weight_atoms, LEAST_WEIGHT_SHARE), 1)
        return share * label.weight if given is None else given


@dataclass(frozen=True)
class OutputOptions:
    """What a run writes beside the model."""

    on_resume = OnResume.OF_THE_MACHINE

    report: bool = option(True, "An HTML page of errors and plots.")


TRAINING_GROUPS = (DataOptions, ModelOptions, FitOptions, BorrowOptions, OutputOptions, ComputeOptions)
FILE_LISTS = "valid", "baseline_data", "pool_start"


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
    files = {name: values.pop(name) for name in ("output", "init", "baseline", *FILE_LISTS) if name in values}
    refuse_unknown(values, TRAINING_GROUPS, f"{path}: ")
    for group in TRAINING_GROUPS:
        choose(group, values, f"{path}: ")
    for name, value in files.items():
        listed = value if name in FILE_LISTS and isinstance(value, list) else [value]
        if not all(isinstance(file, str) for file in listed):
            raise InputError(f"{path}: {name} must be a file name, not {value!r}")
        paths = [Path(path).parent / file for file in listed]
        values[name] = paths if name in FILE_LISTS else paths[0]
    if "baseline" in files:  # It is a calculator's name, of which only FILE.py:NAME has a file in it.
        values["baseline"] = str(values["baseline"]) if ".py:" in files["baseline"] else files["baseline"]
    return values
