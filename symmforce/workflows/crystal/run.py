"""From a model and a crystal to its properties. docs/properties.md gives the keys and their units."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.compute import Compute
from symmforce.data.electrons import State, state_of
from symmforce.data.reading import structures_of
from symmforce.dynamics.logs import GRAMS_PER_CUBIC_CENTIMETRE
from symmforce.errors import InputError
from symmforce.files import FilePath, claimed, refuse_inputs
from symmforce.limits import MAX_PRIMITIVE_ATOMS
from symmforce.options import ComputeOptions, CrystalOptions, ReadOptions, choose, refuse_unknown
from symmforce.potential import Potential, as_potential
from symmforce.report.crystal import write_crystal_page
from symmforce.workflows.crystal import defects
from symmforce.workflows.crystal.bench import Workbench
from symmforce.workflows.crystal.mechanics import MODULI, EquationOfState, elastic_constants, moduli
from symmforce.workflows.crystal.phonons import TEMPERATURE_STEP, Phonons, thermal_expansion
from symmforce.workflows.crystal.symmetry import Symmetry
from symmforce.workflows.plain import as_plain

logger = logging.getLogger(__name__)

EXPANDED, COMPRESSED = 1, 4  # the points of the equation of state whose phonons give the expansion
RELAXED_SYMPREC = 1e-3  # Å, at most. A relaxed crystal's slight distortion is real.


def properties(
    model: Potential | FilePath,
    crystal: Atoms | FilePath,
    report: FilePath | None = None,
    *,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """What `symmforce properties --json` prints. `report` is an HTML page to write.

    The options are that command's flags. Here `dtype` defaults to float64.
    """
    refuse_unknown(options, (CrystalOptions, ReadOptions, ComputeOptions))
    settings = choose(CrystalOptions, options)
    if report:
        refuse_inputs([report], [model, crystal])
    with claimed(report, overwrite):
        location, given = structures_of(crystal, choose(ReadOptions, options))[-1]
        if not len(given) or not given.pbc.all():
            raise InputError(
                f"{location}: is no crystal, which has atoms and is periodic along all three vectors"
            )
        if state_of(given).rounded() != State():
            raise InputError(
                f"{location}: declares a charge or a spin, which supercells and slabs cannot keep"
            )
        atoms = Atoms(given.numbers, given.positions, cell=given.cell, pbc=True)
        bench = Workbench(
            as_potential(model), Compute.choose(**options | {"dtype": options.get("dtype") or "float64"})
        )
        bench.evaluator.prepare(atoms, location)  # This refuses what the model cannot take.
        found = as_plain(_all_properties(bench, atoms, settings, location))
        if report:
            title = (
                found["formula"]
                if isinstance(model, Potential)
                else f"{found['formula']} by {Path(model).name}"
            )
            write_crystal_page(report, title, found)
    return found


def _all_properties(
    bench: Workbench, atoms: Atoms, settings: CrystalOptions, location: str
) -> dict[str, Any]:
    before = _symmetry(atoms, settings.symprec, location)
    logger.info("Relaxing %s, of space group %s.", before.primitive.symbols.formula, before.space_group)
    (relaxed,) = bench.relax("lattice", [before.primitive_as_given], "full")
    symmetry = _symmetry(relaxed.atoms, min(settings.symprec, RELAXED_SYMPREC), location)
    if symmetry.number != before.number:
        bench.notes.append(
            f"Relaxing took the space group from {before.space_group} to {symmetry.space_group}."
        )
    primitive, energy = symmetry.primitive, relaxed.outputs.energy / len(relaxed.atoms)
    copies = np.rint(atoms.cell.array @ np.linalg.inv(before.primitive_as_given.cell.array))
    found: dict[str, Any] = {
        "formula": primitive.get_chemical_formula("metal", empirical=True),
        "space_group": symmetry.space_group,
        "lattice": copies @ relaxed.atoms.cell.array,
        "conventional_cell": dict(
            zip(("a", "b", "c", "alpha", "beta", "gamma"), symmetry.conventional.cell.cellpar(), strict=True)
        ),
        "density": primitive.get_masses().sum() / primitive.cell.volume / GRAMS_PER_CUBIC_CENTIMETRE,
        "energy_per_atom": energy,
        "elastic": (elastic := elastic_constants(bench, relaxed.atoms)),
    }
    state = None
    if np.linalg.eigvalsh(elastic)[0] > 0:
        found |= moduli(elastic)
        state = EquationOfState.of(bench, primitive, 1 / np.linalg.inv(elastic)[:3, :3].sum())
    else:
        found |= dict.fromkeys(MODULI) | {"bulk_modulus": elastic[:3, :3].sum() / 9}
        bench.notes.append(
            "The crystal is elastically unstable, so of its moduli only Voigt's bulk modulus is given."
        )
    found["equation_of_state"] = state and state.results()

    logger.info("Finding its phonons.")
    bench.record("phonons", [relaxed])
    found |= _vibrations(bench, symmetry, state if found["equation_of_state"] else None, settings)
    logger.info("Relaxing its vacancies and surfaces.")
    found |= defects.vacancies(bench, symmetry, energy, settings.supercell)
    found["surfaces"] = defects.surfaces(bench, symmetry, energy, settings.supercell)
    if bench.limit is None:
        bench.notes.append("The model has no uncertainty, so no figure is checked against its data.")
    return found | {
        "outside_data": {figure: bench.is_outside(value) for figure, value in bench.uncertainties.items()},
        "uncertainty": {"limit": bench.limit, **bench.uncertainties},
        "notes": bench.notes,
    }


def _symmetry(atoms: Atoms, tolerance: float, location: str) -> Symmetry:
    symmetry = Symmetry.of(atoms, tolerance, location)
    if (count := len(symmetry.primitive)) > MAX_PRIMITIVE_ATOMS:
        raise InputError(
            f"{location}: its primitive cell of {count:,} atoms is past the limit of {MAX_PRIMITIVE_ATOMS}; "
            "if they are displaced from a smaller one, raise --symprec"
        )
    return symmetry


def _vibrations(
    bench: Workbench, symmetry: Symmetry, state: EquationOfState | None, settings: CrystalOptions
) -> dict[str, Any]:
    counts = symmetry.supercell_counts(settings.supercell)
    phonons = Phonons(bench.evaluator, symmetry.primitive, counts)
    found: dict[str, Any] = {"phonons": phonons.results(), "heat_capacity": None, "thermal_expansion": None}
    if not found["phonons"]["stable"]:
        bench.notes.append(
            "Some phonons are imaginary, so there is no heat capacity and no thermal expansion."
        )
        return found
    temperatures = np.arange(0, settings.max_temperature + 1, TEMPERATURE_STEP)
    free_energy, capacity = phonons.thermal(temperatures)
    found["heat_capacity"] = {"temperatures": temperatures, "values": capacity}
    if state is None:
        bench.notes.append("Without an equation of state there is no thermal expansion.")
        return found
    minima = [state.minima[EXPANDED], state.minima[COMPRESSED]]
    bench.record("thermal_expansion", state.minima)
    others = [Phonons(bench.evaluator, minimum.atoms, counts) for minimum in minima]
    if not all(other.is_stable for other in others):
        bench.notes.append("At a nearby volume some phonons are imaginary, so there is no thermal expansion.")
        return found
    volumes = [
        symmetry.primitive.cell.volume / len(symmetry.primitive),
        *state.volumes[[EXPANDED, COMPRESSED]],
    ]
    free_energies = [free_energy, *(other.thermal(temperatures)[0] for other in others)]
    found["thermal_expansion"] = thermal_expansion(
        state, np.array(volumes), np.array(free_energies), temperatures
    )
    return found
