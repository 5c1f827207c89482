"""The CPU engine: the calls into its loop, and what it does when that pauses."""

from typing import Any

import numpy as np
from ase import Atoms

from symmforce.backends.cpu.batches import FusedModel
from symmforce.backends.cpu.charged_engine import EngineCharges
from symmforce.backends.cpu.coulomb import Meshes
from symmforce.backends.cpu.engine_loop import (
    AWAITS_ADDED,
    AWAITS_FORCES,
    COINCIDE,
    NEXT_PASS,
    STEP,
    EngineLoop,
)
from symmforce.backends.cpu.stepping.arguments import (
    BORN_PASS,
    TILE,
)
from symmforce.backends.integrator import Motion
from symmforce.backends.interface import Engine
from symmforce.compute import Compute
from symmforce.data.neighbors import coincident
from symmforce.model.definition import Model
from symmforce.model.outputs import Outputs


class CpuEngine(Engine):
    """`builds` counts the Verlet lists made so far.

    A local model gives its `site_virials` at each multiple of `moment_interval` steps.
    To profile one thread, set `clock` to zeros for `kernels.profile.lap`, before the first call.
    """

    takes_added_forces = True
    takes_a_twin = True

    def __init__(self, model: Model, compute: Compute) -> None:
        self.threads = compute.threads
        self.builds = 0
        self.moment_interval = 0
        self.clock: np.ndarray | None = None
        self._fused = FusedModel(model.frozen(compute), threads=1)
        head = self._fused.model.charges
        self._charges = (
            EngineCharges(head, Meshes(head.smearing, self._fused.dtype, self.threads)) if head else None
        )
        self._loop: EngineLoop | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy, perhaps in another process, finds its kernels and makes its list anew."""
        return vars(self) | {"_loop": None}

    def __call__(
        self, atoms: Atoms, location: str = "the structure", stresses: bool = False, born: bool = False
    ) -> Outputs[np.ndarray]:
        loop = self.begin(atoms, location, born)
        loop.set_mode(wants_stresses=int(stresses))
        loop.progress[AWAITS_FORCES] = 1
        self._run(loop, atoms, location)
        return self.outputs(loop, loop.take_sums("stress_sums") if stresses else None)

    def advance(self, motion: Motion, steps: int) -> None:
        loop = self.begin(motion.atoms)
        loop.take_motion(motion, steps)
        loop.take_forces(motion.outputs)
        self._run(loop, motion.atoms, "the structure", motion)
        if loop.progress[STEP] > motion.step:
            motion.step = int(loop.progress[STEP])
            motion.outputs = self.outputs(loop)

    def forget(self) -> None:
        """Drop the loop, whose sums may hold a part of a force call."""
        self._loop = None

    def begin(self, atoms: Atoms, location: str = "the structure", born: bool = False) -> EngineLoop:
        """Return the loop, with these atoms in it and a list that is of them."""
        loop = self._loop
        if loop is None or len(atoms) != len(loop.positions):
            loop = self._loop = None  # The new one may need its memory.
            threads = max(1, min(self.threads, len(atoms) // TILE))
            loop = self._loop = EngineLoop(self._fused, len(atoms), threads, self.clock)
        if self._charges:
            self._charges.begin(atoms, location, self.electric_field, born)
            loop.take_charges(self._charges)
        loop.positions[:], loop.cell[:] = atoms.positions, atoms.cell.array
        loop.progress.fill(0)
        if self.moment_interval:
            loop.call.set(moment_interval=self.moment_interval)
            loop.take_sums("moment_sums")  # Nobody has wanted those of an earlier call.
        if not (loop.verlet and loop.verlet.is_for(atoms)):
            self._build(loop, atoms, location)
        return loop

    def _build(self, loop: EngineLoop, atoms: Atoms, location: str, is_moving: bool = False) -> None:
        loop.build(atoms, location, is_moving)
        self.builds += 1

    def _run(self, loop: EngineLoop, atoms: Atoms, location: str, motion: Motion | None = None) -> None:
        """Call the loop, and call it again after each pause."""
        try:
            while True:
                loop.run()
                if motion:
                    atoms.positions[:], atoms.cell.array[:] = loop.positions, loop.cell
                if not loop.progress[AWAITS_FORCES]:
                    return
                self.serve(loop, atoms, location, motion)
        except BaseException:
            self.forget()
            raise

    def serve(self, loop: EngineLoop, atoms: Atoms, location: str, motion: Motion | None) -> None:
        """Do what the loop has paused for."""
        progress, charges = loop.progress, self._charges
        if progress[COINCIDE]:
            assert loop.verlet
            raise coincident(location, *loop.verlet.closest_atoms())
        if motion and progress[AWAITS_ADDED]:
            self._add_forces(loop, motion, self.outputs(loop))
        elif not (charges and progress[NEXT_PASS]):  # The atoms have outrun the list.
            self._build(loop, atoms, location, is_moving=motion is not None)
        elif loop.kind_of_next_pass() == BORN_PASS:
            charges.before_born_pass()
        else:
            needs_stress = motion is not None and motion.needs_stress_at(progress[STEP])
            charges.before_pullback(needs_stress, lambda: loop.take_sums("moment_sums"))

    def site_virials(self) -> np.ndarray:
        """Return (atoms, directions, 3) the last force call's `HeatCurrent.virials`, and clear them."""
        assert self._loop
        return self._loop.take_sums("moment_sums")[:, :3]

    def site_energies(self) -> np.ndarray:
        """Return those of the last force call."""
        assert self._loop
        return self.outputs(self._loop).energies

    def _add_forces(self, loop: EngineLoop, motion: Motion, outputs: Outputs[np.ndarray]) -> None:
        before = outputs.strain_gradients.sum(0)
        motion.add_forces(int(loop.progress[STEP]), outputs)
        loop.forces[:] = outputs.forces
        loop.strain_gradient += outputs.strain_gradients.sum(0) - before

    def outputs(self, loop: EngineLoop, strain_gradients: np.ndarray | None = None) -> Outputs[np.ndarray]:
        """Return a copy of what the loop's last force call has found."""
        if strain_gradients is None:
            strain_gradients = loop.strain_gradient[None].copy()
        uncertainty = None if loop.uncertainty is None else loop.uncertainty.copy()
        outputs = Outputs(loop.energies.copy(), loop.forces.copy(), strain_gradients, uncertainty)
        return self._charges.complete(outputs) if self._charges else outputs
