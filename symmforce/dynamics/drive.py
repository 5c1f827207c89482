"""The driving force of homogeneous nonequilibrium dynamics (Evans 1982; Fan et al., PRB 99, 064308).

The heat current along a direction d is J = Σ_j c_j·v_j, with c_j = E_j·d + (the virial of `HeatCurrent`).
The force f·c_j on each atom does the work f·J, so in linear response

    ⟨J⟩ = κ·T·V·f

Each element's mean is taken from c_j. No element is then pushed as a whole, and none carries heat by flowing.

The force acts as an impulse every few steps, and J is taken halfway through each impulse. That turns the time
integral of Green and Kubo into a sum, which is exact while the impulses come twice in each period.
"""

from typing import NamedTuple

import numpy as np
from ase import Atoms
from scipy import fft

from symmforce.backends.cpu.engine import CpuEngine
from symmforce.backends.integrator import AddedForce
from symmforce.backends.weights import is_local
from symmforce.dynamics.simulate import Simulation
from symmforce.inference.heat import HeatCurrent
from symmforce.model.outputs import Outputs
from symmforce.potential import Potential

SEGMENT = 64  # impulses, whose currents are resolved by frequency together


class Drive(NamedTuple):
    strength: float  # f, in 1/Å
    direction: np.ndarray  # (3,) of length 1
    interval: int  # steps between impulses


class HeatDrive:
    """It acts on a simulation from its present step on, which must be on the CPU's engine.

    `spectra` gets a row for each segment: its mean current in ASE's units, split among `fft.rfftfreq`.
    """

    def __init__(self, simulation: Simulation, model: Potential, drive: Drive) -> None:
        assert isinstance(simulation.engine, CpuEngine)
        self._engine = simulation.engine
        self._motion = motion = simulation.motion
        self._drive = drive
        self._current = None
        if is_local(model):
            self._engine.moment_interval = drive.interval
        else:
            self._current = HeatCurrent(model, simulation.compute)
        self._masses = motion.masses
        _, self._element = np.unique(motion.atoms.numbers, return_inverse=True)
        is_member = self._element == np.arange(self._element.max() + 1)[:, None]
        self._mean_by_element = is_member / is_member.sum(1, keepdims=True)
        self._last_step = self._measured_step = motion.step
        self._last_forces = np.zeros_like(motion.velocities)
        self._samples = np.zeros((2, SEGMENT, motion.velocities.size), np.float32)
        self._filled = 0
        self.spectra: list[np.ndarray] = []
        simulation.add_forces(AddedForce(self._add, drive.interval))

    def _add(self, step: int, atoms: Atoms, outputs: Outputs[np.ndarray]) -> None:
        """A step is asked for again after a pause, and when steps are undone. It is measured only once."""
        if step == self._last_step:
            outputs.forces[:] += self._last_forces
            return
        virials, energies = self._virials(atoms), self._engine.site_energies()
        carriers = self._carriers(virials, energies, self._velocities(outputs))
        self._last_step = step
        self._last_forces = self._drive.interval * self._drive.strength * carriers
        outputs.forces[:] += self._last_forces
        if step > self._measured_step:
            self._measured_step = step
            velocities = self._velocities(outputs)
            self._measure(self._carriers(virials, energies, velocities), velocities)

    def _virials(self, atoms: Atoms) -> np.ndarray:
        if self._current:
            return self._current.virials(atoms, self._drive.direction[None])[0]
        return self._drive.direction @ self._engine.site_virials()

    def _velocities(self, outputs: Outputs[np.ndarray]) -> np.ndarray:
        """Return them after the step's second kick, which the engine has yet to give."""
        motion = self._motion
        return motion.velocities + motion.timestep / 2 * motion.inverse_mass * outputs.forces

    def _carriers(self, virials: np.ndarray, potential: np.ndarray, velocities: np.ndarray) -> np.ndarray:
        """Return (atoms, 3) c_j."""
        energies = potential + np.einsum("ix,ix->i", self._masses * velocities, velocities) / 2
        carriers = virials + energies[:, None] * self._drive.direction
        return carriers - (self._mean_by_element @ carriers)[self._element]

    def _measure(self, carriers: np.ndarray, velocities: np.ndarray) -> None:
        """By Parseval's theorem, the cross spectrum of c_j and v_j adds up to the mean current."""
        self._samples[:, self._filled] = carriers.ravel(), velocities.ravel()
        self._filled = (self._filled + 1) % SEGMENT
        if not self._filled:
            of_carriers, of_velocities = fft.rfft(self._samples, axis=1, norm="forward")
            spectrum = (of_carriers.conj() * of_velocities).real.sum(1, dtype=float)
            spectrum[1:-1] *= 2  # These also stand for the negative frequencies.
            self.spectra.append(spectrum)
