"""The steps that charges add to a batch's way through the kernels, forwards and back."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from symmforce.backends.cpu.born import BornCharges, moments_of
from symmforce.backends.cpu.charges import Electrostatics
from symmforce.backends.cpu.coulomb import Meshes, Structures
from symmforce.backends.cpu.kernels.sites import born_passes
from symmforce.backends.cpu.packing import PackedNetwork
from symmforce.backends.cpu.passes import TASKS_PER_THREAD, Passes, SiteInputs
from symmforce.data.batch import Batch
from symmforce.model.definition import Model
from symmforce.model.outputs import Outputs
from symmforce.model.sharing import READOUTS


class ChargeKernels:
    """What lasts from one batch to the next. The passes for Born charges are compiled on first use."""

    def __init__(self, model: Model, local: PackedNetwork) -> None:
        assert model.charges
        self.head, self.threads = model.charges, local.threads
        self.meshes = Meshes(self.head.smearing, local.dtype, local.threads)
        self._sizes, self._local = model.sizes, local

    @cached_property
    def born(self) -> Passes:
        return Passes([self._local], born_passes(self._sizes, parts=1))

    @cached_property
    def born_dual(self) -> Passes:
        return Passes([self._local], born_passes(self._sizes, parts=2))


class BatchCharges:
    """Its public methods are called in the order in which they stand here."""

    def __init__(self, kernels: ChargeKernels, batch: Batch, inputs: SiteInputs) -> None:
        self._kernels, self._inputs = kernels, inputs
        self._structures = Structures.of(batch)
        self._wants_born = batch.wants_born_charges or self._structures.has_periodic_field
        # Each has a value and a tangent.
        self._readouts, self._readouts_bar = np.zeros((2, 2, len(inputs), READOUTS), inputs.vectors.dtype)

    def arguments(self, parts: int) -> dict[str, Any]:
        """The arguments that charges add to the kernel `sites`, in its plain or its dual form."""
        arrays = {"readouts": self._readouts, "readouts_bar": self._readouts_bar}
        return {name: array[0] if parts == 1 else array for name, array in arrays.items()}

    def solve(self) -> None:
        head, meshes = self._kernels.head, self._kernels.meshes
        self._electrostatics = Electrostatics(head, self._structures, self._readouts[0], meshes)
        self._readouts_bar[0] = self._electrostatics.readouts_bar

    def complete(self, outputs: Outputs[np.ndarray]) -> Outputs[np.ndarray]:
        outputs.forces[:] += self._electrostatics.forces
        outputs = self._electrostatics.complete(outputs)
        self._dipoles = outputs.dipoles
        if not self._wants_born:
            return outputs
        moments = moments_of(self._charge_gradients, self._inputs)
        self._born_charges = born_charges = self._born.from_moments(moments)
        if self._structures.has_periodic_field:
            outputs.forces[:] += self._born.field_forces(born_charges)
        return replace(outputs, born_charges=born_charges)

    def heat_carriers(self, direction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the charges' part of a crystal's heat current along a direction, after `solve`.

        These are its derivatives in the velocities (atoms, 3), and in the edges' rates (edges, 3).
        """
        of_velocities, of_charges = self._electrostatics.heat_carriers(direction)
        of_centers = of_charges.repeat(np.diff(self._inputs.first))
        return of_velocities, of_centers[:, None] * self._charge_gradients

    def solve_dual(self, cotangents: Outputs[np.ndarray]) -> None:
        self._readouts_bar[0] = self._electrostatics.readouts_bar
        self._readouts_bar[1] = self._electrostatics.readouts_bar_tangents(
            self._readouts[1].astype(float), cotangents
        )

    def add_born_gradient(self, cotangents: Outputs[np.ndarray]) -> int:
        """Run the dual passes for a loss on the Born charges, and return how many tasks they had."""
        if cotangents.born_charges is None or not cotangents.born_charges.any():
            return 0

        def after_sending() -> None:
            self._readouts_bar[0] = self._born.readouts_bar
            self._readouts_bar[1] = self._born.readouts_bar_tangents(self._readouts[1].astype(float))

        vectors = self._inputs.vectors
        tangents = self._born.vector_tangents(cotangents.born_charges, self._inputs).astype(vectors.dtype)
        given = {"vectors": (vectors, tangents)} | self.arguments(2)
        return self._kernels.born_dual.run(self._inputs, self._kernels.threads, [given], None, after_sending)

    def log_screening_bar(self, cotangents: Outputs[np.ndarray]) -> float:
        """A crystal's dipole and Born charges are in proportion to the screening, unless that is given."""
        if self._kernels.head.given_dielectric > 0:
            return 0.0
        assert cotangents.dipoles is not None and self._dipoles is not None
        by_atom = np.einsum("ix,ix->i", cotangents.dipoles, self._dipoles)
        if cotangents.born_charges is not None:
            screened = self._born_charges - self._structures.mean(self._born_charges)
            by_atom += np.einsum("iab,iab->i", cotangents.born_charges, screened)
        return self._structures.sum_by_frame(by_atom)[self._structures.pbc.all(1)].sum()

    @cached_property
    def _charge_gradients(self) -> np.ndarray:
        """(edges, 3) e/Å, the derivative of each centre's charge in its edges, at a fixed excess charge."""
        self._born = BornCharges(self._kernels.head, self._structures, self._readouts[0])
        self._readouts_bar[0] = self._born.readouts_bar
        inputs, gradients = self._inputs, np.zeros_like(self._inputs.vectors)
        given = {"vectors": inputs.vectors, "vectors_bar": gradients, "wants_novelty": 0}
        self._kernels.born.run(inputs, TASKS_PER_THREAD * self._kernels.threads, [given | self.arguments(1)])
        return gradients
