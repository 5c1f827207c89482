"""A `Motion` on the device, and the launches that step it."""

import math

import numpy as np
from torch import Tensor

from symmforce.backends.gpu.totals import Totals
from symmforce.backends.gpu.transfer import upload
from symmforce.backends.gpu.verlet_list import Box
from symmforce.backends.integrator import Motion
from symmforce.triton_kernels import dynamics
from symmforce.triton_kernels.dynamics import MOST_MODES, Factors, Particles, Settings, Sums
from symmforce.triton_kernels.launchers import FUSION

ATOMS = 64  # in a program of the kernels


class GpuIntegrator:
    """It puts the motion's forces and strain gradients in the `totals`, where force calls renew them."""

    def __init__(self, motion: Motion, totals: Totals[Tensor], status: Tensor) -> None:
        bath, outputs, device = motion.bath, motion.outputs, status.device
        self._totals, self._status = totals, status
        by_atom = motion.atoms.positions, motion.velocities, motion.inverse_mass, motion.masses
        *uploaded, forces, strain = upload(
            [*by_atom, outputs.forces, outputs.strain_gradients.sum(0)], device
        )
        self.particles = Particles._make([*uploaded, forces])  # The noise takes the room of these forces.
        totals.forces.copy_(forces)
        totals.strain_gradients.zero_()[0] = strain

        modes = np.zeros((MOST_MODES.value, 3, 3))
        modes[: len(bath.modes)] = bath.modes
        center_share = bath.fixes_center / motion.masses.sum()
        thermostat = bath.damping, bath.rescales, bath.thermal_energy, bath.heating
        cell_rate = bath.cell_rate if len(bath.modes) else 0
        barostat = bath.pressure, cell_rate, bath.cell_energy, bath.stiffening, modes
        counts = status.long().new_tensor([bath.seed, motion.step, bath.mixing_interval])
        self._settings = Settings._make(
            [*upload([motion.timestep, center_share, *thermostat, *barostat], device), counts]
        )
        self._all_sums = status.new_zeros(24)
        self._sums = Sums(*self._all_sums.split([6, 10, 2, 6]))  # at multiples of 16 bytes
        self._factors = Factors(*status.new_zeros(26).split([6, 2, 18]))
        self._grid = (math.ceil(len(forces) / ATOMS),)
        self._shared = {"atoms": len(forces), "ATOMS": ATOMS, **FUSION}

    def kick(self, closing: bool) -> None:
        """After a force call or, if not `closing`, before the first step."""
        self._all_sums.zero_()
        results = self._totals.forces, self._totals.strain_gradients
        launch = dynamics.kick_kernel[self._grid]
        launch(
            self.particles,
            self._sums,
            self._status,
            *results,
            self._settings,
            closing=int(closing),
            **self._shared,
        )

    def drift(self, box: Box[Tensor]) -> None:
        """All of a step that comes before its force call."""
        launch = dynamics.bath_kernel[(1,)]
        launch(self._factors, self._sums, self._status, box, self._settings, num_warps=1, **FUSION)
        launch = dynamics.drift_kernel[self._grid]
        launch(
            self.particles, self._status, self._totals.forces, self._factors, self._settings, **self._shared
        )
