"""The options of `learn` and `select`."""

from dataclasses import dataclass

from symmforce.options.compute import ComputeOptions
from symmforce.options.declaring import OnResume, option
from symmforce.options.dynamics import DynamicsOptions, FieldOptions, PrecisionOptions
from symmforce.options.reading import DataOptions
from symmforce.options.training import ModelOptions


@dataclass(frozen=True)
class LearnOptions:
    """Learning from a calculator."""

    on_resume = OnResume.CHANGEABLE

    tolerance: float | None = option(
        None, "In eV/Å: of the errors on new labels. Default: 0.05, or in md 5% of the RMS force.", 1e-9, 1e3
    )
    max_labels: int | None = option(
        None, "Labels at which to stop in any case. Default: 300, or more if they are quick.", 1, 1e6
    )
    max_uncertainty: float | None = option(
        None, "In eV/Å: at which an atom is new. Default: ten times the tolerance.", 1e-9, 1e9
    )
    workers: int | None = option(None, "Calls of the teacher at a time.", 1, 1e4, OnResume.OF_THE_MACHINE)
    fmax: float = option(0.01, "In eV/Å: the model's largest force at a minimum or on a path.", 1e-9, 1e3)
    keep_bad_frames: bool = option(False, "Train on the frames of --data that look wrong, too.")
    images: int | None = option(None, "Of a path, between its ends. Default: as its length needs.", 1, 100)


@dataclass(frozen=True)
class TeacherOptions:
    """The calls of a calculator."""

    on_resume = OnResume.CHANGEABLE

    timeout: float | None = option(None, "Seconds after which a call is given up.", 1e-3, 1e9)


@dataclass(frozen=True)
class SelectOptions:
    """A choice of frames to label."""

    count: int = option(50, "Frames to pick.", 1, 1e9)


LEARNING_GROUPS = (
    LearnOptions,
    TeacherOptions,
    DynamicsOptions,
    PrecisionOptions,
    FieldOptions,
    ModelOptions,
    DataOptions,
    ComputeOptions,
)
