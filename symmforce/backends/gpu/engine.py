"""The GPU engine, which also runs in Triton's interpreter."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from symmforce.backends.gpu.integrator import GpuIntegrator
from symmforce.backends.gpu.pipeline import Pipeline
from symmforce.backends.gpu.replay import Replay
from symmforce.backends.gpu.totals import Totals, to_outputs
from symmforce.backends.gpu.transfer import download, upload
from symmforce.backends.gpu.verlet_list import Box, GpuVerletList, atom_order
from symmforce.backends.integrator import Motion
from symmforce.backends.interface import Engine
from symmforce.backends.weights import is_local
from symmforce.compute import Compute
from symmforce.data.batch import element_indices
from symmforce.data.geometry import check_structure
from symmforce.data.neighbors import coincident, compact_cell, refuse_crowding, too_crowded
from symmforce.model.definition import Model
from symmforce.model.outputs import Outputs
from symmforce.triton_kernels.status import COINCIDENT, CROWDED, HALTED, MOVES, STALE, TOO_FAST, WORDS

# The host looks at the status after a burst of steps. Those after a stale list are wasted, so a burst has at
# most the first number of steps, and takes at most about the second number of atoms through a step.
LONGEST_BURST, BURST_ATOMS = 16, 100_000


class GpuEngine(Engine):
    """A call makes one copy each way while its list holds. `advance` reads the status once in a burst.

    `builds` counts the Verlet lists made so far.
    """

    longest_burst = LONGEST_BURST

    def __init__(self, model: Model, compute: Compute) -> None:
        self.numbers = model.numbers
        self.cutoff = model.cutoff
        self.device = compute.device
        self.builds = 0
        self._compute = compute
        if is_local(model):
            self._pipeline = Pipeline(model, compute.device, compute.dtype)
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
                positions, *parts = upload([atoms.positions, *box], self.device)
                self._verlet.move_points(positions, Box(*parts), self._status)
                self._find_forces(stresses)
                outputs, status = self._download(stresses)
                if not status[STALE]:
                    self._raise_if_refused(status, location)
                    return outputs
            else:
                (positions,) = upload([atoms.positions], self.device)
            refuse_crowding(*compact_cell(atoms), atoms.pbc, self.cutoff, location)
            self._build(positions, atoms)
            self._find_forces(stresses)
            outputs, status = self._download(stresses)
        self._raise_if_refused(status, location)
        return outputs

    def advance(self, motion: Motion, steps: int) -> None:
        """The host writes the tape, so the steps run from one of its samples to the next."""
        last, interval = motion.step + steps, motion.tape.interval
        while motion.step < last:
            stop = min(last, motion.step + interval - motion.step % interval) if interval else last
            self._advance(motion, stop - motion.step)
            if motion.step < stop:
                return
            motion.record()

    def _advance(self, motion: Motion, steps: int) -> None:
        atoms = motion.atoms
        self._prepare(atoms, f"step {motion.step}")
        if not len(atoms):
            motion.step += steps
            return
        with torch.cuda.device_of(self._status):
            integrator = GpuIntegrator(motion, self._totals, self._status.zero_())
            taken, box = self._integrate(integrator, motion, steps)
            if not taken:
                return
            positions, velocities, *_ = integrator.particles
            outputs, _, *state = self._download(False, positions, velocities, box.cell)
        atoms.positions[:], motion.velocities[:], atoms.cell[:] = state
        motion.outputs = outputs
        motion.step += taken

    def _integrate(self, integrator: GpuIntegrator, motion: Motion, steps: int) -> tuple[int, Box[Tensor]]:
        """The number of steps taken, and the box after them."""
        status, positions = self._status, integrator.particles.positions
        frame = Atoms(cell=motion.atoms.cell, pbc=motion.atoms.pbc)  # It follows the device's cell.
        if self._verlet is None or self._verlet.box(frame) is None:
            refuse_crowding(*compact_cell(motion.atoms), frame.pbc, self.cutoff, f"step {motion.step}")
            self._build(positions, frame)
        box = self._box(frame)
        burst = min(max(BURST_ATOMS // len(positions), 1), self.longest_burst)
        usual_step = self._replayed(partial(self._step, integrator, box))
        integrator.kick(closing=False)
        taken = 0
        while taken < steps:
            for step in range(taken, min(taken + burst, steps)):
                if step < steps - 1:
                    usual_step()
                else:
                    self._step(integrator, box, is_last=True)
            words, frame.cell[:] = download([status, box.cell])
            before, taken = taken, int(words[MOVES])
            if words[STALE] and not words[TOO_FAST]:
                location = f"step {motion.step + taken}"
                check_structure(frame, location)
                refuse_crowding(*compact_cell(frame), frame.pbc, self.cutoff, location)
                self._build(positions, frame)
                box = self._box(frame)
                usual_step = self._replayed(partial(self._step, integrator, box))
                self._close_step(integrator, is_last=taken == steps)
                (words,) = download([status])
            self._raise_if_refused(words, f"step {motion.step + taken}")
            if words[TOO_FAST] or taken == before:
                break
        return taken, box

    def _step(self, integrator: GpuIntegrator, box: Box[Tensor], is_last: bool = False) -> None:
        integrator.drift(box)
        self._list.move_points(integrator.particles.positions, box, self._status)
        self._close_step(integrator, is_last)

    def _close_step(self, integrator: GpuIntegrator, is_last: bool) -> None:
        self._find_forces(stresses=False, novelty=is_last)
        integrator.kick(closing=True)

    def _order_of(self, element: np.ndarray) -> np.ndarray:
        return atom_order(element)

    def _reserve(self, rows: int, most_neighbors: int) -> None:
        self._pipeline.reserve(rows, most_neighbors)

    def _replayed(self, work: Callable[[], None]) -> Callable[[], None]:
        return Replay(work, self.device)

    def _find_forces(self, stresses: bool, novelty: bool = True) -> None:
        """Into the totals, at the list's present points."""
        pipeline, verlet = self._pipeline, self._list
        find_edges = partial(
            verlet.find_edges, pipeline.edges, pipeline.capacity, pipeline.species, self._status
        )
        pipeline(verlet.order, verlet.elements, find_edges, self._totals, stresses, novelty)

    @property
    def _list(self) -> GpuVerletList:
        assert self._verlet is not None
        return self._verlet

    def _box(self, frame: Atoms) -> Box[Tensor]:
        box = self._list.box(frame)
        assert box is not None
        return Box(*upload(box, self.device))

    def _prepare(self, atoms: Atoms, location: str) -> None:
        """Check a structure, and allocate anew if its elements are not those of the last one."""
        if len(atoms) and not np.array_equal(atoms.numbers, self._allocated_for):
            self._element = element_indices(atoms, self.numbers, location)
            self._order = torch.tensor(self._order_of(self._element), dtype=torch.int32, device=self.device)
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
        self._reserve(len(verlet.order), verlet.most_neighbors)
        self._status[: HALTED.value + 1] = 0
        self._verlet = verlet
        self.builds += 1
        return verlet

    def _download(self, stresses: bool, *others: Tensor) -> tuple:
        """The outputs, the status words and any other tensors, in one copy to the host."""
        totals = self._totals
        if not stresses:
            totals = totals._replace(strain_gradients=totals.strain_gradients.sum(0, keepdim=True))
        if not self._formula:
            totals = totals._replace(novelty_sums=totals.novelty_sums[:0])
        arrays = download([*totals, self._status, *others])
        outputs = to_outputs(Totals(*arrays[: len(totals)]), self._formula, self._element)
        return outputs, *arrays[len(totals) :]

    def _raise_if_refused(self, status: np.ndarray, location: str) -> None:
        if status[COINCIDENT]:
            count = len(self._allocated_for)
            raise coincident(location, *divmod(count**2 - int(status[COINCIDENT]), count))
        if status[CROWDED]:
            raise too_crowded(location, self.cutoff)
