"""From a trajectory to its figures, in two passes over its frames. docs/analysis.md gives the keys."""

from pathlib import Path
from typing import Any

import numpy as np

from symmforce.dynamics.logs import GRAMS_PER_CUBIC_CENTIMETRE, STRESS_COLUMNS, vector_columns
from symmforce.errors import InputError
from symmforce.files import FilePath, claimed, refuse_inputs
from symmforce.options import AnalysisOptions, choose, refuse_unknown
from symmforce.report.analysis import write_analysis_page
from symmforce.workflows.analysis import spectra
from symmforce.workflows.analysis.diffusion import Displacements
from symmforce.workflows.analysis.reading import Columns, Survey, even_stretch
from symmforce.workflows.analysis.series import Estimate, mean_of, settling_index
from symmforce.workflows.analysis.structure import RadialDistributions
from symmforce.workflows.plain import as_plain

MEANS = {  # the figures that are means of a column
    "temperature": "temperature_K",
    "pressure": "pressure_GPa",
    "potential_energy": "potential_eV",
    "volume": "volume_A3",
    "density": "density_g_cm3",
}
SHOWN_ROWS = 1000  # of each column's history


def analyze(
    run: FilePath, report: FilePath | None = None, *, overwrite: bool = False, **options: Any
) -> dict[str, Any]:
    """What `symmforce analyze --json` prints, for an extxyz file. `report` is an HTML page to write."""
    refuse_unknown(options, [AnalysisOptions])
    settings = choose(AnalysisOptions, options)
    if report:
        refuse_inputs([report], [run])
    with claimed(report, overwrite):
        survey = Survey.of(Path(run), settings.frame_time)
        notes = _remarks_on(survey)
        history = _history(survey)
        start = _start(history, settings.skip, notes, str(run))
        settled = history["time_fs"] >= start
        means = {
            figure: mean_of(history[name][settled])
            if name in history
            else Estimate(note="it is not in the run")
            for figure, name in MEANS.items()
        }
        found: dict[str, Any] = {"settled_from": start / 1000} | {
            figure: vars(estimate) for figure, estimate in means.items()
        }
        found |= _from_frames(survey, start, notes)
        found |= _from_logs(survey, start, means, found["diffusion"])
        shown = slice(None, None, len(settled) // SHOWN_ROWS + 1)
        found["history"] = {
            name: history[name][shown] for name in ("time_fs", *MEANS.values()) if name in history
        }
        found = as_plain(found | {"notes": notes})
        if report:
            write_analysis_page(report, Path(run).name, found)
    return found


def _remarks_on(survey: Survey) -> list[str]:
    info, notes = survey.last.info, []
    if survey.is_cut_off:
        notes.append("The last frame is cut off, and is left out.")
    if "md_temperature" in info and info.get("md_ensemble", "langevin") == "langevin":
        notes.append(
            f"The Langevin thermostat's friction of {info.get('md_friction')}/fs slows diffusion, alters the "
            "viscosity and the conductivity, and broadens spectra. For those, run md with --ensemble csvr."
        )
    if info.get("md_final_temperature", info.get("md_temperature")) != info.get("md_temperature"):
        notes.append(
            "The temperature was ramped, so the means mix several states. --skip leaves the ramp out."
        )
    return notes


def _history(survey: Survey) -> Columns:
    """The columns of the log that have no gaps, or else of the frames."""
    columns = survey.log("energies") or survey.columns
    if "volume_A3" not in columns:  # The log is of a release whose cells were fixed.
        columns = columns | {"volume_A3": np.full(len(columns["time_fs"]), survey.last.cell.volume or np.nan)}
    mass = survey.last.get_masses().sum()
    columns = columns | {"density_g_cm3": mass / columns["volume_A3"] / GRAMS_PER_CUBIC_CENTIMETRE}
    of_a_bulk = () if survey.last.pbc.all() else ("density_g_cm3", "volume_A3", "pressure_GPa")
    return {
        name: values
        for name, values in columns.items()
        if np.isfinite(values).all() and name not in of_a_bulk
    }


def _start(history: Columns, skip: float | None, notes: list[str], file: str) -> float:
    """The time in fs from which the run counts."""
    times = history["time_fs"]
    if skip is not None:
        if times[0] + 1000 * skip > times[-1]:
            raise InputError(f"{file}: lasts {(times[-1] - times[0]) / 1000:g} ps, so skip leaves nothing")
        return times[0] + 1000 * skip
    watched = [history[name] for name in ("potential_eV", "temperature_K", "volume_A3") if name in history]
    cuts = [settling_index(values) for values in watched if np.ptp(values)]
    if not all(has_settled for _, has_settled in cuts):
        notes.append("The run has not settled: it still drifts in its second half. Go on with --resume.")
    return times[max((cut for cut, _ in cuts), default=0)]


def _from_frames(survey: Survey, start: float, notes: list[str]) -> dict[str, Any]:
    times, example = survey.columns["time_fs"], survey.last
    chosen = even_stretch(times, start)
    if len(chosen) + 2 < np.count_nonzero(times >= start):
        span = f"{times[chosen[0]] / 1000:g} to {times[chosen[-1]] / 1000:g} ps"
        notes.append(f"The frames are not evenly spaced, so only those from {span} are used.")
    spacing = _spacing(times[chosen])
    measures = (
        RadialDistributions(example, len(chosen)),
        Displacements(example, len(chosen), spacing / 1000),
        spectra.Vibrations(example, len(chosen), spacing),
    )
    for index, atoms in enumerate(survey.frames(chosen)):
        for measure in measures:
            measure.add(index, atoms)
    return {"frames": len(chosen)} | {
        key: value for measure in measures for key, value in measure.results().items()
    }


def _from_logs(survey: Survey, start: float, means: dict[str, Estimate], diffusion: dict) -> dict[str, Any]:
    """The figures whose series were logged."""
    temperature, volume = means["temperature"].value, means["volume"].value

    def settled(name: str, columns: list[str]) -> tuple[Columns, float] | None:
        if not (log := survey.log(name)) or not log.keys() >= set(columns):
            return None
        rows = even_stretch(log["time_fs"], start)
        return {name: values[rows.start : rows.stop] for name, values in log.items()}, _spacing(
            log["time_fs"][rows]
        )

    found = {}
    if temperature and (series := settled("dipole", vector_columns("current"))):
        found["infrared_spectrum"] = spectra.infrared(*series, temperature, volume)
    if temperature and volume and (series := settled("energies", STRESS_COLUMNS)):
        found["viscosity"] = spectra.viscosity(*series, temperature, volume)
        if found["viscosity"]["note"] is None and any(each["note"] for each in diffusion.values()):
            found["viscosity"]["note"] = "not all elements were seen to diffuse, and a solid has no viscosity"
    if temperature and volume and (series := settled("heat", vector_columns("heat"))):
        found["thermal_conductivity"] = spectra.thermal_conductivity(*series, temperature, volume)
    return found


def _spacing(times: np.ndarray) -> float:
    return float(times[-1] - times[0]) / max(1, len(times) - 1)
