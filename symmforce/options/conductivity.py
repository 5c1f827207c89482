"""The options of `conductivity`."""

from dataclasses import dataclass
from typing import Literal

from symmforce.options.compute import ComputeOptions
from symmforce.options.declaring import OnResume, option
from symmforce.options.dynamics import GuardOptions
from symmforce.options.reading import ReadOptions

Method = Literal["phonons", "dynamics"]


@dataclass(frozen=True)
class ConductivityOptions:
    """A thermal conductivity at one temperature."""

    on_resume = OnResume.FIXED

    temperature: float = option(300.0, "In K.", 1, 1e5, OnResume.CHANGEABLE)
    pressure: float = option(0.0, "In GPa.", -1e3, 1e4)
    keep_cell: bool = option(False, "Take the cell as it is given, whatever its pressure.")
    method: Method | None = option(
        None,
        "Default: phonons for an ordered crystal that is nearly harmonic, and else dynamics.",
        on_resume=OnResume.CHANGEABLE,
    )
    isotopes: bool = option(True, "Let a crystal's natural isotopes scatter its phonons.")
    precision: float = option(
        0.05, "The error to reach, as a share of the conductivity.", 1e-4, 1, OnResume.CHANGEABLE
    )
    time: float = option(
        3600.0, "Seconds after which it gives what it has reached.", 1e-3, 1e9, OnResume.CHANGEABLE
    )
    seed: int = option(0, "Seed of the dynamics.", 0, 2**63 - 1)


CONDUCTIVITY_GROUPS = ConductivityOptions, GuardOptions, ReadOptions, ComputeOptions
