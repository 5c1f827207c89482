"""From a reaction to its profile, its free energies and its rate.

The barrier is Eyring's: the ΔG‡ for which kT/h·exp(−ΔG‡/kT) is the flux over the top. Unlike the profile's
height, it does not change if the coordinate is stretched.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units

from symmforce.backends.integrator import Motion
from symmforce.compute import Compute
from symmforce.data.geometry import filled_directions
from symmforce.dynamics.modes import HBAR
from symmforce.dynamics.relaxation import minimize
from symmforce.dynamics.simulate import Simulation, Watch
from symmforce.dynamics.thermo import Thermo
from symmforce.inference.committee import Committee
from symmforce.inference.evaluator import Evaluator
from symmforce.options.dynamics import DynamicsOptions
from symmforce.options.free_energy import WindowOptions
from symmforce.options.relaxation import RelaxOptions
from symmforce.potential import Potential
from symmforce.results import Check, Estimate, Prediction
from symmforce.runs.journal import Journal
from symmforce.workflows.barrier.rates import DIFFERENCES
from symmforce.workflows.correction import Energies, energy_gaps, known_gaps
from symmforce.workflows.free_energy.hysteresis import slow_motion
from symmforce.workflows.free_energy.profile import Joined, States
from symmforce.workflows.free_energy.reaction import Reaction
from symmforce.workflows.free_energy.recrossing import Flux, flux_over
from symmforce.workflows.free_energy.results import FreeEnergy, Profile
from symmforce.workflows.free_energy.sampling import WALL, differences, largest_error, relative, sampled
from symmforce.workflows.free_energy.windows import Sampler, Window
from symmforce.workflows.structures import moved_to

logger = logging.getLogger(__name__)

PRECISION = 0.005  # eV, the default
PRECISION_SHARES = 0.1, 0.2  # It is kept between these shares of kT, which are about the rate's error.
EASED = RelaxOptions(0.5, steps=50)  # A start is relaxed this far, so that no two atoms fly apart.
CELL_STEPS = 6000  # The cell settles for this many, and its mean is that of the later two thirds.
STRESSED = 0.5  # GPa. A cell that stays as it is gets a note beyond this pressure.
NEAR_FRAMES = 16  # The committee is asked about this many frames at a place.
TEACHER_FRAMES = 4  # The teacher is given this many.
CHECKED_ENERGY = 0.02  # eV
HYSTERESIS = 4.0  # The runs from the two ends disagree if they differ by this many errors, and by half a kT.
FIGURES = "free_energy_barrier", "reverse_free_energy_barrier", "reaction_free_energy"


class Conditions(NamedTuple):
    temperature: float
    precision: float | None
    windows: WindowOptions
    compute: Compute


def prepared(
    model: Potential, reaction: Reaction, conditions: Conditions, watch: Watch, journal: Journal
) -> Sampler:
    """Return a sampler whose ends are eased, and whose cell has settled if there is a pressure."""
    compute, options = replace(conditions.compute.on_cpu(), neighbor_list="vesin"), conditions.windows
    located = [("an end", end) for end in (reaction.first, reaction.last) if end]
    first, *others = (each.atoms for each in minimize(Evaluator(model, compute), located, EASED))
    reaction = replace(reaction, first=first, last=next(iter(others), None))

    def mean_cell() -> np.ndarray:
        settings = DynamicsOptions(
            CELL_STEPS, None, conditions.temperature, pressure=options.pressure, seed=options.seed
        )
        simulation, cells = Simulation(model, first.copy(), settings, compute), []

        def keep(motion: Motion, _: Thermo) -> None:
            cells.append(motion.atoms.cell.array.copy())

        simulation.run([watch(simulation), simulation.about_every(10, keep)])
        return np.mean(cells[len(cells) // 3 :], 0)

    if options.pressure is not None:
        reaction = reaction.in_cell(
            np.array(journal.remember(f"cell at {conditions.temperature:g} K", mean_cell))
        )
    return Sampler(model, reaction, conditions.temperature, options.seed, compute, watch)


def find_free_energy(
    model: Potential,
    reaction: Reaction,
    conditions: Conditions,
    watch: Watch,
    journal: Journal,
    teacher: Energies | None = None,
) -> tuple[FreeEnergy, dict[str, Atoms]]:
    """Return the figures, and a frame of each state and of the top."""
    deadline = monotonic() + conditions.windows.time
    thermal_energy = units.kB * conditions.temperature
    precision = conditions.precision or np.clip(PRECISION, *np.multiply(PRECISION_SHARES, thermal_energy))
    sampler = prepared(model, reaction, conditions, watch, journal)
    reaction = sampler.reaction
    windows, joined = sampled(sampler, precision, deadline, journal)
    states = joined.states(reaction.low, reaction.high)
    evaluator = Evaluator(model, sampler.compute)
    committee = Committee(evaluator)
    places = _places(joined, states)
    frames = _frames_near(reaction, windows, joined.centers[places])
    figures: dict[str, Any] = {"transmission": Estimate(note="the profile has no barrier")}
    flux = flux_over(sampler, windows, joined, states, deadline, journal) if states else None
    from_ends = joined.from_each_end()
    hysteresis, notes = _hysteresis(reaction, windows, joined, from_ends)

    weights = np.repeat(DIFFERENCES.T / NEAR_FRAMES, NEAR_FRAMES, 0)
    model_errors = committee.error_of_energy(
        zip(weights, [each for near in frames for each in near], strict=True)
    )
    if teacher:
        shifts, model_errors = _teachers_shifts(teacher, evaluator, frames)
        corrections = np.interp(joined.centers, joined.centers[places], shifts)
        joined.shift(corrections)
        from_ends += corrections
        figures["teacher_correction"] = Estimate(shifts[1] - shifts[0], model_errors[0])
        figures["checks"] = {
            name: Check.of(1000 * error, 1000 * CHECKED_ENERGY, "meV", f"{2 * TEACHER_FRAMES} energies")
            for name, error in zip(FIGURES, model_errors, strict=True)
        }

    names = *FIGURES, "profile_height", "rate", "reverse_rate"
    figures |= dict.fromkeys(names, Prediction(note="the profile has no barrier"))
    if states and flux:
        figures |= _crossing(joined, states, flux, model_errors)
        height = joined.estimate(lambda energies: energies[places[1]] - energies[places[0]])
        figures["profile_height"] = Prediction(*height, model_error=model_errors[0])
        notes += _open_states(reaction, joined, states)
    if (error := largest_error(joined, states)) > 1.2 * precision:
        notes.append(f"The error is still {1000 * error:.2g} meV; --resume with more --time goes on.")
    if conditions.windows.pressure is None:
        notes += _stress_note(evaluator, frames[0], thermal_energy)

    energies, errors = joined.estimate(lambda energies: relative(joined, energies))
    floor, order = energies[places[0]], slice(None, None, reaction.sign)
    curves = energies - floor, errors, *(relative(joined, each) - floor for each in from_ends)
    found = FreeEnergy(
        **figures,
        temperature=conditions.temperature,
        mechanism=reaction.mechanism,
        coordinate=reaction.name,
        unit=reaction.unit,
        top=reaction.sign * joined.centers[states.top] if states else None,
        profile=Profile(reaction.sign * joined.centers[order], *(each[order] for each in curves)),
        hysteresis=hysteresis,
        windows=len(windows),
        time_ps=sum(each.steps for window in windows for each in window.walkers) * sampler.timestep / 1000,
        notes=committee.notes + notes,
    )
    titles = [f"{reaction.sign * joined.centers[place]:.3g} {reaction.unit}" for place in places]
    return found, {title: near[0] for title, near in zip(titles, frames, strict=True)}


def _crossing(joined: Joined, states: States, flux: Flux, model_errors: np.ndarray) -> dict[str, Any]:
    """Return the `FIGURES`, the transmission and the two rates."""
    thermal_energy = joined.thermal_energy
    attempts = thermal_energy / (math.tau * HBAR)  # kT/h
    values, errors = joined.estimate(lambda energies: differences(joined, states, energies))
    values[:2] += thermal_energy * math.log(attempts / flux.speed)
    figures: dict[str, Any] = {"transmission": Estimate(flux.transmission, flux.error)}
    for name, value, error, unsure in zip(FIGURES, values, errors, model_errors, strict=True):
        figures[name] = Prediction(value, error, model_error=unsure)
    for way, name in enumerate(("rate", "reverse_rate")):
        if not flux.transmission > 2 * flux.error:
            figures[name] = Prediction(note="nearly all runs from the top turn back; give another --along")
            continue
        rate = flux.transmission * attempts * units.second * math.exp(-values[way] / thermal_energy)
        spread = math.hypot(errors[way] / thermal_energy, flux.error / flux.transmission)
        figures[name] = Prediction(rate, rate * spread, model_error=rate * model_errors[way] / thermal_energy)
    return figures


def _places(joined: Joined, states: States | None) -> list[int]:
    """Return the bins of the first state's floor, the top and the last state's floor, or three far apart."""
    if not states:
        return [
            int(joined.energies[: len(joined.centers) // 2].argmin()),
            *(len(joined.centers) * np.array([3, 5]) // 6),
        ]
    first, top, last = states
    return [
        first + int(joined.energies[first:top].argmin()),
        top,
        top + int(joined.energies[top : last + 1].argmin()),
    ]


def _frames_near(reaction: Reaction, windows: Sequence[Window], values: np.ndarray) -> list[list[Atoms]]:
    """Return for each value the frames whose coordinate is nearest to it."""
    kept = [(window, frame) for window in windows for walker in window.walkers for frame in walker.frames]
    own = np.array([reaction.coordinate.near(window.center)(frame)[0] for window, frame in kept])
    nearest = (np.argsort(abs(own - value), kind="stable")[:NEAR_FRAMES] for value in values)
    return [[moved_to(reaction.first, kept[index][1]) for index in indices] for indices in nearest]


def _teachers_shifts(
    teacher: Energies, evaluator: Evaluator, frames: Sequence[Sequence[Atoms]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the eV by which the teacher moves the profile at each place, and the differences' errors.

    To first order, a shift is the mean of the teacher's energy over the model's. A solvent makes that noisy,
    so only the part of the shifts that stands out of their noise is taken (James and Stein 1961).
    """
    logger.info("Asking the teacher for frames of both states and of the top.")
    chosen = [atoms for near in frames for atoms in near[:TEACHER_FRAMES]]
    gaps = known_gaps(np.split(energy_gaps(teacher, evaluator, chosen), len(frames)))
    shifts = np.array([each.mean() for each in gaps]) - np.concatenate(gaps).mean()
    noise = np.mean([each.var(ddof=1) for each in gaps]) / np.array([len(each) for each in gaps])
    share = max(0.0, 1 - noise.mean() / (shifts.var(ddof=1) or math.inf))
    return share * shifts, np.sqrt(abs(DIFFERENCES) @ noise)


