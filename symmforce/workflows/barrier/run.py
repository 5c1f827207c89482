"""From two structures to the saddle between them, and its rates."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from scipy.signal import find_peaks

from symmforce.compute import Compute
from symmforce.data.formats.writing import write_structures
from symmforce.dynamics.band import Band, climb
from symmforce.dynamics.modes import StationaryPoint, refine
from symmforce.dynamics.relaxation import minimize
from symmforce.dynamics.start import read_start
from symmforce.errors import InputError, SimulationError
from symmforce.files import FilePath
from symmforce.inference.evaluator import Evaluator
from symmforce.limits import MAX_HESSIAN_ATOMS
from symmforce.options.compute import ComputeOptions
from symmforce.options.declaring import choose, refuse_unknown
from symmforce.options.reading import ReadOptions
from symmforce.options.relaxation import BarrierOptions, RelaxOptions
from symmforce.potential import Potential, as_potential
from symmforce.runs.journal import Journal, beside, journal_beside
from symmforce.teachers.asking import Asker
from symmforce.workflows.barrier.figures import Crossing, crossing_of
from symmforce.workflows.barrier.path import SAME_PLACE, interpolated, length_of, matched_ends
from symmforce.workflows.barrier.rates import ORDERS, nearest_atoms
from symmforce.workflows.barrier.results import Barrier
from symmforce.workflows.structures import bare_copy, moved_to

logger = logging.getLogger(__name__)

END_FMAX, BAND_FMAX = 1e-4, 0.02  # eV/Å. Newton's method takes the saddle on from there.
VIBRATING_ATOMS = 400  # at most, around those that move
OTHER_PEAK = 0.02  # eV. A second maximum that stands out by this much marks a state in between.
STRAYED = 1.0  # Å that an atom may move while an end is relaxed or the saddle is refined


def barrier(
    model: Potential | FilePath,
    initial: Atoms | FilePath,
    final: Atoms | FilePath,
    report: FilePath | None = None,
    *,
    calculator: Any = None,
    resume: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Barrier:
    """What `symmforce barrier --json` prints. `report` is an HTML page to write, with the path beside it.

    The options are that command's flags. With a `calculator`, three of its calls correct the energies.
    """
    refuse_unknown(options, (BarrierOptions, ReadOptions, ComputeOptions))
    settings = choose(BarrierOptions, options)
    path_file = beside(report, "path.xyz")
    with journal_beside(report, [model, initial, final], overwrite, resume, path_file) as journal:
        located = [read_start(end, choose(ReadOptions, options)) for end in (initial, final)]
        potential = as_potential(model)
        potential.check_states(located)
        evaluator = Evaluator(potential, Compute.choose(**options).precise(options.get("dtype")))
        for location, atoms in located:
            if len(atoms) > MAX_HESSIAN_ATOMS:
                raise InputError(
                    f"{location}: {len(atoms):,} atoms are past the limit of {MAX_HESSIAN_ATOMS:,}"
                )
            evaluator.prepare(atoms, location)  # This refuses what the model cannot take.
        ends = matched_ends([atoms for _, atoms in located])
        journal.belongs_to(
            model=potential.digest(), end=[atoms.positions for atoms in ends], images=settings.images
        )
        ask = None if calculator is None else Asker(calculator)
        found, images = find_barrier(potential, evaluator, ends, settings, journal, ask)
        if report and path_file:
            from symmforce.report.html import write_page  # It brings matplotlib, which is slow to import.
            from symmforce.workflows.barrier.page import sections

            write_structures(path_file, images)
            write_page(report, Path(report).stem, sections(found, images))
    return found


def relaxed_band(
    evaluator: Evaluator,
    path: Sequence[Atoms],
    images: int | None,
    fmax: float = BAND_FMAX,
    reach: float = math.inf,
) -> Band:
    """From two ends or from all images."""
    return climb(evaluator, interpolated(path[0], path[1], images) if len(path) == 2 else path, fmax, reach)


def find_barrier(
    model: Potential,
    evaluator: Evaluator,
    path: Sequence[Atoms],
    settings: BarrierOptions,
    journal: Journal,
    ask: Asker | None = None,
) -> Crossing:
    """`path` is what `matched_ends` gives."""
    notes: list[str] = []
    logger.info("Relaxing the ends.")
    first, last = _relaxed_ends(evaluator, path, notes)

    def band_positions() -> list[np.ndarray]:
        logger.info("Relaxing the path.")
        band = relaxed_band(evaluator, [first, *path[1:-1], last], settings.images)
        if not np.isfinite(band.energies).all():
            raise SimulationError("atoms collide on the path; give ends that are closer to each other")
        return [atoms.positions for atoms in band.images]

    images = [moved_to(first, positions) for positions in journal.remember("band", band_positions)]
    energies = np.array([evaluator.of(atoms).energy for atoms in images])
    top = 1 + int(energies[1:-1].argmax())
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
    if length_of([images[top], points[1].atoms]) > STRAYED:
        notes.append("The saddle lies well off the band, so check that it connects the two ends.")
    for place, point in zip(places, points, strict=True):
        images[place] = point.atoms
    return crossing_of(model, evaluator, images, points, settings, _corrections(ask, points, journal), notes)


def _relaxed_ends(evaluator: Evaluator, path: Sequence[Atoms], notes: list[str]) -> list[Atoms]:
    ends = {"first": path[0], "last": path[-1]}
    minima = minimize(
        evaluator, [(f"the {name} end", end) for name, end in ends.items()], RelaxOptions(END_FMAX)
    )
    for (name, end), minimum in zip(ends.items(), minima, strict=True):
        if (moved := length_of([end, minimum.atoms])) > STRAYED:
            notes.append(f"Relaxing the {name} end moved an atom by {moved:.1f} Å.")
    if length_of([minimum.atoms for minimum in minima]) < SAME_PLACE:
        raise SimulationError("both ends relax to the same minimum")
    return [minimum.atoms for minimum in minima]


def _corrections(ask: Asker | None, points: Sequence[StationaryPoint], journal: Journal) -> np.ndarray | None:
    """(2, points) eV. The teacher's energy over the model's, and what it gains in moving to its own point."""
    if ask is None:
        return None

    def correction(point: StationaryPoint, order: int) -> tuple[float, float]:
        label = ask(bare_copy(point.atoms))
        _, gains = point.modes.step(label.arrays["forces"], order)
        return label.info["energy"] - point.outputs.energy, gains.sum()

    logger.info("Asking the teacher for the ends and the saddle.")
    return np.transpose(
        [
            journal.remember(f"teacher {ask.fingerprint} {k}", partial(correction, points[k], order))
            for k, order in enumerate(ORDERS)
        ]
    )
