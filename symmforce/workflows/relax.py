"""Relaxing every frame of a file."""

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
from symmforce.dynamics.relaxation import Minimum, minimize
from symmforce.dynamics.start import as_ase_atoms, refuse_unfit_start
from symmforce.dynamics.trajectory import with_results
from symmforce.errors import DataWarning, InputError
from symmforce.files import FilePath, claimed, refuse_inputs
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.guard import Guard
from symmforce.options import ComputeOptions, GuardOptions, ReadOptions, RelaxOptions, choose, refuse_unknown
from symmforce.potential import Potential, as_potential

MAX_NAMED = 10  # frames in a message
STALE_PREFIXES = "symmforce_", "md_", "time_fs", "momenta"  # of fields that belong to the positions before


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
        refuse_inputs([output], [model, *frames])
    with claimed(output, overwrite):
        potential = as_potential(model)
        guard = Guard(potential, options)
        given = structures_of(frames, choose(ReadOptions, options))
        structures = [(location, _without_labels(atoms)) for location, atoms in given]
        for location, atoms in structures:
            refuse_unfit_start(atoms, location)
            if settings.pressure and not (atoms.pbc.any() and atoms.cell.volume):
                raise InputError(f"{location}: a pressure needs a periodic cell with a volume")
        potential.check_states(structures)
        evaluator = Evaluator(potential, Compute.choose(**options))
        minima = minimize(evaluator, structures, settings, settings.pressure or 0, progress)
        relaxed = [_as_frame(minimum) for minimum in minima]
        if output is not None:
            write_structures(output, relaxed)
    failures = []
    for (location, _), minimum in zip(structures, minima, strict=True):
        guard.check(minimum.atoms, minimum.outputs, f"{location}: once relaxed, ")
        if not minimum.converged:
            failures.append(f"{location} (at {minimum.residual:.2g})")
    if failures:
        named = "; ".join(failures[:MAX_NAMED]) + ("; and more" if len(failures) > MAX_NAMED else "")
        count = f"{len(failures)} of {len(minima)} frames did not converge to {settings.fmax:g} eV/Å"
        warnings.warn(
            f"{count} in {settings.steps} steps, and have converged=F: {named}", DataWarning, stacklevel=2
        )
    return [_for_ase(atoms) for atoms in relaxed]


def _without_labels(source: Atoms) -> Atoms:
    """A copy with the user's other fields. The labels would pass for those of the relaxed structure."""
    atoms = detached(source)
    for fields in (atoms.info, atoms.arrays):
        for key in list(fields):
            if meaning_of(str(key)) or str(key).startswith(STALE_PREFIXES):
                del fields[key]
    return atoms


def _as_frame(minimum: Minimum) -> Atoms:
    atoms = with_results(minimum.atoms, minimum.outputs)
    atoms.info |= {"converged": minimum.converged, "relax_steps": minimum.steps}
    return atoms


def _for_ase(atoms: Atoms) -> Atoms:
    """With its results in a calculator and its fixed atoms as constraints, as ASE would read the file."""
    results = {name: atoms.info.pop(name, None) for name in ("energy", "stress")}
    atoms.calc = SinglePointCalculator(atoms, forces=atoms.arrays.pop("forces"), **results)
    return as_ase_atoms(atoms)