def _hysteresis(
    reaction: Reaction, windows: Sequence[Window], joined: Joined, from_ends: np.ndarray
) -> tuple[float, list[str]]:
    """Return by how many eV the two profiles differ between the ends, and a note if that is beyond chance."""
    is_between = (reaction.low <= joined.centers) & (joined.centers <= reaction.high)

    def between(energies: np.ndarray) -> np.ndarray:
        return energies[is_between] - energies[is_between].mean()

    gaps = between(from_ends[0] - from_ends[1])
    noise = np.median(joined.noise_between_ends(between))
    if abs(gaps).max() < max(HYSTERESIS * noise, joined.thermal_energy / 2):
        return float(np.ptp(gaps)), []
    cause = slow_motion(reaction, windows) or "no torsion, distance or first shell nearby shows which"
    note = (
        f"The runs from the two ends differ by {1000 * np.ptp(gaps):.0f} meV, so the coordinate hides a slow "
        f"motion: {cause}. Do not trust the figures until --along includes it, or the ends agree in it."
    )
    return float(np.ptp(gaps)), [note]


def _open_states(reaction: Reaction, joined: Joined, states: States) -> list[str]:
    notes = []
    for name, edge, bins in ("first", 0, slice(states.top)), ("last", -1, slice(states.top, None)):
        is_at_edge = states[edge] == range(len(joined.centers))[edge]
        if (
            is_at_edge
            and joined.energies[edge] < joined.energies[bins].min() + WALL / 2 * joined.thermal_energy
        ):
            value = f"{reaction.sign * joined.centers[edge]:.3g} {reaction.unit}"
            notes.append(
                f"The {name} state has no wall, so its free energy counts only the range up to {value}."
            )
    return notes


def _stress_note(evaluator: Evaluator, frames: Sequence[Atoms], thermal_energy: float) -> list[str]:
    """A crystal that is given at its cold lattice is squeezed when it is hot, which raises its barriers."""
    if not filled_directions(frames[0]).all():
        return []
    virials = [evaluator.of(atoms).strain_gradients.sum(0)[:3].mean() for atoms in frames]
    pressure = (len(frames[0]) * thermal_energy - np.mean(virials)) / frames[0].cell.volume / units.GPa
    note = f"The cell is as it was given, and so at {pressure:.2g} GPa; --pressure 0 lets it settle first."
    return [note] if abs(pressure) > STRESSED else []
