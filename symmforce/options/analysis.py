"""The options of `analyze`."""

from dataclasses import dataclass

from symmforce.options.declaring import option
from symmforce.options.reading import ReadOptions


@dataclass(frozen=True)
class AnalysisOptions(ReadOptions):
    """What a trajectory may leave unsaid."""

    skip: float | None = option(
        None, "In ps: the start to leave out. Default: until it has settled.", 0, 1e12
    )
    frame_time: float | None = option(None, "In fs: between frames, at their usual spacing.", 1e-6, 1e12)
    ions: str | None = option(
        None,
        "Charges for the conductivity, as Li=1,BF4=-1. Default: those that simple ions and neutrality give.",
    )
    temperature: float | None = option(None, "In K: of a run whose frames do not show it.", 1e-3, 1e7)
    cell: str | None = option(
        None,
        "For frames that have none: a file that has it, a cube's side or a,b,c in Å, or none for a molecule.",
    )
