"""Free energies by nonequilibrium integration, from references whose own are known.

The energy is switched slowly from one potential to another and back. Half of the difference between the two
works is the difference in free energy, since what they dissipate cancels. The solid's reference is an
Einstein crystal (Freitas, Asta and de Koning 2016), and the liquid's the Uhlenbeck–Ford fluid (Paula
Leite and de Koning 2019).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from ase import Atoms, units
from scipy.special import betainc

from symmforce.backends.cpu.kernels.fluid import fluid_energy
from symmforce.backends.integrator import AddedForce, Motion
from symmforce.compute import Compute
from symmforce.data.neighbors import find_neighbors
from symmforce.dynamics.modes import HBAR
from symmforce.dynamics.simulate import Observer, Simulation, Watch
from symmforce.dynamics.thermo import Thermo
from symmforce.model.outputs import Outputs
from symmforce.options.dynamics import DynamicsOptions
from symmforce.potential import Potential
from symmforce.training.twin_file import Twin
from symmforce.workflows.melt.order import spacing_of
from symmforce.workflows.melt.phases import Phase
from symmforce.workflows.structures import moved_to

RESTING_STEPS = 150  # at each end of a switch
GUARDED_PLACE = 0.1  # The guard watches while the reference has less than this share of the forces.
# The fluid's σ is set to give it the density x = (π·σ²)^(3/2)·ρ / 2. At that strength in kT and that density,
# its excess free energy in kT for an atom is known (Paula Leite and others, J. Chem. Phys. 145, 194101).
STRENGTH, FLUID_DENSITY, FLUID_EXCESS = 50.0, 0.5, 10.15757
CLOSE_NEIGHBORS = 0.1  # An atom has this many within the distance that stands for its pair's size.
WIDTH_RANGE = 0.6, 1.25  # of a pair's σ, over the uniform fluid's

Surface = Callable[[Atoms], tuple[float, np.ndarray]]  # from a structure to its energy and forces


class Thermostat(NamedTuple):
    ensemble: Literal["langevin", "csvr"]
    friction: float  # in one step


# The slower a phase follows the switch, the more it dissipates, and the larger is the error. Springs trade no
# energy, so they need Langevin's friction, and follow fastest if that is near their frequency. Such friction
# would slow a liquid's flow. One factor on all velocities takes the heat away and leaves the flow alone.
SOLID_THERMOSTAT = Thermostat("langevin", 0.1)
LIQUID_THERMOSTAT = Thermostat("csvr", 0.3)


class Switch(NamedTuple):
    """One way there and back. Its figures are in eV, for the whole cell."""

    steps: int
    difference: float  # the model's free energy over the reference's
    dissipation: float  # on one way


@dataclass(frozen=True)
class Reference:
    """The way from a phase to a system whose free energy is known."""

    start: Atoms  # in the phase's mean cell
    temperature: float
    surfaces: Sequence[Surface]  # that follow the model's
    free_energy: float  # eV, Helmholtz's, of the last of them
    thermostat: Thermostat

    def switch(
        self,
        model: Potential,
        compute: Compute,
        steps: int,
        timestep: float,
        seed: int,
        watch: Watch | None = None,
        twin: Twin | None = None,
    ) -> Switch:
        """Go through the surfaces and back. Each leg starts and ends gently, where they disagree most."""
        leg = np.append(np.zeros(RESTING_STEPS), betainc(2, 2, np.linspace(0, 1, steps)))
        places = np.concatenate([number + leg for number in range(len(self.surfaces))])
        blend = _Blend(self.surfaces, [0.0, *places, *(len(self.surfaces) - places)])
        options = DynamicsOptions(
            2 * len(places),
            timestep,
            self.temperature,
            ensemble=self.thermostat.ensemble,
            friction=self.thermostat.friction / timestep,
            seed=seed,
        )
        simulation = Simulation(model, self.start.copy(), options, compute, twin=twin)
        simulation.add_forces(AddedForce(blend.add, model_share=blend.model_share))
        simulation.run([blend.watching(watch(simulation))] if watch else [])
        away, back = (sum(each) for each in np.split(blend.works[1:], 2))
        return Switch(steps, (back - away) / 2, (back + away) / 2)


class _Blend:
    """The forces between two surfaces. Place 0 is the model, 1 the first of the others, and so on."""

    def __init__(self, surfaces: Sequence[Surface], places: Sequence[float]) -> None:
        self._surfaces, self._places = surfaces, places
        self.works = np.zeros(len(places))  # eV, of each step's change of place

    def add(self, step: int, atoms: Atoms, outputs: Outputs[np.ndarray]) -> None:
        place, before = self._places[step], self._places[max(0, step - 1)]
        leg = min(int(min(place, before)), len(self._surfaces) - 1)
        old_energy, old_forces = self._surfaces[leg - 1](atoms) if leg else (outputs.energy, outputs.forces)
        new_energy, new_forces = self._surfaces[leg](atoms)
        self.works[step] = (place - before) * (new_energy - old_energy)
        outputs.forces[:] = old_forces + (place - leg) * (new_forces - old_forces)

    def model_share(self, steps: range) -> float:
        return 1 - min(self._places[steps.start : steps.stop], default=0.0)

    def watching(self, watch: Observer) -> Observer:
        """Return a guard for where the model leads. Elsewhere its energy need only be smooth, not right."""

        def see(motion: Motion, thermo: Thermo) -> None:
            if self._places[motion.step] < GUARDED_PLACE:
                watch.see(motion, thermo)

        return watch._replace(see=see)


def einstein_crystal(crystal: Atoms, solid: Phase) -> Reference:
    """Each element's springs give its atoms the amplitude that they have in the solid."""
    thermal_energy = units.kB * solid.temperature
    masses = crystal.get_masses()
    count = len(crystal)
    element = np.unique(crystal.numbers, return_inverse=True)[1]
    squares = np.square(solid.displacements(crystal)).sum(2).mean(0)
    squares = (np.bincount(element, squares) / np.bincount(element))[element]
    springs = 3 * thermal_energy / squares
    sites = crystal.get_scaled_positions(False) @ solid.mean_cell

    def on_springs(atoms: Atoms) -> tuple[float, np.ndarray]:
        moves = atoms.positions - sites
        forces = -springs[:, None] * moves
        return -float(np.vdot(forces, moves)) / 2, forces

    oscillators = 3 * np.log(HBAR * np.sqrt(springs / masses) / thermal_energy).sum()
    # The centre of mass is held, and a finite cell lacks the longest sound waves. With Debye's relation
    # between the amplitude and the speed of sound, these two terms take the result to an infinite crystal.
    center = 1.5 * math.log(count * (masses / masses.sum()) ** 2 @ squares / squares.mean())
    free_energy = thermal_energy * (oscillators + center - math.log(count))
    moves = solid.displacements(crystal)[-1]
    start = moved_to(crystal, sites + moves - masses @ moves / masses.sum(), solid.mean_cell)
    return Reference(start, solid.temperature, [on_springs], free_energy, SOLID_THERMOSTAT)


