"""From two structures to the saddle between them, and its rates."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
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
from symmforce.dynamics.relaxation import minimize
from symmforce.dynamics.start import is_free_molecule, read_starts
from symmforce.errors import InputError, SimulationError
from symmforce.files import FilePath
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.guard import limit_of_data
from symmforce.limits import MAX_HESSIAN_ATOMS
from symmforce.options.compute import ComputeOptions
from symmforce.options.declaring import choose, refuse_unknown
from symmforce.options.reading import ReadOptions
from symmforce.options.relaxation import BarrierOptions, RelaxOptions
from symmforce.potential import Potential, as_potential
from symmforce.runs.journal import Journal, beside, journal_beside
from symmforce.teachers.asking import Asker
from symmforce.workflows.barrier.ends import Ends, length_of
from symmforce.workflows.barrier.figures import Crossing, crossing_of
from symmforce.workflows.barrier.matching import SAME_PLACE
from symmforce.workflows.barrier.rates import ORDERS, nearest_atoms
from symmforce.workflows.barrier.results import Barrier
from symmforce.workflows.barrier.routes import BAND_FMAX, choice_note, lowest_route, routes_of
from symmforce.workflows.structures import bare_copy, digest_of

logger = logging.getLogger(__name__)

END_FMAX = 1e-4  # eV/Å
VIBRATING_ATOMS = 400  # at most, around those that move
OTHER_PEAK = 0.02  # eV. A second maximum that stands out by this much marks a state in between.
STRAYED = 1.0  # Å that an atom may move while an end is relaxed or the saddle is refined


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
) -> Barrier:
    """What `symmforce barrier --json` prints. `report` is an HTML page to write, with the path beside it.

    Lists of structures, or one file that holds a whole path, give images between the ends. The options are
    that command's flags. With a `calculator`, three of its calls correct the energies.
    """
    refuse_unknown(options, (BarrierOptions, ReadOptions, ComputeOptions))
    settings = choose(BarrierOptions, options)
    path_file = beside(report, "path.xyz")
    sources = listed(initial) + ([] if final is None else listed(final))
    with journal_beside(report, [model, *sources], overwrite, resume, path_file) as journal:
        located = read_starts(sources, choose(ReadOptions, options), is_path=True)
        potential = as_potential(model)
        potential.check_states(located)
        evaluator = Evaluator(potential, Compute.choose(**options).precise(options.get("dtype")))
        for location, atoms in located:
            if len(atoms) > MAX_HESSIAN_ATOMS:
                raise InputError(
                    f"{location}: {len(atoms):,} atoms are past the limit of {MAX_HESSIAN_ATOMS:,}"
                )
            evaluator.prepare(atoms, location)  # This refuses what the model cannot take.
        ends = Ends([atoms for _, atoms in located])
        if settings.isotope:
            ends.set_masses(masses_with_isotopes(ends.images[0], settings.isotope))
        structures = [digest_of(atoms) for _, atoms in located]
        journal.belongs_to(model=potential.digest(), structure=structures, images=settings.images)
        ask = None if calculator is None else Asker(calculator)
        found, images = find_barrier(potential, evaluator, ends, settings, journal, ask)
        if report and path_file:
            from symmforce.report.html import write_page  # It brings matplotlib, which is slow to import.
            from symmforce.workflows.barrier.page import sections

            write_structures(path_file, images)
            write_page(report, Path(report).stem, sections(found, images))
    return found


def find_barrier(
    model: Potential,
    evaluator: Evaluator,
    ends: Ends,
    settings: BarrierOptions,
    journal: Journal,
    ask: Asker | None = None,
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
        refine(evaluator, images[place], order, settings.precision, active)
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
    corrections = _corrections(ask, points, journal) if ask else None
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


def _corrections(ask: Asker, points: Sequence[StationaryPoint], journal: Journal) -> np.ndarray:
    """(2, points) eV. The teacher's energy over the model's, and what it gains in moving to its own point."""

    def correction(point: StationaryPoint, order: int) -> tuple[float, float]:
        label = ask(bare_copy(point.atoms))
        _, gains = point.modes.step(label.arrays["forces"], order)
        return label.info["energy"] - point.outputs.energy, gains.sum()

    logger.info("Asking the teacher for the ends and the saddle.")
    return np.transpose(
        [
            journal.remember(_name_of_call(ask, points, k, journal), partial(correction, points[k], order))
            for k, order in enumerate(ORDERS)
        ]
    )


def _name_of_call(ask: Asker, points: Sequence[StationaryPoint], index: int, journal: Journal) -> str:
    """Return the journal's name for the teacher's call on one point.

    A journal of format version 5 numbers its calls. They serve if its band has passed through these points.
    """
    atoms = points[index].atoms
    if (band := journal.finished("band")) and np.shape(band)[1] == len(atoms):
        images = superposed(np.array(band), atoms.positions) if is_free_molecule(atoms) else np.array(band)
        own = images[1:-1] if ORDERS[index] else images[[-bool(index)]]
        if abs(own - atoms.positions).max((1, 2)).min() < SAME_PLACE:
            return f"teacher {ask.fingerprint} {index}"
    return f"teacher {ask.fingerprint} {digest_of(atoms)}"
