"""A crystal's properties, and the model's errors in them."""

import logging
import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from symmforce.dynamics.relaxation import Minimum
from symmforce.dynamics.thermo import density_of
from symmforce.errors import InputError, SimulationError
from symmforce.inference.committee import LACKING, MEMBERS
from symmforce.inference.evaluator import Evaluator
from symmforce.limits import MAX_HESSIAN_ATOMS
from symmforce.options.relaxation import CrystalOptions
from symmforce.workflows.properties import defects
from symmforce.workflows.properties.bench import Workbench
from symmforce.workflows.properties.mechanics import (
    EquationOfState,
    elastic_constants,
    is_stable,
    moduli,
    turned,
)
from symmforce.workflows.properties.phonons import Phonons, thermal_expansion
from symmforce.workflows.properties.results import (
    MODULI,
    TEMPERATURE_STEP,
    CrystalProperties,
    HeatCapacity,
    Surface,
    ThermalExpansion,
    Vacancy,
)
from symmforce.workflows.properties.symmetry import Symmetry, crystal_symmetry

logger = logging.getLogger(__name__)

# The phonons at these two points of the equation of state give the expansion.
EXPANDED = 1
COMPRESSED = 4
RELAXED_SYMPREC = 1e-3  # Å, at most. A relaxed crystal's slight distortion is real.
LEAST_SUPERCELL = 2.0  # cutoffs. In a narrower one, an atom sees a vacancy and its image at once.
COLLAPSED = 0.25  # A crystal that relaxes to under this share of its volume has fallen out of the data.
TWO_ROUTES = 0.03  # Two routes to one figure get a note if they differ by more than this share.
CELL_PARAMETERS = "a", "b", "c", "alpha", "beta", "gamma"

# The members of the committee find these figures again, and these parts of the figures that have parts.
COMPARED = "lattice", "conventional_cell", "density", "elastic", "standard_elastic", *MODULI
COMPARED_PARTS = {
    "equation_of_state": ("volume", "bulk_modulus", "pressure_derivative"),
    "phonons": ("highest", "special_points"),
    "heat_capacity": ("values",),
    "thermal_expansion": ("linear_coefficient",),
}


FindPhonons = Callable[[Evaluator, Atoms, np.ndarray], Phonons]  # from a primitive cell and its counts


class Bulk(NamedTuple):
    """The perfect crystal. `figures` has the fields of `CrystalProperties` up to the defects."""

    symmetry: Symmetry
    relaxed: Minimum
    figures: dict[str, Any]


def crystal_properties(
    bench: Workbench,
    atoms: Atoms,
    settings: CrystalOptions,
    location: str,
    wanted: Collection[str],
    find_phonons: FindPhonons = Phonons,
) -> CrystalProperties:
    """Return the `wanted` figures, of those in `FIGURES`. The others are None or empty."""
    before = crystal_symmetry(atoms, settings.symprec, location)
    width = supercell_width(bench, before, settings.supercell)
    copies = np.rint(atoms.cell.array @ np.linalg.inv(before.primitive_as_given.cell.array))

    logger.info(
        "Relaxing %s, of space group %s, and finding its phonons.",
        before.primitive.symbols.formula,
        before.space_group,
    )
    symmetry, relaxed, figures = _bulk(
        bench, before.primitive_as_given, copies, width, settings, wanted, find_phonons
    )
    if symmetry.number != before.number:
        bench.notes.insert(
            0, f"Relaxing took the space group from {before.space_group} to {symmetry.space_group}."
        )
    crystal = defects.Perfect(symmetry, figures["energy_per_atom"], width)
    vacancy_energy, vacancies, vacancy_errors = None, list[Vacancy](), dict[str, Any]()
    if "vacancies" in wanted:
        logger.info("Relaxing its vacancies.")
        vacancy_energy, vacancies, vacancy_errors = defects.vacancies(bench, crystal)
    surfaces, surface_errors = dict[str, Surface](), dict[str, Any]()
    if "surfaces" in wanted:
        logger.info("Relaxing its surfaces.")
        surfaces, surface_errors = defects.surfaces(bench, crystal)
    model_error = None
    if bench.committee:
        logger.info("Finding the model's errors.")
        rough = partial(Phonons, is_rough=True)

        def bulk_of(member: Evaluator) -> Bulk:
            return _bulk(Workbench(member), relaxed.atoms, copies, width, settings, wanted, rough)

        model_error = _errors_of_bulk(bench, bulk_of, relaxed.atoms) | vacancy_errors | surface_errors
        for name in MODULI[:3]:
            if figures[name] is not None:
                shown = name.replace("youngs", "Young's").replace("_", " ")
                figures[name] = bench.unless_open(
                    shown, figures[name], model_error.get(name), [relaxed.atoms]
                )
    elif bench.limit is not None:
        bench.notes.append(LACKING)
    else:
        bench.notes.append("The model has no uncertainty, so no figure is checked against its data.")
    return CrystalProperties(
        **figures,
        vacancy_energy=vacancy_energy,
        vacancies=vacancies,
        surfaces=surfaces,
        outside_data={figure: bench.is_outside(value) for figure, value in bench.uncertainties.items()},
        uncertainty={"limit": bench.limit, **bench.uncertainties},
        model_error=model_error,
        notes=bench.notes,
    )


