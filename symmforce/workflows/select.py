"""Picking the frames that are most worth labelling."""

import logging
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.compute import Compute
from symmforce.data.formats.ase_io import check_results_are_current, detached
from symmforce.data.formats.writing import check_extxyz_name, write_structures
from symmforce.data.frame import is_from_md
from symmforce.data.reading import Source, listed, structures_of
from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.selection import most_valuable
from symmforce.interfaces.calculator import SymmForceCalculator
from symmforce.options.compute import ComputeOptions
from symmforce.options.declaring import choose, refuse_unknown
from symmforce.options.learning import SelectOptions
from symmforce.options.reading import ReadOptions
from symmforce.potential import Potential, as_potential
from symmforce.runs.outputs import claim

logger = logging.getLogger(__name__)


def select(
    model: Potential | FilePath,
    pool: Source,
    count: int = 50,
    output: FilePath | None = None,
    overwrite: bool = False,
    **options: Any,
) -> list[int]:
    """The indices of `count` frames that are uncertain and unlike each other, the most valuable first.

    With `output`, they are written there too. The options are the calculator's and the reader's.
    """
    refuse_unknown(options, [ReadOptions, ComputeOptions])
    count = choose(SelectOptions, {"count": count}).count
    pool = listed(pool)
    if output is not None:
        check_extxyz_name(output)
    with claim([output], [model, *pool], overwrite):
        potential = as_potential(model)
        evaluator = Evaluator(potential, Compute.choose(**options))
        structures = structures_of(pool, choose(ReadOptions, options))
        potential.check_states(structures)
        potential.required_uncertainty()
        if count > len(structures):
            raise InputError(f"{count} frames are asked for, but the pool has only {len(structures)}")
        picked, uncertainties = most_valuable(evaluator, structures, count)
        if output is not None:
            frames = [_for_labelling(*structures[index], uncertainties[index]) for index in picked]
            if any("energy" in atoms.info or "forces" in atoms.arrays for atoms in frames):
                logger.info(
                    "The picks keep the pool's energies and forces. Unless those are labels, replace them."
                )
            write_structures(output, frames)
    return picked


def _for_labelling(location: str, source: Atoms, uncertainty: np.ndarray) -> Atoms:
    """A copy that says where it is from, without results that would pass for its labels and are not."""
    current = source.calc is not None and not isinstance(source.calc, SymmForceCalculator)
    try:
        check_results_are_current(source, location)
    except InputError:
        current = False
    atoms = detached(source if current else source.copy())
    if is_from_md(atoms, atoms.info.get("energy")):
        for key in ("symmforce_energy", "energy", "stress"):
            atoms.info.pop(key, None)
        atoms.arrays.pop("forces", None)
    atoms.info["symmforce_origin"] = location
    atoms.arrays["symmforce_uncertainty"] = uncertainty.astype(float)
    return atoms
