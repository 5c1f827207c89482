"""A molecule's conformers, vibrations and thermochemistry, as a rigid rotor with harmonic modes."""

import logging
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from ase import Atoms, units
from ase.thermochemistry import IdealGasThermo
from scipy.special import logsumexp, softmax

from symmforce.data.electrons import state_of
from symmforce.dynamics.modes import HBAR, WAVENUMBERS, Modes, StationaryPoint, refine
from symmforce.errors import SimulationError
from symmforce.inference.committee import LACKING, Committee, scatter
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.guard import largest_uncertainty
from symmforce.workflows.properties.bench import Workbench
from symmforce.workflows.properties.conformers import PointGroup, Topology, distinct
from symmforce.workflows.properties.results import Conformer, MoleculeErrors, MoleculeProperties
from symmforce.workflows.structures import moved_to

logger = logging.getLogger(__name__)

FMAX, PRECISION = 1e-3, 1e-9  # eV/Å of the first relaxation, and eV of Newton's method after it
WINDOW, MAX_CONFORMERS = 0.5, 50  # eV above the lowest, and how many are kept at most
STANDARD_PRESSURE = 101_325.0  # Pa
KM_PER_MOLE = 974.88  # in e²/amu


class Thermochemistry(NamedTuple):
    """eV, and eV/K, without the potential energy."""

    zero_point_energy: float
    enthalpy: float
    entropy: float
    free_energy: float

    @classmethod
    def of(cls, atoms: Atoms, modes: Modes, group: PointGroup, temperature: float) -> "Thermochemistry":
        geometry: Literal["linear", "nonlinear"] = "linear" if group.is_linear else "nonlinear"
        spin = (state_of(atoms).multiplicity - 1) / 2
        gas = IdealGasThermo(HBAR * np.sqrt(modes.stiffnesses), geometry, 0.0, atoms, group.rotations, spin)
        enthalpy = gas.get_enthalpy(temperature, verbose=False)
        entropy = gas.get_entropy(temperature, STANDARD_PRESSURE, verbose=False)
        return cls(gas.get_ZPE_correction(), enthalpy, entropy, enthalpy - temperature * entropy)


def conformers_of(bench: Workbench, topology: Topology, guesses: Sequence[Atoms]) -> list[StationaryPoint]:
    """The distinct minima that the guesses relax to, with the lowest first."""
    minima = sorted(bench.relax("conformers", guesses, fmax=FMAX), key=lambda each: each.outputs.energy)
    if not (whole := [each for each in minima if topology.holds_in(each.atoms)]):
        raise SimulationError(
            "the model changes the molecule's bonds as it relaxes; `learn --task properties` teaches it"
        )
    if len(whole) < len(minima):
        bench.notes.append(
            f"{len(minima) - len(whole)} of {len(minima)} shapes changed their bonds, and are left out."
        )
    known = [each for each in whole if not bench.is_outside(largest_uncertainty(each.outputs))] or whole
    low = [each.atoms for each in whole if each.outputs.energy < known[0].outputs.energy + WINDOW]
    low = [low[index] for index in distinct(low)]
    if len(low) > MAX_CONFORMERS:
        bench.notes.append(f"Only the lowest {MAX_CONFORMERS} of {len(low)} conformers are counted.")
    points = [refine(bench.evaluator, atoms, 0, PRECISION) for atoms in low[:MAX_CONFORMERS]]
    points.sort(key=lambda each: each.outputs.energy)
    return [points[index] for index in distinct(point.atoms for point in points)]


