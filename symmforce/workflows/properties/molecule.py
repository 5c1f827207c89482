"""A molecule's conformers, vibrations and thermochemistry."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units
from scipy.special import logsumexp, softmax

from symmforce.data.electrons import likely_state
from symmforce.dynamics.modes import WAVENUMBERS, Modes, StationaryPoint, refine
from symmforce.errors import SimulationError
from symmforce.inference.committee import OF_ENERGIES, Committee, scatter
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.guard import largest_uncertainty
from symmforce.workflows.properties.bench import Workbench
from symmforce.workflows.properties.conformers import distinct, guesses_for
from symmforce.workflows.properties.point_group import PointGroup, mappings
from symmforce.workflows.properties.results import Conformer, MoleculeErrors, MoleculeProperties
from symmforce.workflows.properties.thermochemistry import Rotor, Thermochemistry, free_rotors
from symmforce.workflows.properties.topology import Topology, Torsion

logger = logging.getLogger(__name__)

FMAX = 1e-3  # The first relaxation leaves forces of these eV/Å.
PRECISION = 1e-9  # Newton's method then comes within these eV.
WINDOW = 0.5  # Conformers count up to this many eV above the lowest.
MAX_CONFORMERS = 50
SOFT_MODE = 30.0  # cm⁻¹. The entropy of a softer harmonic mode is in doubt.
KM_PER_MOLE = 974.88  # in e²/amu


class Well(NamedTuple):
    """A conformer, together with whatever other minima its free rotors turn it into."""

    point: StationaryPoint
    rotors: list[Rotor]
    group: PointGroup

    def thermochemistry(self, atoms: Atoms, modes: Modes, temperature: float) -> Thermochemistry:
        return Thermochemistry.of(atoms, modes, self.rotors, self.group.rotations, temperature)


def wells_of(
    evaluator: Evaluator, topology: Topology, points: list[StationaryPoint], temperature: float
) -> list[Well]:
    wells: list[Well] = []
    for point in points:
        turning = (well for well in wells if well.rotors)
        if not any(any(mappings(well.point.atoms, point.atoms, _torsions(well.rotors))) for well in turning):
            rotors = free_rotors(evaluator, point.atoms, topology.torsions, temperature)
            wells.append(Well(point, rotors, PointGroup.of(point.atoms, _torsions(rotors))))
    return wells


def _torsions(rotors: list[Rotor]) -> list[Torsion]:
    return [rotor.torsion for rotor in rotors]


def conformers_of(bench: Workbench, topology: Topology, guesses: Sequence[Atoms]) -> list[StationaryPoint]:
    """Return the distinct minima that the guesses relax to, with the lowest first."""
    minima = sorted(bench.relax("conformers", guesses, fmax=FMAX), key=lambda each: each.outputs.energy)
    shapes = ((each, topology.same_compound(each.atoms)) for each in minima)
    if not (whole := [replace(each, atoms=atoms) for each, atoms in shapes if atoms is not None]):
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
    if not topology.is_one_molecule:
        bench.notes.append(
            "This is a complex of several molecules, and no other arrangement of them is tried."
        )
    guesses = guesses_for(topology)
    name = topology.smiles or atoms.get_chemical_formula()
    logger.info("Relaxing the shapes of %s, %d in all.", name, len(guesses))
    wells = wells_of(evaluator, topology, conformers_of(bench, topology, guesses), temperature)
    points = [well.point for well in wells]
    is_outside = [bench.is_outside(largest_uncertainty(point.outputs)) for point in points]
    counts = _which_count(bench, points, is_outside)
    lowest = int(counts.argmax())
    bench.notes += _limits_of_the_theory(wells[lowest])

    degeneracies = np.array([1 if well.group.has_mirror or topology.is_chiral else 2 for well in wells])
    thermal = [well.thermochemistry(well.point.atoms, well.point.modes, temperature) for well in wells]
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
            symmetry_number=wells[k].group.rotations,
            free_rotors=[rotor.torsion.ends for rotor in wells[k].rotors],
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

    model_error = _errors(bench.committee, wells, lowest, logits, temperature) if bench.committee else None
    bench.notes += bench.committee.notes
    return MoleculeProperties(
        formula=atoms.get_chemical_formula(),
        smiles=topology.smiles,
        multiplicity=round(likely_state(atoms).multiplicity),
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


def _which_count(
    bench: Workbench, points: list[StationaryPoint], is_outside: list[bool | None]
) -> np.ndarray:
    """Say which conformers get a population: the minima within the data, or all if there is no such one."""
    counts = np.array([point.converged for point in points]) & ~np.array(is_outside, bool)
    if counts.all():
        return counts
    doubted = f"{np.sum(~counts)} of {len(points)} conformers lie outside the model's data or are no minima"
    if counts.any():
        doubted += ", so they have no population"
    bench.notes.append(f"{doubted}; `learn --task properties` teaches it them.")
    return counts if counts.any() else ~counts


def _errors(
    committee: Committee, wells: list[Well], lowest: int, logits: np.ndarray, temperature: float
) -> MoleculeErrors:
    """Return the committee's scatter. The softmax of the `logits` gives the model's own populations."""
    shapes = [well.point.atoms for well in wells]
    changes = np.transpose([committee.energies(atoms) for atoms in shapes])
    changes -= changes[:, [lowest]]
    changes *= [OF_ENERGIES * committee.widening([atoms, shapes[lowest]]) for atoms in shapes]
    populations = softmax(logits - changes / (units.kB * temperature), 1)
    return MoleculeErrors(
        conformer_energies=scatter(changes),
        populations=scatter(populations - softmax(logits)),
        **committee.error_of(partial(_vibrations, wells[lowest], temperature), [shapes[lowest]]),
    )


def _limits_of_the_theory(well: Well) -> list[str]:
    """Return notes on where a conformer is no rigid rotor with harmonic modes in one electronic state."""
    atoms, notes = well.point.atoms, []
    for torsion, energies in well.rotors:
        bond = "–".join(f"{atoms.symbols[atom]}{atom}" for atom in torsion.ends)
        barrier = f"{1000 * np.ptp(energies):.2g} meV"
        notes.append(
            f"The turn about {bond} has a barrier of {barrier}, so a rotor takes its soft mode's place."
        )
    frequencies = WAVENUMBERS * well.point.modes.frequencies
    if len(soft := frequencies[frequencies < SOFT_MODE][len(well.rotors) :]):
        notes.append(f"The soft mode at {soft[0]:.0f} cm⁻¹ is taken as harmonic, so its entropy is rough.")
    if len(frequencies) > 3 * len(atoms) - 6 and likely_state(atoms).multiplicity > 1:
        notes.append(
            "The entropy counts the spin alone. An orbital degeneracy, as in OH or Cl, would add to it."
        )
    return notes


def _intensities(evaluator: Evaluator, atoms: Atoms, modes: Modes) -> np.ndarray | None:
    """Return them in km/mol, from the dipole's slope along each mode."""
    if (born := evaluator.of(atoms, wants_born_charges=True).born_charges) is None:
        return None
    return KM_PER_MOLE * np.square(np.einsum("iab,mib->ma", born, modes.vectors)).sum(1)


def _vibrations(well: Well, temperature: float, member: Evaluator) -> dict[str, Any]:
    """Return the spectrum and the thermochemistry by a member of the committee."""
    atoms = well.point.stepped(member, 0)
    modes = Modes.of(member, atoms)
    return well.thermochemistry(atoms, modes, temperature)._asdict() | {
        "frequencies": WAVENUMBERS * modes.frequencies,
        "infrared_intensities": _intensities(member, atoms, modes),
    }