def simple_fluid(liquid: Phase) -> Reference:
    """A compound goes first to a fluid whose pairs have its own sizes, and so much of its chemical order."""
    start = liquid.frames[-1].copy()
    start.set_cell(liquid.mean_cell, scale_atoms=True)
    thermal_energy, cell, density = units.kB * liquid.temperature, liquid.mean_cell, 1 / liquid.volume
    _, element, counts = np.unique(start.numbers, return_inverse=True, return_counts=True)
    shares, inverse = counts / len(start), np.linalg.inv(cell)
    width = (2 * FLUID_DENSITY / density) ** (1 / 3) / math.sqrt(math.pi)

    def fluid(widths: np.ndarray) -> Surface:
        return lambda atoms: fluid_energy(
            atoms.positions @ inverse, cell, element, widths, STRENGTH * thermal_energy
        )

    surfaces = [fluid(np.full((len(counts), len(counts)), width))]
    if len(counts) > 1:
        sizes = _pair_sizes(liquid.frames, element, shares)
        sizes /= (shares @ sizes**3 @ shares) ** (1 / 3)
        surfaces.insert(0, fluid(width * sizes.clip(*WIDTH_RANGE)))
    wavelengths = HBAR * np.sqrt(2 * math.pi / (start.get_masses() * thermal_energy))
    ideal_gas = (np.log(density * shares[element] * wavelengths**3) - 1).sum()
    free_energy = thermal_energy * (ideal_gas + len(start) * FLUID_EXCESS)
    return Reference(start, liquid.temperature, surfaces, free_energy, LIQUID_THERMOSTAT)


def _pair_sizes(frames: Sequence[Atoms], element: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """(elements, elements) Å, the inner edge of each pair's radial distribution."""
    reach = 2 * spacing_of(frames[0])
    center, neighbor, vectors = map(
        np.concatenate, zip(*(find_neighbors(each, reach) for each in frames), strict=True)
    )
    distances = np.linalg.norm(vectors, axis=1)
    sizes = np.zeros((len(shares), len(shares)))
    for a, b in np.ndindex(sizes.shape):
        own = np.append(np.sort(distances[(element[center] == a) & (element[neighbor] == b)]), reach)
        rank = int(CLOSE_NEIGHBORS * len(frames) * len(element) * shares[a] * shares[b])
        sizes[a, b] = own[min(rank, len(own) - 1)]
    return (sizes + sizes.T) / 2


def combined(switches: Sequence[Switch], temperature: float) -> tuple[float, float]:
    """The mean difference and its error. A work's variance is 2·kT times what it dissipates."""
    steps, differences, dissipations = np.transpose(switches)
    mean = float(np.average(differences, weights=steps))
    expected = units.kB * temperature * max(0.0, np.mean(steps * dissipations))
    observed = np.sum(steps * (differences - mean) ** 2)
    return mean, math.sqrt((3 * expected + observed) / (len(steps) + 2) / steps.sum())
