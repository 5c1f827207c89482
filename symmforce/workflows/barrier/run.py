"""From two structures to the saddle between them, and its rates."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from ase import Atoms
from scipy.signal import find_peaks

from symmforce.compute import Compute
from symmforce.data.formats.species import masses_with_isotopes
from symmforce.data.formats.writing import write_structures
from symmforce.data.geometry import superposed
from symmforce.data.reading import Source, listed
from symmforce.dynamics.modes import StationaryPoint, refine
from symmforce.dynamics.observers import watcher
from symmforce.dynamics.relaxation import minimize
from symmforce.dynamics.simulate import Observer, Simulation
from symmforce.dynamics.start import is_free_molecule, starting_atoms
from symmforce.dynamics.trajectory import with_results
from symmforce.errors import InputError, SimulationError
from symmforce.files import FilePath
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.guard import Guard, limit_of_data
from symmforce.limits import MAX_HESSIAN_ATOMS
from symmforce.options.dynamics import GuardOptions
from symmforce.options.free_energy import FreeEnergyOptions, WindowOptions
from symmforce.options.relaxation import BARRIER_GROUPS, BarrierOptions, RelaxOptions
from symmforce.potential import Potential
from symmforce.runs.journal import TEACHER, Journal, beside
from symmforce.teachers.teacher import Teacher
from symmforce.workflows.barrier.ends import Ends, length_of
from symmforce.workflows.barrier.figures import Crossing, crossing_of
from symmforce.workflows.barrier.matching import SAME_PLACE
from symmforce.workflows.barrier.rates import ORDERS, nearest_atoms
from symmforce.workflows.barrier.results import Barrier
from symmforce.workflows.barrier.routes import BAND_FMAX, choice_note, lowest_route, routes_of
from symmforce.workflows.free_energy.reaction import Reaction
from symmforce.workflows.free_energy.results import FreeEnergy
from symmforce.workflows.free_energy.run import Conditions, find_free_energy
from symmforce.workflows.opening import Files, Inputs, Run, open_run

logger = logging.getLogger(__name__)

END_FMAX = 1e-4  # eV/Å
VIBRATING_ATOMS = 400  # At most this many atoms vibrate, around those that move.
OTHER_PEAK = 0.02  # eV. A second maximum that stands out by this much marks a state in between.
STRAYED = 1.0  # An atom may move this many Å while an end is relaxed or the saddle is refined


def barrier(
    model: Potential | FilePath,
    initial: Source,
    final: Source | None = None,
    report: FilePath | None = None,
    *,
    calculator: Any = None,
    resume: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Barrier | FreeEnergy:
    """What `symmforce barrier --json` prints. `report` is an HTML page to write, with the path beside it.

    Lists of structures, or one file that holds a whole path, give images between the ends. The options are
    that command's flags. With a `calculator`, a few of its calls correct the energies.
    """
    path_file = beside(report, "path.xyz")
    inputs = Inputs(model, listed(initial) + ([] if final is None else listed(final)), takes_all=bool)
    with open_run(
        BARRIER_GROUPS, options, inputs, Files.with_page(report, path_file), resume, overwrite
    ) as run:
        settings = run.choose(BarrierOptions)
        located = [(location, starting_atoms(atoms, location)) for location, atoms in run.structures]
        if run.choose(FreeEnergyOptions).is_wanted:
            return _free_energy(run, located, calculator, report)
        if run.choose(WindowOptions).pressure is not None:
            raise InputError("pressure is for --free-energy; for a path at 0 K, relax the cell of both ends")
        for location, atoms in located:
            if len(atoms) > MAX_HESSIAN_ATOMS:
                raise InputError(
                    f"{location}: {len(atoms):,} atoms are past the limit of {MAX_HESSIAN_ATOMS:,}"
                )
        evaluator = run.precise_evaluator(located)
        ends = Ends([atoms for _, atoms in located])
        if settings.isotope:
            ends.set_masses(masses_with_isotopes(ends.images[0], settings.isotope))
        teacher = None if calculator is None else run.teacher(calculator, located[0])
        found, images = find_barrier(run.model, evaluator, ends, settings, run.journal, teacher)
        if report and path_file:
            from symmforce.workflows.barrier.page import sections  # It brings matplotlib.

            write_structures(path_file, images)
            run.finish_with_page(report, sections(found, images))
    return found


def _free_energy(
    run: Run, located: Sequence[tuple[str, Atoms]], calculator: Any, report: FilePath | None
) -> FreeEnergy:
    settings, evaluator = run.choose(BarrierOptions), run.precise_evaluator(located)
    reaction = Reaction.of([atoms for _, atoms in located], run.choose(FreeEnergyOptions))
    if settings.isotope:
        reaction.first.set_masses(masses_with_isotopes(reaction.first, settings.isotope))
    teacher = None if calculator is None else run.teacher(calculator, located[0])

    def energies(frames: Sequence[Atoms]) -> list[float]:
        assert teacher
        return [teacher.label(atoms, run.journal).energy for atoms in frames]

    compute = Compute.choose(**run.options)
    conditions = Conditions(settings.temperature, settings.precision, run.choose(WindowOptions), compute)

    def watch(simulation: Simulation) -> Observer:
        return watcher(simulation, Guard(run.model, run.choose(GuardOptions)))

    found, frames = find_free_energy(
        run.model, reaction, conditions, watch, run.journal, energies if teacher else None
    )
    if report and (path_file := beside(report, "path.xyz")):
        from symmforce.workflows.free_energy.page import sections  # It brings matplotlib.

        write_structures(
            path_file, [with_results(each, evaluator.of(each), run.model) for each in frames.values()]
        )
        run.finish_with_page(report, sections(found, frames))
    return found


def find_barrier(
    model: Potential,
    evaluator: Evaluator,
    ends: Ends,
    settings: BarrierOptions,
    journal: Journal,
    teacher: Teacher | None = None,
) -> Crossing:
    notes: list[str] = []
    logger.info("Relaxing the ends.")
    first, last = _relaxed_ends(evaluator, ends.images, notes)
    routes = routes_of(evaluator, ends, first, last, settings.images, BAND_FMAX, journal=journal)
    route = lowest_route(routes, limit_of_data(model))
    if note := choice_note(route, routes):
        notes.append(note)
    images, energies, top = list(route.images), route.energies, route.top
    if not np.isfinite(energies).all():
        raise SimulationError("atoms collide on the path; give an image between the ends that avoids that")
    if energies[top] < max(energies[[0, -1]]):
        raise SimulationError("the energy has no maximum between the ends, so one of them is no stable state")
    if len(find_peaks(energies, prominence=OTHER_PEAK)[0]) > 1:
        notes.append("The path rests in a state between its ends. The figures are of its highest saddle.")

    logger.info("Refining the saddle, and finding the vibrations.")
    places = 0, top, -1
    active = nearest_atoms([images[place] for place in places], VIBRATING_ATOMS)
    points = [
        refine(evaluator, images[place], order, settings.point_precision, active)
        for place, order in zip(places, ORDERS, strict=True)
    ]
    has_strayed = length_of([images[top], points[1].atoms]) > STRAYED
    if has_strayed and points[1].outputs.energy < max(energies[top - 1], energies[top + 1]):
        raise SimulationError(
            "the path's highest image slides to the saddle of another path; give more --images, or an image "
            "near the saddle"
        )
    if has_strayed:
        notes.append("The saddle lies well off the band, so check that it connects the two ends.")
    for place, point in zip(places, points, strict=True):
        images[place] = point.atoms
    corrections = _corrections(teacher, points, journal) if teacher else None
    return crossing_of(model, evaluator, route.matching, images, points, settings, corrections, notes)


def _relaxed_ends(evaluator: Evaluator, path: Sequence[Atoms], notes: list[str]) -> list[Atoms]:
    ends = {"first": path[0], "last": path[-1]}
    minima = minimize(
        evaluator, [(f"the {name} end", end) for name, end in ends.items()], RelaxOptions(END_FMAX)
    )
    for (name, end), minimum in zip(ends.items(), minima, strict=True):
        if (moved := length_of([end, minimum.atoms])) > STRAYED:
            notes.append(f"Relaxing the {name} end moved an atom by {moved:.1f} Å.")
    return [minimum.atoms for minimum in minima]


def _corrections(teacher: Teacher, points: Sequence[StationaryPoint], journal: Journal) -> np.ndarray:
    """Return (2, points) eV: the teacher's energy over the model's, and its gain on relaxing."""
    logger.info("Asking the teacher for the ends and the saddle.")
    corrections = []
    for index, (point, order) in enumerate(zip(points, ORDERS, strict=True)):
        # A journal of format version 5 numbers its corrections, which serve if its band has these points.
        correction = journal.finished(f"{TEACHER} {teacher.traits.fingerprint} {index}")
        if not (correction and _lies_on(journal.finished("band"), point.atoms, index)):
            label = teacher.label(point.atoms, journal)
            _, gains = point.modes.step(label.forces, order)
            correction = label.energy - point.outputs.energy, gains.sum()
        corrections.append(correction)
    return np.transpose(corrections)


def _lies_on(band: list, atoms: Atoms, index: int) -> bool:
    if np.shape(band)[1:2] != (len(atoms),):
        return False
    images = superposed(np.array(band), atoms.positions) if is_free_molecule(atoms) else np.array(band)
    own = images[1:-1] if ORDERS[index] else images[[-bool(index)]]
    return abs(own - atoms.positions).max((1, 2)).min() < SAME_PLACE