def molecule_properties(bench: Workbench, atoms: Atoms, temperature: float) -> MoleculeProperties:
    topology, evaluator = Topology(atoms), bench.evaluator
    if topology.smiles is None:
        bench.notes.append(
            "RDKit finds no single closed-shell molecule here, so only the given shape is relaxed."
        )
    guesses = topology.guesses()
    logger.info("Relaxing %d shapes of %s.", len(guesses), topology.smiles or atoms.get_chemical_formula())
    points = conformers_of(bench, topology, guesses)
    is_outside = [bench.is_outside(largest_uncertainty(point.outputs)) for point in points]
    counts = np.array(
        [point.converged and not outside for point, outside in zip(points, is_outside, strict=True)]
    )
    if not counts.all():
        doubted = (
            f"{np.sum(~counts)} of {len(points)} conformers lie outside the model's data or are no minima"
        )
        if counts.any():
            doubted += ", so they have no population"
        else:
            counts[:] = True
        bench.notes.append(f"{doubted}; `learn --task properties` teaches it them.")
    lowest = int(counts.argmax())

    groups = [PointGroup.of(point.atoms) for point in points]
    degeneracies = np.array([1 if group.has_mirror or topology.is_chiral else 2 for group in groups])
    thermal = [
        Thermochemistry.of(point.atoms, point.modes, group, temperature)
        for point, group in zip(points, groups, strict=True)
    ]
    energies, thermal_energy = np.array([point.outputs.energy for point in points]), units.kB * temperature
    free_energies = energies + [each.free_energy for each in thermal] - thermal_energy * np.log(degeneracies)
    logits = np.where(counts, -free_energies / thermal_energy, -np.inf)
    populations = softmax(logits)
    free_energy = -thermal_energy * logsumexp(logits)
    enthalpy = populations @ (energies + [each.enthalpy for each in thermal])
    conformers = [
        Conformer(
            energy=energies[k] - energies[lowest],
            free_energy=free_energies[k] - free_energies[lowest],
            population=populations[k] if counts[k] else None,
            degeneracy=int(degeneracies[k]),
            symmetry_number=groups[k].rotations,
            frequencies=WAVENUMBERS * point.modes.frequencies,
            infrared_intensities=_intensities(evaluator, point.atoms, point.modes),
            positions=point.atoms.positions,
            converged=point.converged,
            outside_data=is_outside[k],
        )
        for k, point in enumerate(points)
    ]
    if not evaluator.model.charges:
        bench.notes.append("Infrared intensities need a model with charges, which --charges gives.")

    model_error = None
    if committee := Committee.of(evaluator):
        changes = np.transpose([committee.energies(point.atoms) for point in points])
        changes -= changes[:, [lowest]]
        frequencies, intensities, thermal_errors = _vibrations_errors(
            committee, evaluator, points[lowest], temperature
        )
        model_error = MoleculeErrors(
            scatter(changes),
            scatter(softmax(logits - changes / thermal_energy, 1) - populations),
            frequencies,
            intensities,
            *thermal_errors,
        )
    else:
        bench.notes.append(LACKING)
    return MoleculeProperties(
        formula=atoms.get_chemical_formula(),
        smiles=topology.smiles,
        temperature=temperature,
        energy=energies[lowest],
        zero_point_energy=thermal[lowest].zero_point_energy,
        enthalpy=enthalpy,
        entropy=(enthalpy - free_energy) / temperature,
        free_energy=free_energy,
        frequencies=conformers[lowest].frequencies,
        infrared_intensities=conformers[lowest].infrared_intensities,
        conformers=conformers,
        model_error=model_error,
        notes=bench.notes,
    )


def _intensities(evaluator: Evaluator, atoms: Atoms, modes: Modes) -> np.ndarray | None:
    """km/mol, from the dipole's slope along each mode."""
    if (born := evaluator.of(atoms, wants_born_charges=True).born_charges) is None:
        return None
    return KM_PER_MOLE * np.square(np.einsum("iab,mib->ma", born, modes.vectors)).sum(1)


def _vibrations_errors(
    committee: Committee, evaluator: Evaluator, point: StationaryPoint, temperature: float
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """Those of the frequencies, the intensities and the `Thermochemistry`.

    A member's minimum is a step away.
    """
    group, frequencies, intensities, thermal = PointGroup.of(point.atoms), [], [], []
    for member in (evaluator, *committee.members()):
        step = point.modes.trusted_step(member.of(point.atoms).forces, 0)
        atoms = moved_to(point.atoms, point.atoms.positions + step)
        modes = Modes.of(member, atoms)
        frequencies.append(WAVENUMBERS * modes.frequencies)
        intensities.append(_intensities(member, atoms, modes))
        thermal.append(Thermochemistry.of(atoms, modes, group, temperature))

    def error(values: list) -> np.ndarray:
        return scatter(np.subtract(values[1:], values[0]))

    return error(frequencies), None if intensities[0] is None else error(intensities), error(thermal)