def _errors_of_bulk(bench: Workbench, bulk_of: Callable[[Evaluator], Bulk], crystal: Atoms) -> dict[str, Any]:
    """Return the committee's errors in the perfect crystal's figures, and note any members that collapse."""
    collapses: list[SimulationError] = []

    def compared_figures(member: Evaluator) -> dict[str, Any] | None:
        try:
            found = bulk_of(member).figures
        except SimulationError as error:
            collapses.append(error)
            return None
        return {name: found[name] for name in COMPARED} | {
            name: found[name] and {part: getattr(found[name], part) for part in parts}
            for name, parts in COMPARED_PARTS.items()
        }

    errors = bench.committee.error_of(compared_figures, [crystal])
    if collapses:
        bench.notes.append(
            f"The crystal collapses with {len(collapses)} of the {MEMBERS} variants of the model that "
            "its data allow, so the model's errors are too small. Add compressed frames of the crystal."
        )
    return errors or {}


def _bulk(
    bench: Workbench,
    start: Atoms,
    copies: np.ndarray,
    width: float,
    settings: CrystalOptions,
    wanted: Collection[str],
    find_phonons: FindPhonons,
) -> Bulk:
    """`copies` of the primitive cell `start` make the user's cell."""
    (relaxed,) = bench.relax("lattice", [start], "full")
    if relaxed.atoms.cell.volume < COLLAPSED * start.cell.volume:
        raise SimulationError("the crystal collapses as it relaxes; the model needs compressed frames of it")
    symmetry = crystal_symmetry(relaxed.atoms, min(settings.symprec, RELAXED_SYMPREC), "the relaxed crystal")
    primitive = symmetry.primitive
    mechanics: dict[str, Any] = dict.fromkeys(["elastic", "standard_elastic", *MODULI, "equation_of_state"])
    state = None
    if "elastic" in wanted:
        mechanics, state = _mechanics(bench, relaxed.atoms, symmetry)
    spectrum = capacity = expansion = None
    if "phonons" in wanted:
        bench.record("phonons", [relaxed])
        counts = symmetry.supercell_counts(width)

        def phonons_of(atoms: Atoms) -> Phonons:
            return find_phonons(bench.evaluator, atoms, counts)

        temperatures = np.arange(0, settings.max_temperature + 1, TEMPERATURE_STEP)
        phonons = phonons_of(primitive)
        spectrum = phonons.results()
        if not spectrum.stable:
            bench.notes.append(
                "Some phonons are imaginary, so there is no heat capacity and no thermal expansion."
            )
        else:
            free_energy, capacities = phonons.thermal(temperatures)
            capacity = HeatCapacity(temperatures, capacities)
            if "expansion" in wanted:
                expansion = _expansion(bench, phonons_of, primitive, state, free_energy, temperatures)
    figures = {
        "formula": primitive.get_chemical_formula("metal", empirical=True),
        "space_group": symmetry.space_group,
        "lattice": copies @ relaxed.atoms.cell.array,
        "conventional_cell": dict(zip(CELL_PARAMETERS, symmetry.conventional.cell.cellpar(), strict=True)),
        "density": density_of(primitive),
        "energy_per_atom": relaxed.outputs.energy / len(relaxed.atoms),
        **mechanics,
        "phonons": spectrum,
        "heat_capacity": capacity,
        "thermal_expansion": expansion,
    }
    return Bulk(symmetry, relaxed, figures)


