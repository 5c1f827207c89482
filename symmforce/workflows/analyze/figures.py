"""From a trajectory to its figures, in two passes over its frames."""

from dataclasses import fields, replace
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from symmforce.data.geometry import filled_directions
from symmforce.dynamics.logs import Columns, vector_columns
from symmforce.dynamics.thermo import GRAMS_PER_CUBIC_CENTIMETRE, STRESS_COLUMNS
from symmforce.dynamics.trajectory import COMMITTEE_KEY, SLOPES_KEY, ensemble_of
from symmforce.errors import InputError
from symmforce.results import Estimate, Prediction
from symmforce.workflows.analyze import spectra
from symmforce.workflows.analyze.conduction import conduction
from symmforce.workflows.analyze.diffusion import Motions, in_infinite_cell, motions_of
from symmforce.workflows.analyze.displacements import Displacements
from symmforce.workflows.analyze.fluctuations import enthalpies, heat_capacity, volume_error
from symmforce.workflows.analyze.ions import charges_of, given_charges
from symmforce.workflows.analyze.results import (
    TOO_SHORT,
    Analysis,
    Diffusion,
    Molecule,
    Spectrum,
    Stretch,
    Transport,
)
from symmforce.workflows.analyze.series import mean_of, settling_index
from symmforce.workflows.analyze.structure import RadialDistributions
from symmforce.workflows.analyze.survey import Survey, even_stretch

MEANS = {  # the figures that are means of a column
    "temperature": "temperature_K",
    "pressure": "pressure_GPa",
    "potential_energy": "potential_eV",
    "volume": "volume_A3",
    "density": "density_g_cm3",
}
SHOWN_ROWS = 1000  # of each column's history
NOT_SETTLED = "The run has not settled: it still drifts in its second half. Go on with --resume."
STRETCHES = 10  # A ramp is cut into this many, each with figures of its own.
# Another program's run is a ramp if its stretches' temperatures span this share of their mean, and follow the
# time with this correlation.
RAMP_SPAN = 0.1
RAMP_CORRELATION = 0.98


class Span(NamedTuple):
    """A part of a run, in fs."""

    start: float
    end: float


def analysis_of(survey: Survey) -> Analysis:
    """The figures of a ramp are those of its last stretch, and it has the others' as `ramp`."""
    history = _history(survey)
    charges = charges_of(survey.species, survey.last, given_charges(survey.options.ions, survey.last))
    whole = _counted_span(survey, history)
    survey.is_ramp = survey.is_ramp or _is_ramp(history, whole)
    if not survey.is_ramp:
        span = whole if survey.options.skip is not None else _settled_span(survey, history, whole)
        return _analysis_of_span(survey, history, span, charges)
    notes = [
        *survey.notes,
        "The temperature is ramped, so each tenth has its own figures, and those above are the last's.",
    ]
    stretches = []
    for span in starmap(Span, pairwise(np.linspace(*whole, STRETCHES + 1))):
        survey.notes = list(notes)
        if _is_within(history["time_fs"], span).any():
            found = _analysis_of_span(survey, history, span, charges)
            stretches.append(Stretch(**{each.name: getattr(found, each.name) for each in fields(Stretch)}))
    return replace(found, ramp=stretches)


def settled_motions(survey: Survey) -> Motions:
    """Return only the diffusion that `analysis_of` finds for a steady run, in a small part of its time."""
    history = _history(survey)
    chosen, spacing = _chosen_frames(survey, _settled_span(survey, history, _counted_span(survey, history)))
    last = survey.last
    displacements = Displacements(last, survey.species, len(chosen), spacing / 1000, survey.may_be_wrapped)
    for index, atoms in enumerate(survey.frames(chosen)):
        displacements.add(index, atoms)
    return motions_of(displacements, last, None)


