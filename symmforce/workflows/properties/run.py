"""From a model and a crystal to its properties."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.compute import Compute
from symmforce.data.electrons import State, state_of
from symmforce.data.geometry import filled_directions
from symmforce.data.reading import structures_of
from symmforce.dynamics.thermo import GRAMS_PER_CUBIC_CENTIMETRE
from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.limits import MAX_CRYSTAL_ATOMS, MAX_HESSIAN_ATOMS, MAX_PRIMITIVE_ATOMS
from symmforce.options.compute import ComputeOptions
from symmforce.options.declaring import choose, refuse_unknown
from symmforce.options.reading import ReadOptions
from symmforce.options.relaxation import CrystalOptions
from symmforce.potential import Potential, as_potential
from symmforce.runs.outputs import claim
from symmforce.workflows.properties import defects
from symmforce.workflows.properties.bench import Workbench
from symmforce.workflows.properties.mechanics import EquationOfState, elastic_constants, is_stable, moduli
from symmforce.workflows.properties.page import write_crystal_page
from symmforce.workflows.properties.phonons import TEMPERATURE_STEP, Phonons, thermal_expansion
from symmforce.workflows.properties.results import (
    CrystalProperties,
    HeatCapacity,
    PhononSpectrum,
    ThermalExpansion,
)
from symmforce.workflows.properties.symmetry import Symmetry

logger = logging.getLogger(__name__)

EXPANDED, COMPRESSED = 1, 4  # the points of the equation of state whose phonons give the expansion
RELAXED_SYMPREC = 1e-3  # Å, at most. A relaxed crystal's slight distortion is real.
LEAST_SUPERCELL = 2.0  # cutoffs. In a narrower one, an atom sees a vacancy and its image at once.
CELL_PARAMETERS = "a", "b", "c", "alpha", "beta", "gamma"


def properties(
    model: Potential | FilePath,
    crystal: Atoms | FilePath,
    report: FilePath | None = None,
    *,
    overwrite: bool = False,
    **options: Any,
) -> CrystalProperties:
    """What `symmforce properties --json` prints. `report` is an HTML page to write.

    The options are that command's flags. Here `dtype` defaults to float64.
    """
    refuse_unknown(options, (CrystalOptions, ReadOptions, ComputeOptions))
    settings = choose(CrystalOptions, options)
    with claim([report], [model, crystal], overwrite):
        location, given = structures_of(crystal, choose(ReadOptions, options))[-1]
        _refuse_all_but_crystals(given, location)
        atoms = Atoms(given.numbers, given.positions, masses=given.get_masses(), cell=given.cell, pbc=True)
        compute = Compute.choose(**options | {"dtype": options.get("dtype") or "float64"})
        bench = Workbench(as_potential(model), compute)
        bench.evaluator.prepare(atoms, location)  # This refuses what the model cannot take.
        found = _all_properties(bench, atoms, settings, location)
        if report:
            title = (
                found.formula if isinstance(model, Potential) else f"{found.formula} by {Path(model).name}"
            )
            write_crystal_page(report, title, found)
    return found


def _refuse_all_but_crystals(atoms: Atoms, location: str) -> None:
    if not len(atoms) or not atoms.pbc.all():
        raise InputError(
            f"{location}: is no crystal, which has atoms and is periodic along all three vectors"
        )
    if len(atoms) > MAX_CRYSTAL_ATOMS:
        raise InputError(
            f"{location}: {len(atoms):,} atoms are past the limit of {MAX_CRYSTAL_ATOMS:,}; give a unit cell"
        )
    if not filled_directions(atoms).all():
        raise InputError(
            f"{location}: has vacuum, as a slab, a sheet or a molecule has; give the bulk crystal"
        )
    if state_of(atoms).rounded() != State():
        raise InputError(f"{location}: declares a charge or a spin, which supercells and slabs cannot keep")


def _all_properties(
    bench: Workbench, atoms: Atoms, settings: CrystalOptions, location: str
) -> CrystalProperties:
    before = _symmetry(atoms, settings.symprec, location)
    width = _supercell_width(bench, before, settings.supercell)
    logger.info("Relaxing %s, of space group %s.", before.primitive.symbols.formula, before.space_group)
    (relaxed,) = bench.relax("lattice", [before.primitive_as_given], "full")
    symmetry = _symmetry(relaxed.atoms, min(settings.symprec, RELAXED_SYMPREC), location)
    if symmetry.number != before.number:
        bench.notes.append(
            f"Relaxing took the space group from {before.space_group} to {symmetry.space_group}."
        )
    primitive, energy = symmetry.primitive, relaxed.outputs.energy / len(relaxed.atoms)
    copies = np.rint(atoms.cell.array @ np.linalg.inv(before.primitive_as_given.cell.array))

    elastic, state = elastic_constants(bench, relaxed.atoms), None
    if is_stable(elastic):
        state = EquationOfState.of(bench, primitive, 1 / np.linalg.inv(elastic)[:3, :3].sum())
    else:
        bench.notes.append(
            "The crystal is elastically unstable, so of its moduli only Voigt's bulk modulus is given."
        )
    fitted = state.results() if state else None

    logger.info("Finding its phonons.")
    bench.record("phonons", [relaxed])
    vibrations = _vibrations(bench, symmetry, state if fitted else None, width, settings.max_temperature)
    logger.info("Relaxing its vacancies and surfaces.")
    vacancies = defects.vacancies(bench, symmetry, energy, width)
    surfaces = defects.surfaces(bench, symmetry, energy, width)
    if bench.limit is None:
        bench.notes.append("The model has no uncertainty, so no figure is checked against its data.")
    return CrystalProperties(
        primitive.get_chemical_formula("metal", empirical=True),
        symmetry.space_group,
        copies @ relaxed.atoms.cell.array,
        dict(zip(CELL_PARAMETERS, symmetry.conventional.cell.cellpar(), strict=True)),
        primitive.get_masses().sum() / primitive.cell.volume / GRAMS_PER_CUBIC_CENTIMETRE,
        energy,
        elastic,
        *moduli(elastic),
        fitted,
        *vibrations,
        *vacancies,
        surfaces,
        outside_data={figure: bench.is_outside(value) for figure, value in bench.uncertainties.items()},
        uncertainty={"limit": bench.limit, **bench.uncertainties},
        notes=bench.notes,
    )


def _supercell_width(bench: Workbench, symmetry: Symmetry, asked: float) -> float:
    """In Å. One that is too narrow for right figures is widened, and one that is too wide is refused."""
    width = max(asked, LEAST_SUPERCELL * bench.evaluator.model.cutoff)
    if width > asked:
        bench.notes.append(f"Supercells and slabs are {width:g} Å wide, since the model's cutoff needs that.")
    if (count := len(symmetry.primitive) * math.prod(symmetry.supercell_counts(width))) > MAX_HESSIAN_ATOMS:
        limit = f"past the limit of {MAX_HESSIAN_ATOMS:,}"
        raise InputError(
            f"a supercell of {width:g} Å has {count:,} atoms, which is {limit}; lower --supercell"
        )
    return width


def _symmetry(atoms: Atoms, tolerance: float, location: str) -> Symmetry:
    symmetry = Symmetry.of(atoms, tolerance, location)
    if (count := len(symmetry.primitive)) > MAX_PRIMITIVE_ATOMS:
        raise InputError(
            f"{location}: its primitive cell of {count:,} atoms is past the limit of {MAX_PRIMITIVE_ATOMS}; "
            "if they are displaced from a smaller one, raise --symprec"
        )
    return symmetry


def _vibrations(
    bench: Workbench, symmetry: Symmetry, state: EquationOfState | None, width: float, max_temperature: float
) -> tuple[PhononSpectrum, HeatCapacity | None, ThermalExpansion | None]:
    counts = symmetry.supercell_counts(width)
    phonons = Phonons(bench.evaluator, symmetry.primitive, counts)
    spectrum = phonons.results()
    if not spectrum.stable:
        bench.notes.append(
            "Some phonons are imaginary, so there is no heat capacity and no thermal expansion."
        )
        return spectrum, None, None
    temperatures = np.arange(0, max_temperature + 1, TEMPERATURE_STEP)
    free_energy, capacities = phonons.thermal(temperatures)
    capacity = HeatCapacity(temperatures, capacities)
    if state is None:
        bench.notes.append("Without an equation of state there is no thermal expansion.")
        return spectrum, capacity, None
    bench.record("thermal_expansion", state.minima)
    others = [Phonons(bench.evaluator, state.minima[point].atoms, counts) for point in (EXPANDED, COMPRESSED)]
    if not all(other.is_stable for other in others):
        bench.notes.append("At a nearby volume some phonons are imaginary, so there is no thermal expansion.")
        return spectrum, capacity, None
    volumes = [
        symmetry.primitive.cell.volume / len(symmetry.primitive),
        *state.volumes[[EXPANDED, COMPRESSED]],
    ]
    free_energies = [free_energy, *(other.thermal(temperatures)[0] for other in others)]
    return (
        spectrum,
        capacity,
        thermal_expansion(state, np.array(volumes), np.array(free_energies), temperatures),
    )
