"""One run of an ASE calculator, which is asked once for all that a label needs."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import all_changes
from ase.calculators.fd import calculate_numerical_stress
from ase.stress import full_3x3_to_voigt_6_stress

from symmforce.data.formats import steps_in
from symmforce.data.formats.outputs.steps import UNCONVERGED
from symmforce.errors import InputError
from symmforce.teachers.magnetism import magnetism_of
from symmforce.teachers.query import Query
from symmforce.teachers.states import posed

NEEDED = "energy", "forces"
STRAIN = 0.002  # A stress that the calculator lacks comes from its energies at this strain.


def labelled(atoms: Atoms, calculator: Any, wanted: Sequence[str], folder: Path) -> Atoms:
    """The structure with its energy and forces, and those of the `wanted` properties that the calculator has.

    With a free energy among them, that becomes the energy, since the forces are its gradient.
    """
    results = _results(posed(atoms), calculator, wanted)
    if not _has_converged(calculator, folder):
        raise RuntimeError("the calculation did not converge")
    moments = magnetism_of(atoms, getattr(calculator, "results", {}))
    if Query.of(atoms).needs_stress and "stress" not in results:
        strained = posed(atoms)
        strained.calc = calculator
        results["stress"] = calculate_numerical_stress(
            strained,
            STRAIN,
            force_consistent="free_energy" in results
            and "free_energy" in getattr(calculator, "implemented_properties", ()),
        )
    if not all(np.isfinite(value).all() for value in results.values()):
        raise RuntimeError("the calculator returned NaN or infinity")
    if np.size(results.get("stress", ())) == 9:  # ASE allows a whole tensor.
        results["stress"] = full_3x3_to_voigt_6_stress(np.reshape(results["stress"], (3, 3)))
    results = {name: np.asarray(value, float)[()] for name, value in results.items()}
    atoms.set_array("forces", np.reshape(results.pop("forces"), (len(atoms), 3)), float)
    atoms.info |= results | {"energy": float(results.get("free_energy", results["energy"]))}
    if smeared := float(results["energy"]) - atoms.info["energy"]:
        Query.of(atoms).smeared = smeared
    if moments:
        Query.of(atoms).magnetism = np.round(moments, 3)
    return atoms


def _results(atoms: Atoms, calculator: Any, wanted: Sequence[str]) -> dict[str, Any]:
    atoms.calc = calculator
    if not hasattr(calculator, "implemented_properties") or not hasattr(calculator, "calculate"):
        results = {"forces": atoms.get_forces(), "energy": atoms.get_potential_energy()}
        for name, getter in (("stress", atoms.get_stress), ("dipole", atoms.get_dipole_moment)):
            with suppress(NotImplementedError, AttributeError):
                results |= {name: getter()} if name in wanted else {}
        return results
    asked = [name for name in wanted if name in calculator.implemented_properties]
    _switch_on(calculator, asked)
    calculator.results = {}  # ASE's cache would take another charge or spin for the same calculation.
    try:
        calculator.calculate(atoms, [*NEEDED, *asked], all_changes)
    except NotImplementedError:
        if not (optional := [name for name in asked if name != "free_energy"]):
            raise
        calculator.implemented_properties = [
            name for name in calculator.implemented_properties if name not in optional
        ]
        return _results(atoms, calculator, wanted)
    results = {
        name: calculator.results[name]
        for name in (*NEEDED, *wanted)
        if calculator.results.get(name) is not None
    }
    # Some calculators compute only the first property that they are asked for.
    for name in (*NEEDED, *asked):
        if name not in results and name != "free_energy":
            with suppress(*() if name in NEEDED else (NotImplementedError,)):
                results[name] = calculator.get_property(name, atoms)
    return results


def _switch_on(calculator: Any, asked: Sequence[str]) -> None:
    """These two codes print forces and stresses as their input says, whatever they are asked for."""
    kinds = {kind.__name__ for kind in type(calculator).__mro__}
    if "Espresso" in kinds:
        switches = {"tprnfor": True} | ({"tstress": True} if "stress" in asked else {})
        others = {name: value for name, value in calculator.parameters.items() if name not in switches}
        calculator.parameters = others | {"input_data": {**(others.get("input_data") or {}), **switches}}
    if "Castep" in kinds and "stress" in asked:
        calculator.param.calculate_stress = True


def _has_converged(calculator: Any, folder: Path) -> bool:
    """ASE believes some outputs that our own readers would drop."""
    if getattr(calculator, "converged", True) in (False, np.False_):
        return False
    with suppress(InputError):
        return not any(UNCONVERGED in steps.left_out and not steps.frames for steps in steps_in(str(folder)))
    return True
