"""`analyze`, of one run or of runs at several temperatures."""

from collections.abc import Sequence
from itertools import cycle
from operator import itemgetter
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from symmforce.dynamics.trajectory import ensemble_of
from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.options.analysis import AnalysisOptions
from symmforce.options.declaring import choose, refuse_unknown
from symmforce.runs.outputs import claim
from symmforce.workflows.analyze.arrhenius import arrhenius
from symmforce.workflows.analyze.figures import analysis_of
from symmforce.workflows.analyze.results import Arrhenius
from symmforce.workflows.analyze.survey import Survey


def analyze(
    run: FilePath | Sequence[FilePath],
    report: FilePath | None = None,
    *,
    overwrite: bool = False,
    **options: Any,
) -> Any:
    """What `symmforce analyze --json` prints: an `Analysis` of one run, or the `Arrhenius` of a list of them.

    `report` is an HTML page to write.
    """
    refuse_unknown(options, [AnalysisOptions])
    paths = [Path(run)] if isinstance(run, str | PathLike) else [Path(each) for each in run]
    given = np.array(options.get("temperature"), object).ravel().tolist()
    if not paths or (given != [None] and len(given) != len(paths)):
        raise InputError("analyze needs a run, and any temperature must be given for each run")
    settings = [
        choose(AnalysisOptions, options | {"temperature": each}) for each, _ in zip(cycle(given), paths)
    ]
    with claim([report], [*paths, settings[0].cell], overwrite):
        surveys = [Survey(path, each) for path, each in zip(paths, settings, strict=True)]
        found = analysis_of(surveys[0]) if len(paths) == 1 else _at_several_temperatures(surveys)
        if report:
            from symmforce.workflows.analyze.page import write_analysis_page  # It brings matplotlib.

            write_analysis_page(report, ", ".join(path.name for path in paths), found, surveys[0].last)
    return found


def _at_several_temperatures(surveys: Sequence[Survey]) -> Arrhenius:
    runs = []
    for survey in surveys:
        formulas = [each.last.get_chemical_formula(empirical=True) for each in (surveys[0], survey)]
        if formulas[0] != formulas[1]:
            raise InputError(
                f"{survey.path}: is of {formulas[1]}, and {surveys[0].path} of {formulas[0]}; "
                "analyze each alone"
            )
        found = analysis_of(survey)
        if found.temperature.value is None:
            raise InputError(
                f"{survey.path}: does not show its temperature; give --temperature, with one for each run"
            )
        is_set = (
            ensemble_of(survey.last) not in (None, "nve") and "md_final_temperature" not in survey.last.info
        )
        runs.append((float(survey.last.info["md_temperature"]) if is_set else found.temperature.value, found))
    runs.sort(key=itemgetter(0))
    return arrhenius([temperature for temperature, _ in runs], [found for _, found in runs])
