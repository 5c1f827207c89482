"""Relaxing every frame of a file."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from symmforce.compute import Compute
from symmforce.data.formats.ase_io import detached
from symmforce.data.formats.writing import check_extxyz_name, write_structures
from symmforce.data.keys import meaning_of
from symmforce.data.reading import Source, listed, structures_of
from symmforce.dynamics.relaxation import Minimum, minima_as_found
from symmforce.dynamics.start import as_ase_atoms, refuse_unfit_start
from symmforce.dynamics.trajectory import with_results
from symmforce.errors import DataWarning, InputError
from symmforce.files import FilePath
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.guard import REMEDY, Guard
from symmforce.options.compute import ComputeOptions
from symmforce.options.declaring import choose, refuse_unknown
from symmforce.options.dynamics import GuardOptions
from symmforce.options.reading import ReadOptions
from symmforce.options.relaxation import RelaxOptions
from symmforce.potential import Potential, as_potential
from symmforce.runs.outputs import claim

logger = logging.getLogger(__name__)

MAX_NAMED = 10  # frames in a message
# These fields belong to the positions before.
STALE_PREFIXES = ("symmforce_", "md_", "time_fs", "momenta", "outside_data")


def relax(
    model: Potential | FilePath,
    frames: Source,
    output: FilePath | None = None,
    *,
    overwrite: bool = False,
    progress: Callable[[float], None] | None = None,
    **options: Any,
) -> list[Atoms]:
    """Each structure at its nearest minimum, with its results and with `info["converged"]`.

    The options are the flags of `symmforce relax`. `progress` is called with the fraction that is done.
    """
    refuse_unknown(options, (RelaxOptions, GuardOptions, ReadOptions, ComputeOptions))
    settings, frames = choose(RelaxOptions, options), listed(frames)
    if output is not None:
        check_extxyz_name(output)
    with claim([output], [model, *frames], overwrite):
        potential = as_potential(model)
        guard = Guard(potential, choose(GuardOptions, options))
        given = structures_of(frames, choose(ReadOptions, options))
        structures = [(location, _without_labels(atoms)) for location, atoms in given]
        for location, atoms in structures:
            refuse_unfit_start(atoms, location)
            if settings.pressure and not (atoms.pbc.any() and atoms.cell.volume):
                raise InputError(f"{location}: a pressure needs a periodic cell with a volume")
        potential.check_states(structures)
        evaluator = Evaluator(potential, Compute.choose(**options))
        minima: dict[int, Minimum] = {}
        try:
            for index, minimum in minima_as_found(evaluator, structures, settings, settings.pressure or 0):
                minima[index] = minimum
                if progress:
                    progress(len(minima) / len(structures))
        except KeyboardInterrupt:
            if output is not None and minima:
                write_structures(output, _frames(structures, minima, guard))
                message = "Stopped. %s has %d finished frames, and the others as they were, with converged=F."
                logger.warning(message, output, len(minima))
            raise
        relaxed = _frames(structures, minima, guard)
        if output is not None:
            write_structures(output, relaxed)
    _report([(location, minima[index]) for index, (location, _) in enumerate(structures)], guard, settings)
    return [_for_ase(atoms) for atoms in relaxed]


def _frames(structures: list[tuple[str, Atoms]], minima: dict[int, Minimum], guard: Guard) -> list[Atoms]:
    """A minimum outside the model's data is none that the model can vouch for, so it has not converged."""
    frames = []
    for index, (_, start) in enumerate(structures):
        if minimum := minima.get(index):
            is_outside = guard.is_automatic and guard.is_outside(minimum.outputs)
            frames.append(with_results(minimum.atoms, minimum.outputs, guard.model))
            frames[-1].info |= {
                "converged": minimum.converged and not is_outside,
                "relax_steps": minimum.steps,
            }
            frames[-1].info["outside_data"] = is_outside
        else:
            frames.append(start.copy())
            frames[-1].info["converged"] = False
    return frames


def _report(minima: list[tuple[str, Minimum]], guard: Guard, settings: RelaxOptions) -> None:
    """Warn of the frames that failed."""
    if failed := [f"{location} (at {each.residual:.2g})" for location, each in minima if not each.converged]:
        count = f"{len(failed)} of {len(minima)} frames did not converge to {settings.fmax:g} eV/Å"
        message = f"{count} in {settings.steps} steps, and have converged=F: {_listed(failed)}"
        warnings.warn(message, DataWarning, stacklevel=3)
    if not (outside := [(location, each) for location, each in minima if guard.is_outside(each.outputs)]):
        return
    location, first = outside[0]
    cause = f"{location}: once relaxed, {guard.describe(first.atoms, first.outputs)}"
    if guard.is_automatic:
        count = f"{len(outside)} of {len(minima)} frames end outside the model's data, and have converged=F"
        cause = f"{count}: {_listed([location for location, _ in outside])}. {cause} {REMEDY}."
    guard.report(cause, "warn")


def _listed(names: list[str]) -> str:
    return "; ".join(names[:MAX_NAMED]) + ("; and more" if len(names) > MAX_NAMED else "")


def _without_labels(source: Atoms) -> Atoms:
    """A copy with the user's other fields. The labels would pass for those of the relaxed structure."""
    atoms = detached(source)
    for fields in (atoms.info, atoms.arrays):
        for key in list(fields):
            if meaning_of(str(key)) or str(key).startswith(STALE_PREFIXES):
                del fields[key]
    return atoms


def _for_ase(atoms: Atoms) -> Atoms:
    """With its results in a calculator and its fixed atoms as constraints, as ASE would read the file."""
    results = {name: atoms.info.pop(name, None) for name in ("energy", "stress")}
    atoms.calc = SinglePointCalculator(atoms, forces=atoms.arrays.pop("forces"), **results)
    return as_ase_atoms(atoms)
