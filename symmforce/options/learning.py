"""The options of `learn` and `select`."""

from dataclasses import dataclass
from typing import Literal

from symmforce.errors import InputError
from symmforce.options.compute import ComputeOptions
from symmforce.options.declaring import OnResume, option
from symmforce.options.dynamics import BiasOptions, DynamicsOptions, FieldOptions, PrecisionOptions
from symmforce.options.free_energy import FreeEnergyOptions
from symmforce.options.reading import DataOptions
from symmforce.options.training import ModelOptions

FIGURES = "lattice", "elastic", "phonons", "expansion", "vacancies", "surfaces"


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
    workers: int | None = option(
        None,
        "Calls of the teacher at a time. Default: 1, or for a DFT code one on each core.",
        1,
        1e4,
        OnResume.OF_THE_MACHINE,
    )
    submit: Literal["now", "later"] = option(
        "now", "With later, it writes each round's inputs and a script, and exits."
    )
    fmax: float = option(0.01, "In eV/Å: the model's largest force at a minimum or on a path.", 1e-9, 1e3)
    keep_bad_frames: bool = option(False, "Train on the frames of --data that look wrong, too.")
    images: int | None = option(None, "Of a path, between its ends. Default: as its length needs.", 1, 100)


@dataclass(frozen=True)
class TeacherOptions:
    """The calls of a calculator."""

    on_resume = OnResume.CHANGEABLE

    timeout: float | None = option(None, "Seconds after which a call is given up.", 1e-3, 1e9)
    set: dict | None = option(None, "A setting of the calculator, as xc=PBEsol; may be repeated.")
    command: str | None = option(None, "Starts the program of an input file, as 'mpirun -np 4 pw.x'.")


@dataclass(frozen=True)
class FigureOptions:
    """Which of a crystal's figures are wanted."""

    on_resume = OnResume.CHANGEABLE

    figures: str | None = option(None, f"Some of {','.join(FIGURES)}. Default: all.")

    def wanted(self) -> frozenset[str]:
        """Return them with those that they rest on."""
        names = {name.strip().lower() for name in (self.figures or ",".join(FIGURES)).split(",")}
        names = {
            "vacancies" if name == "vacancy" else "surfaces" if name == "surface" else name for name in names
        }
        if unknown := sorted(names - set(FIGURES)):
            raise InputError(f"figures must be some of {', '.join(FIGURES)}, not {unknown[0]!r}")
        return frozenset({"lattice"} | names | ({"elastic", "phonons"} if "expansion" in names else set()))


@dataclass(frozen=True)
class SelectOptions:
    """A choice of frames to label."""

    count: int = option(50, "Frames to pick.", 1, 1e9)


LEARNING_GROUPS = (
    LearnOptions,
    TeacherOptions,
    FigureOptions,
    DynamicsOptions,
    BiasOptions,
    FreeEnergyOptions,
    PrecisionOptions,
    FieldOptions,
    ModelOptions,
    DataOptions,
    ComputeOptions,
)
