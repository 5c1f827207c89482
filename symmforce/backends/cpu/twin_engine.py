"""The CPU engine of a twin, which takes the inner steps of another engine's dynamics."""

import math
from dataclasses import replace

import numpy as np
from ase import Atoms

from symmforce.backends.cpu.engine import CpuEngine
from symmforce.backends.cpu.engine_loop import ASTRAY, AWAITS_FORCES, STEP, EngineLoop
from symmforce.backends.integrator import Motion
from symmforce.compute import Compute
from symmforce.model.definition import Model
from symmforce.model.outputs import Outputs


class TwinEngine(CpuEngine):
    """`stepping/conductor.py` has the scheme. A call gives the twin's own outputs, and `advance` the model's.

    `missed` adds up Σ r²/m over the outer steps, with r the force that the twin misses. The twin has gone
    astray if one atom's term is above `most_missed`.
    """

    def __init__(self, twin: Model, model: CpuEngine, inner_steps: int, compute: Compute) -> None:
        super().__init__(twin, compute)
        self.inner_steps = inner_steps
        self.missed = np.zeros(1)
        self.most_missed = math.inf
        self.last_sound_step = 0  # the last outer step before it went astray or blew up
        self._model = model
        self._offsets: np.ndarray | None = None  # eV, of each atom's energy in the model over the twin
        self._left: Outputs[np.ndarray] | None = None  # While a motion has these, the loop has its forces.

    def advance(self, motion: Motion, steps: int) -> None:
        """Go from one outer step to another. The outputs then lack any added forces.

        If the twin goes astray or blows up, `motion.step` stays, and the rest of the motion has no meaning.
        """
        atoms = motion.atoms
        assert motion.step % self.inner_steps == steps % self.inner_steps == 0
        first = None if motion.outputs is self._left else self._first_impulse(motion)
        self._left, self.last_sound_step = None, motion.step
        self._outer = outer = self._model.begin(atoms)
        outer.set_mode(last_step=motion.step + steps)
        outer.make_ready()
        loop = self.begin(atoms)
        loop.follow(outer)
        loop.call.set(missed=self.missed, most_missed=self.most_missed)
        loop.take_motion(motion, steps, self.inner_steps)
        if first:
            fast, driving = first
            loop.take_forces(driving)
            missed = (driving.strain_gradients - fast.strain_gradients).sum(0)
            loop.strain_gradient -= missed
            loop.call.arguments["missed_strain_gradient"][:] = missed
        try:
            self._run(loop, atoms, "the structure", motion)
        finally:
            before = max(motion.step, int(loop.progress[STEP]) - 1)
            self.last_sound_step = before - before % self.inner_steps
        if loop.progress[STEP] == motion.step + steps and not loop.progress[ASTRAY]:
            motion.step += steps
            motion.outputs = self._left = self._model.outputs(outer)

    def serve(self, loop: EngineLoop, atoms: Atoms, location: str, motion: Motion | None) -> None:
        if motion and self._outer.progress[AWAITS_FORCES]:
            self._model.serve(self._outer, atoms, location, motion)
            self._outer.make_ready()
        else:
            super().serve(loop, atoms, location, motion)

    def forget(self) -> None:
        super().forget()
        self._model.forget()
        self._left = None

    def _first_impulse(self, motion: Motion) -> tuple[Outputs[np.ndarray], Outputs[np.ndarray]]:
        """Return the twin's outputs, and those that drive the atoms."""
        fast = self(motion.atoms)
        whole = self._model(motion.atoms) if motion.added else motion.outputs
        if self._offsets is None:
            self._offsets = whole.energies - fast.energies
        driving = Outputs(
            self._as_impulse(fast.energies + self._offsets, whole.energies),
            self._as_impulse(fast.forces, whole.forces),
            whole.strain_gradients.copy(),
        )
        return fast, motion.add_forces(motion.step, driving)

    def _add_forces(self, loop: EngineLoop, motion: Motion, outputs: Outputs[np.ndarray]) -> None:
        """The energy acts in impulses as the forces do, so that the work of a switch is the true one."""
        energies = outputs.energies + self._offsets
        if loop.progress[STEP] % self.inner_steps == 0:
            energies = self._as_impulse(energies, self._model.outputs(self._outer).energies)
        super()._add_forces(loop, motion, replace(outputs, energies=energies))

    def _as_impulse(self, fast: np.ndarray, whole: np.ndarray) -> np.ndarray:
        return fast + self.inner_steps * (whole - fast)
