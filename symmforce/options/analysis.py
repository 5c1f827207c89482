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
    frame_time: float | None = option(None, "In fs: between frames that have no time_fs.", 1e-6, 1e12)
    cell: str | None = option(
        None,
        "For frames that have none: a file that has it, a cube's side or a,b,c in Å, or none for a molecule.",
    )