def _analysis_of_span(survey: Survey, history: Columns, span: Span, charges: list[float | None]) -> Analysis:
    last, is_settled = survey.last, _is_within(history["time_fs"], span)
    means: dict[str, Any] = {
        figure: mean_of(history[name][is_settled])
        if name in history
        else Estimate(note="it is not in the run")
        for figure, name in MEANS.items()
    }
    if survey.options.temperature and not survey.is_ramp:
        means["temperature"] = Estimate(survey.options.temperature, 0.0)
    temperature = means["temperature"].value

    chosen, spacing = _chosen_frames(survey, span)
    pairs = RadialDistributions(last, len(chosen))
    displacements = Displacements(last, survey.species, len(chosen), spacing / 1000, survey.may_be_wrapped)
    momenta, changes, slopes = spectra.Welch(len(chosen), spacing), [], []
    has_swaps = "md_swap" in last.info
    for index, atoms in enumerate(survey.frames(chosen)):
        pairs.add(index, atoms)
        if SLOPES_KEY in atoms.info:
            slopes.append(atoms.info[SLOPES_KEY])
        if has_swaps:
            changes.append(atoms.info.get(COMMITTEE_KEY, []))
            continue
        displacements.add(index, atoms)
        if survey.has_momenta:
            momenta.add(spectra.momenta_by_element(atoms))
    rdf, coordination = pairs.results()

    if slopes and temperature:
        share = volume_error(history["volume_A3"][is_settled], slopes, temperature)
        for name in ("volume", "density"):
            means[name] = Prediction(**vars(means[name]), model_error=share * means[name].value)
    capacity = None
    if "potential_eV" in history and not survey.is_ramp:
        of_frames = enthalpies(survey.columns, last)[chosen.start : chosen.stop]
        capacity = heat_capacity(enthalpies(history, last)[is_settled], last, of_frames, np.array(changes))
    shown = slice(None, None, len(is_settled) // SHOWN_ROWS + 1)
    static = Analysis(
        settled_from=span.start / 1000,
        **means,
        frames=len(chosen),
        rdf=rdf,
        coordination=coordination,
        msd={},
        diffusion={},
        vibrational_spectrum=Spectrum("swaps leave no true dynamics"),
        history={name: history[name][shown] for name in ("time_fs", *MEANS.values()) if name in history},
        heat_capacity=capacity,
        short_range_order=pairs.short_range_order(temperature) or None,
        swap_acceptance=last.info.get("swap_acceptance", 0.0) if has_swaps else None,
        notes=survey.notes,
    )
    if has_swaps:
        return static
    return _with_motion(static, survey, span, displacements, momenta, charges)


def _with_motion(
    static: Analysis,
    survey: Survey,
    span: Span,
    displacements: Displacements,
    momenta: spectra.Welch,
    charges: list[float | None],
) -> Analysis:
    """Add the figures that need true dynamics: diffusion, transport and spectra."""
    last, temperature, volume = survey.last, static.temperature.value, static.volume.value
    msd, diffusion, of_species, is_liquid = motions_of(displacements, last, temperature)
    infrared = viscosity = heat_conductivity = ions = None
    if temperature and (dipoles := _settled_log(survey, "dipole", [], span)):
        infrared = spectra.infrared(*dipoles, temperature, volume)
    if temperature and volume:
        viscosity = _viscosity(survey, span, temperature, volume, is_liquid)
        if heat := _settled_log(survey, "heat", vector_columns("heat"), span):
            heat_conductivity = spectra.thermal_conductivity(*heat, temperature, volume)
        ions = conduction(displacements, of_species, charges, last, temperature, volume, survey.notes)
        if is_liquid:
            cell = last.cell.array * (volume / last.cell.volume) ** (1 / 3)

            def corrected(each: Diffusion) -> Diffusion:
                return replace(each, infinite_cell=in_infinite_cell(each, viscosity, temperature, cell))

            diffusion = {element: corrected(each) for element, each in diffusion.items()}
            of_species = list(map(corrected, of_species))
    elif any(charges) and volume:
        survey.notes.append("The ionic conductivity needs the temperature, which --temperature gives.")
    molecules = {
        each.name: Molecule(len(each.atoms), charge, own)
        for each, charge, own in zip(survey.species, charges, of_species, strict=True)
        if each.is_molecule and displacements.dimensions
    }
    if ensemble_of(last) == "langevin":
        survey.notes.append(
            f"The Langevin thermostat's friction of {last.info.get('md_friction')}/fs slows "
            "diffusion, alters transport and broadens spectra. The default thermostat of md does not."
        )
    return replace(
        static,
        msd=msd,
        diffusion=diffusion,
        vibrational_spectrum=spectra.density_of_states(_velocity_spectrum(survey, span, momenta)),
        infrared_spectrum=infrared,
        viscosity=viscosity,
        thermal_conductivity=heat_conductivity,
        ionic_conductivity=ions,
        molecules=molecules or None,
    )


def _history(survey: Survey) -> Columns:
    """The columns of the log that have no gaps, or else of the frames."""
    columns = survey.log("energies") or survey.columns
    if "volume_A3" not in columns:  # The log is of a release whose cells were fixed.
        columns = columns | {"volume_A3": np.full(len(columns["time_fs"]), survey.last.cell.volume or np.nan)}
    mass = survey.last.get_masses().sum()
    columns = columns | {"density_g_cm3": mass / columns["volume_A3"] / GRAMS_PER_CUBIC_CENTIMETRE}
    of_a_bulk = () if filled_directions(survey.last).all() else ("density_g_cm3", "volume_A3", "pressure_GPa")
    return {
        name: values
        for name, values in columns.items()
        if np.isfinite(values).all() and name not in of_a_bulk
    }


def _counted_span(survey: Survey, history: Columns) -> Span:
    """Return the part of the run that is in its last state, and that the user has not skipped."""
    times, skip = history["time_fs"], survey.options.skip
    if skip is not None and times[0] + 1000 * skip > times[-1]:
        raise InputError(f"{survey.path}: lasts {(times[-1] - times[0]) / 1000:g} ps, so skip leaves nothing")
    first = min(int(times.searchsorted(survey.state_begins, "right")), len(times) - 1)
    if first:
        since = f"since {survey.state_begins / 1000:g} ps"
        survey.notes.append(f"The run's conditions were changed, and the figures are of those {since}.")
    end = max(times[-1], survey.columns["time_fs"][-1])
    return Span(max(times[0] + 1000 * (skip or 0), times[first]), end)


def _is_within(times: np.ndarray, span: Span) -> np.ndarray:
    return (span.start <= times) & (times <= span.end)


def _is_ramp(history: Columns, span: Span) -> bool:
    """Whether the temperature changes steadily. A run that settles changes quickly at first, and then not."""
    temperatures = history.get("temperature_K", history["time_fs"] * 0)[_is_within(history["time_fs"], span)]
    if len(temperatures) < 2 * STRETCHES:
        return False
    means = np.array([each.mean() for each in np.array_split(temperatures, STRETCHES)])
    is_wide = np.ptp(means) > RAMP_SPAN * means.mean()
    return bool(is_wide and abs(np.corrcoef(means, np.arange(STRETCHES))[0, 1]) > RAMP_CORRELATION)


def _settled_span(survey: Survey, history: Columns, span: Span) -> Span:
    is_within = _is_within(history["time_fs"], span)
    names = "potential_eV", "temperature_K", "volume_A3"
    watched = [history[name][is_within] for name in names if name in history]
    cuts = [settling_index(values) for values in watched if np.ptp(values)]
    if not all(has_settled for _, has_settled in cuts):
        survey.notes.append(NOT_SETTLED)
    return Span(history["time_fs"][is_within][max((cut for cut, _ in cuts), default=0)], span.end)


def _chosen_frames(survey: Survey, span: Span) -> tuple[range, float]:
    """The indices of the frames that count, and the fs between them."""
    times = survey.columns["time_fs"]
    chosen = even_stretch(times, *span)
    if len(chosen) + 2 < np.count_nonzero(_is_within(times, span)):
        used = f"{times[chosen[0]] / 1000:g} to {times[chosen[-1]] / 1000:g} ps"
        survey.notes.append(f"The frames are not evenly spaced, so only those from {used} are used.")
    return chosen, _at_usual_spacing(times[chosen])[1]


def _at_usual_spacing(times: np.ndarray) -> tuple[np.ndarray, float]:
    """Whether each sample lies at the usual spacing from a neighbour, and that spacing in fs.

    The few gaps between bursts of samples, or where a run was resumed, are closed.
    """
    if len(times) < 2:
        return np.ones(len(times), bool), 1.0
    gaps = np.diff(times)
    spacing = float(np.sort(gaps)[len(gaps) // 2])
    is_usual = np.isclose(gaps, spacing, rtol=1e-4, atol=0)
    return np.append(is_usual, False) | np.insert(is_usual, 0, False), spacing


def _settled_log(survey: Survey, name: str, columns: list[str], span: Span) -> tuple[Columns, float] | None:
    """A log's rows within a span and their spacing, if it has these columns."""
    if not (log := survey.log(name)) or not log.keys() >= set(columns):
        return None
    is_within = _is_within(log["time_fs"], span)
    is_kept, spacing = _at_usual_spacing(log["time_fs"][is_within])
    return {name: values[is_within][is_kept] for name, values in log.items()}, spacing


def _velocity_spectrum(survey: Survey, span: Span, of_frames: spectra.Welch) -> Spectrum:
    if (rows := survey.series("velocities", *span)) is None:
        return (
            of_frames.spectrum("--interval") if survey.has_momenta else Spectrum("the frames have no momenta")
        )
    is_kept, spacing = _at_usual_spacing(rows["time_fs"])
    welch = spectra.Welch(int(is_kept.sum()), spacing)
    for row in rows[is_kept]:
        welch.add({element: row[element] for element in (rows.dtype.names or ())[2:]})
    return welch.spectrum("--sample-interval")


def _viscosity(survey: Survey, span: Span, temperature: float, volume: float, is_liquid: bool) -> Transport:
    if not is_liquid:
        return Transport(note=f"a solid has none, and for a liquid {TOO_SHORT}")
    if (rows := survey.series("stresses", *span)) is not None:
        is_kept, spacing = _at_usual_spacing(rows["time_fs"])
        return spectra.viscosity(rows["stress_GPa"][is_kept].astype(float), spacing, temperature, volume)
    if logged := _settled_log(survey, "energies", STRESS_COLUMNS, span):
        stresses = np.transpose([logged[0][name] for name in STRESS_COLUMNS])
        return spectra.viscosity(stresses, logged[1], temperature, volume)
    return Transport(note="the run has no log of its stress")
