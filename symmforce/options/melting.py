"""The options of `melt`."""

from dataclasses import dataclass

from symmforce.options.compute import ComputeOptions
from symmforce.options.declaring import OnResume, option
from symmforce.options.dynamics import GuardOptions
from symmforce.options.learning import TeacherOptions
from symmforce.options.reading import ReadOptions


@dataclass(frozen=True)
class MeltOptions:
    """A melting point."""

    on_resume = OnResume.FIXED

    pressure: float = option(0.0, "In GPa.", -1e3, 1e4)
    precision: float = option(
        0.005, "The error to reach, as a share of the melting point.", 1e-4, 1, OnResume.CHANGEABLE
    )
    seed: int = option(0, "Seed of the dynamics.", 0, 2**63 - 1)


MELT_GROUPS = MeltOptions, GuardOptions, TeacherOptions, ReadOptions, ComputeOptions