def _mechanics(
    bench: Workbench, crystal: Atoms, symmetry: Symmetry
) -> tuple[dict[str, Any], EquationOfState | None]:
    """Return the elastic figures, and the equation of state if its fit has a minimum."""
    elastic, state, fitted = elastic_constants(bench, crystal), None, None
    if is_stable(elastic):
        modulus = 1 / np.linalg.inv(elastic)[:3, :3].sum()  # Reuss's is the one that a pressure shows.
        state = EquationOfState.of(bench, symmetry.primitive, modulus)
        if (fitted := state.results()) and abs(fitted.bulk_modulus / modulus - 1) > TWO_ROUTES:
            bench.notes.append(
                f"Small strains give a bulk modulus of {modulus:.4g} GPa under pressure, and the equation of "
                f"state gives {fitted.bulk_modulus:.4g}. The energy does not follow that equation, or the "
                "model is wrong."
            )
    else:
        bench.notes.append(
            "The crystal is elastically unstable, so of its moduli only Voigt's bulk modulus is given."
        )
    figures = {
        "elastic": elastic,
        "standard_elastic": turned(elastic, symmetry.to_standard),
        **dict(zip(MODULI, moduli(elastic), strict=True)),
        "equation_of_state": fitted,
    }
    return figures, state if fitted else None


def supercell_width(bench: Workbench, symmetry: Symmetry, asked: float) -> float:
    """Return it in Å. One that is too narrow for right figures is widened, and one too wide is refused."""
    width = max(asked, LEAST_SUPERCELL * bench.evaluator.model.cutoff)
    if width > asked:
        bench.notes.append(f"Supercells and slabs are {width:g} Å wide, since the model's cutoff needs that.")
    if (count := len(symmetry.primitive) * math.prod(symmetry.supercell_counts(width))) > MAX_HESSIAN_ATOMS:
        limit = f"past the limit of {MAX_HESSIAN_ATOMS:,}"
        raise InputError(
            f"a supercell of {width:g} Å has {count:,} atoms, which is {limit}; lower --supercell"
        )
    return width


def _expansion(
    bench: Workbench,
    phonons_of: Callable[[Atoms], Phonons],
    primitive: Atoms,
    state: EquationOfState | None,
    free_energy: np.ndarray,
    temperatures: np.ndarray,
) -> ThermalExpansion | None:
    """`free_energy` is that of the phonons of the `primitive` cell, at the `temperatures`."""
    if state is None:
        bench.notes.append("Without an equation of state there is no thermal expansion.")
        return None
    bench.record("thermal_expansion", state.minima)
    others = [phonons_of(state.minima[point].atoms) for point in (EXPANDED, COMPRESSED)]
    if not all(other.is_stable for other in others):
        bench.notes.append("At a nearby volume some phonons are imaginary, so there is no thermal expansion.")
        return None
    volumes = [primitive.cell.volume / len(primitive), *state.volumes[[EXPANDED, COMPRESSED]]]
    free_energies = [free_energy, *(other.thermal(temperatures)[0] for other in others)]
    return thermal_expansion(state, np.array(volumes), np.array(free_energies), temperatures)
