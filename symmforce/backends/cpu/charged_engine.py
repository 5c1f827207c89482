"""What the CPU engine does for a model with charges, while its loop pauses between two passes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from ase import Atoms

from symmforce.backends.cpu.born import BornCharges
from symmforce.backends.cpu.charges import Electrostatics
from symmforce.backends.cpu.coulomb import Meshes, Structures
from symmforce.data.electrons import check_electrostatics, state_of
from symmforce.model.charges import ChargeHead
from symmforce.model.outputs import Outputs
from symmforce.model.sharing import READOUTS


class EngineCharges:
    """A call of the engine takes `begin`, then a step at each pause, and then `complete`.

    The loop writes the `readouts`, and reads the other arrays: the cotangents, and the forces and strain
    gradient at fixed charges.
    """

    def __init__(self, head: ChargeHead, meshes: Meshes) -> None:
        self._head, self._meshes = head, meshes
        self._allocate(0)

    def __reduce__(self) -> tuple:
        """The meshes' calls hold addresses, so a copy starts with none."""
        meshes = self._meshes
        return EngineCharges, (self._head, Meshes(meshes.smearing, meshes.dtype, meshes.threads))

    def begin(self, atoms: Atoms, location: str, field: np.ndarray | None, wants_born: bool) -> None:
        check_electrostatics(atoms, location)
        if len(atoms) != len(self.readouts):
            self._allocate(len(atoms))
        charge, multiplicity = state_of(atoms)
        frames = slice(min(1, len(atoms)))
        self._structures = Structures(
            sizes=np.array([len(atoms)])[frames],
            positions=atoms.positions,
            cells=atoms.cell.array[None][frames],
            pbc=atoms.pbc[None][frames],
            states=np.array([[charge, multiplicity - 1]])[frames],
            fields=None if field is None else field[None][frames],
        )
        self.has_born_pass = wants_born or self._structures.has_periodic_field
        self._born_charges: np.ndarray | None = None
        self._electrostatics: Electrostatics | None = None

    def before_born_pass(self) -> None:
        self._born = BornCharges(self._head, self._structures.moved(), self.readouts)
        self.readouts_bar[:] = self._born.readouts_bar

    def before_pullback(self, needs_stress: bool, take_moments: Callable[[], np.ndarray]) -> None:
        """`take_moments` gives what a pass for the Born charges has found."""
        self._electrostatics = None  # The next may need its memory.
        self._electrostatics = Electrostatics(
            self._head, self._structures.moved(), self.readouts, self._meshes
        )
        self.readouts_bar[:] = self._electrostatics.readouts_bar
        self.forces[:] = self._electrostatics.forces
        if needs_stress:
            self.strain_gradient[:] = self._electrostatics.strain_gradients.sum(0)
        if self.has_born_pass:
            self._born_charges = self._born.from_moments(take_moments())
            if self._structures.has_periodic_field:
                self.forces[:] += self._born.field_forces(self._born_charges)

    def complete(self, outputs: Outputs[np.ndarray]) -> Outputs[np.ndarray]:
        """The loop's outputs, with what the last force call has found. Their forces are whole already."""
        if self._electrostatics is None:
            return outputs
        return replace(self._electrostatics.complete(outputs), born_charges=self._born_charges)

    def _allocate(self, atoms: int) -> None:
        self.readouts, self.readouts_bar = np.zeros((2, atoms, READOUTS), self._meshes.dtype)
        self.forces = np.zeros((atoms, 3))
        self.strain_gradient = np.zeros(6)
