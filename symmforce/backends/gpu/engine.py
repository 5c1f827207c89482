"""The GPU engine, which also runs in Triton's interpreter."""

import math
from functools import partial

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from symmforce.backends.gpu.pipeline import Pipeline
from symmforce.backends.gpu.verlet_list import GpuVerletList, atom_order
from symmforce.backends.integrator import MAX_MOVE, Motion
from symmforce.backends.interface import Engine
from symmforce.backends.totals import Totals, to_outputs
from symmforce.compute import Compute
from symmforce.data.batch import element_indices
from symmforce.data.geometry import check_structure
from symmforce.data.neighbors import coincident, compact_cell, refuse_crowding, too_crowded
from symmforce.model.definition import Model
from symmforce.model.outputs import Outputs
from symmforce.triton_kernels.dynamics import drift_kernel, kick_kernel
from symmforce.triton_kernels.launchers import FUSION
from symmforce.triton_kernels.status import COINCIDENT, CROWDED, STALE, TOO_FAST, WORDS

ATOMS = 64  # in a program of the integrator's kernels


class GpuEngine(Engine):
    """A call makes one copy each way while its list holds. A step of `advance` reads only the status words.

    `builds` counts the Verlet lists made so far.
    """

    def __init__(self, model: Model, compute: Compute) -> None:
        self.numbers = model.numbers
        self.cutoff = model.cutoff
        self.device = compute.device
        self.builds = 0
        self._pipeline = Pipeline(model, compute)
        self._formula = None if model.uncertainty is None else model.uncertainty.formula()
        self._status = torch.zeros(WORDS, dtype=torch.float64, device=self.device)
        self._allocated_for = np.zeros(0, int)  # the atomic numbers of the last structure
        self._verlet: GpuVerletList | None = None

    def __call__(
        self, atoms: Atoms, location: str = "the structure", stresses: bool = False, born: bool = False
    ) -> Outputs[np.ndarray]:
        self._prepare(atoms, location)
        if not len(atoms):
            nothing = Totals(np.zeros(0), np.zeros((0, 3)), np.zeros((0, 6)), np.zeros((0, 4)))
            return to_outputs(nothing, self._formula, np.zeros(0, int))
        with torch.cuda.device_of(self._status):
            self._status.zero_()
            if self._verlet is not None and (box := self._verlet.box(atoms)) is not None:
                # The list most likely holds, so we learn whether it did together with the results.
                positions, device_box = self._upload(atoms.positions, box)
                self._verlet.move_points(positions, device_box, self._status)
                self._pipeline(self._verlet, self._totals, self._status, stresses)
                outputs, status = self._download(stresses)
                if not status[STALE]:
                    self._raise_if_refused(status, location)
                    return outputs
            else:
                (positions,) = self._upload(atoms.positions)
            refuse_crowding(*compact_cell(atoms), atoms.pbc, self.cutoff, location)
            self._pipeline(self._build(positions, atoms), self._totals, self._status, stresses)
            outputs, status = self._download(stresses)
        self._raise_if_refused(status, location)
        return outputs

    def advance(self, motion: Motion, steps: int) -> None:
        atoms = motion.atoms
        self._prepare(atoms, f"step {motion.step}")
        if not len(atoms):
            motion.step += steps
            return
        with torch.cuda.device_of(self._status):
            taken, positions, velocities = self._integrate(motion, steps)
            if not taken:
                return
            outputs, status, *state = self._download(False, positions, velocities)
        self._raise_if_refused(status, f"step {motion.step + taken}")
        atoms.positions[:], motion.velocities[:] = state
        motion.outputs = outputs
        motion.step += taken

    def _integrate(self, motion: Motion, steps: int) -> tuple[int, Tensor, Tensor]:
        """The number of steps taken, and the positions and velocities after them."""
        atoms = motion.atoms
        status = self._status.zero_()
        per_atom = (
            atoms.positions,
            motion.velocities,
            motion.outputs.forces,
            motion.inverse_mass,
            motion.noise,
        )
        positions, velocities, given_forces, inverse_mass, noise, settings = self._upload(
            *per_atom, np.array([motion.timestep, motion.damping, MAX_MOVE])
        )
        forces = self._totals.forces.copy_(given_forces)
        verlet = self._verlet
        if verlet is None or verlet.box(atoms) is None:
            refuse_crowding(*compact_cell(atoms), atoms.pbc, self.cutoff, f"step {motion.step}")
            verlet = self._build(positions, atoms)
        box = positions.new_tensor(verlet.box(atoms))
        grid = (math.ceil(len(atoms) / ATOMS),)
        shared = {"atoms": len(atoms), "ATOMS": ATOMS, **FUSION}
        state = velocities, forces, inverse_mass, settings, status
        kick = partial(kick_kernel[grid], *state, **shared)
        drift = partial(drift_kernel[grid], positions, *state, noise, seed=int(motion.seed), **shared)

        kick(closing=0)
        for taken in range(steps):
            drift(step=int(motion.step) + taken)
            verlet.move_points(positions, box, status)
            words = status.cpu().numpy()  # This is the one wait in a step.
            self._raise_if_refused(words, f"step {motion.step + taken}")
            if words[TOO_FAST]:
                return taken, positions, velocities
            if words[STALE]:
                del verlet  # The new list may need its memory.
                verlet = self._build(positions, atoms)
                box = positions.new_tensor(verlet.box(atoms))
            self._pipeline(verlet, self._totals, status, stresses=False, novelty=taken == steps - 1)
            kick(closing=1)
        return max(steps, 0), positions, velocities

    def _prepare(self, atoms: Atoms, location: str) -> None:
        """Check a structure, and allocate anew if its elements are not those of the last one."""
        if len(atoms) and not np.array_equal(atoms.numbers, self._allocated_for):
            self._element = element_indices(atoms, self.numbers, location)
            self._order = torch.tensor(atom_order(self._element), dtype=torch.int32, device=self.device)
            self._device_element = self._order.new_tensor(self._element)
            self._totals = Totals(
                *(self._status.new_zeros(len(atoms), *row) for row in ((), (3,), (6,), (4,)))
            )
            self._verlet = None
            self._allocated_for = atoms.numbers.copy()
        check_structure(atoms, location)

    def _build(self, positions: Tensor, atoms: Atoms) -> GpuVerletList:
        self._verlet = None  # This frees its memory, and leaves nothing half made if the build fails.
        verlet = GpuVerletList(positions, atoms, self._order, self._device_element, self.cutoff)
        self._pipeline.reserve(verlet)
        self._status.zero_()
        self._verlet = verlet
        self.builds += 1
        return verlet

    def _upload(self, *arrays: np.ndarray) -> list[Tensor]:
        """Send arrays in one copy. Each starts at a multiple of 16 bytes, or Triton would compile again."""
        starts = np.cumsum([0, *(array.size + array.size % 2 for array in arrays)]).tolist()
        packed = torch.empty(starts[-1], dtype=torch.float64, pin_memory=self.device.type == "cuda")
        spans = [slice(start, start + array.size) for start, array in zip(starts, arrays, strict=False)]
        for span, array in zip(spans, arrays, strict=True):
            packed.numpy()[span] = array.ravel()
        packed = packed.to(self.device, non_blocking=True)
        return [packed[span].view(array.shape) for span, array in zip(spans, arrays, strict=True)]

    def _download(self, stresses: bool, *others: Tensor) -> tuple:
        """The outputs, the status words and any other tensors, in one copy to the host."""
        totals = self._totals
        if not stresses:
            totals = totals._replace(strain_gradients=totals.strain_gradients.sum(0, keepdim=True))
        if not self._formula:
            totals = totals._replace(novelty_sums=totals.novelty_sums[:0])
        tensors = *totals, self._status, *others
        packed = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
        parts = packed.split([tensor.numel() for tensor in tensors])
        arrays = [part.view(tensor.shape).numpy() for part, tensor in zip(parts, tensors, strict=True)]
        outputs = to_outputs(Totals(*arrays[: len(totals)]), self._formula, self._element)
        return outputs, *arrays[len(totals) :]

    def _raise_if_refused(self, status: np.ndarray, location: str) -> None:
        if status[COINCIDENT]:
            count = len(self._allocated_for)
            raise coincident(location, *divmod(count**2 - int(status[COINCIDENT]), count))
        if status[CROWDED]:
            raise too_crowded(location, self.cutoff)
