"""A model for TorchSim, which `pip install torch-sim-atomistic` provides."""

from typing import Any

import numpy as np
import torch
from ase import Atoms
from torch import Tensor
from torch_sim.models.interface import ModelInterface

from symmforce.compute import Compute
from symmforce.files import FilePath
from symmforce.inference.evaluator import Evaluator
from symmforce.model.strain import as_matrix
from symmforce.options.compute import ComputeOptions
from symmforce.options.declaring import refuse_unknown
from symmforce.potential import Potential, as_potential


class SymmForceModel(ModelInterface):
    """It evaluates a state's systems as one batch. The options are the calculator's `device` and so on.

    A state's `charge` or `total_charge` gives each system's total charge, and its `spin` or `total_spin` the
    multiplicity. A spin of 0 gives none.
    """

    def __init__(self, model: Potential | FilePath, **options: Any) -> None:
        super().__init__()
        refuse_unknown(options, [ComputeOptions])
        potential = as_potential(model)
        compute = Compute.choose(**options)
        self._evaluator = Evaluator(potential, compute)
        self._watch = potential.state_watch()
        self._device, self._dtype = self._evaluator.compute.device, compute.dtype
        self._compute_forces = self._compute_stress = True

    def forward(self, state: Any, **_: Any) -> dict[str, Tensor]:
        systems, prepared = _systems_of(state), []
        for index, atoms in enumerate(systems):
            self._watch.check(atoms, location := f"the system with index {index}")
            prepared.append(self._evaluator.prepare(atoms, location))
        outputs = list(self._evaluator(prepared))
        volumes = np.array([atoms.cell.volume or np.inf for atoms in systems])
        results = {
            "energy": np.array([each.energy for each in outputs]),
            "forces": np.concatenate([each.forces for each in outputs]),
            "stress": as_matrix(
                np.array([each.strain_gradients.sum(0) for each in outputs]) / volumes[:, None]
            ),
        }
        return {
            name: torch.from_numpy(values).to(self._device, self._dtype) for name, values in results.items()
        }


def _systems_of(state: Any) -> list[Atoms]:
    """TorchSim keeps each system's atoms together, and its cell's vectors in columns."""
    ends = state.system_idx.bincount().cumsum(0).tolist()[:-1]
    numbers, positions = (
        np.split(each.numpy(force=True), ends) for each in (state.atomic_numbers, state.positions)
    )
    cells = state.cell.mT.numpy(force=True)
    pbc = np.broadcast_to(torch.as_tensor(state.pbc).numpy(force=True), (len(cells), 3))
    systems = [Atoms(numbers[k], positions[k], cell=cells[k], pbc=pbc[k]) for k in range(len(cells))]
    for name in ("charge", "total_charge", "spin", "total_spin"):
        if (values := getattr(state, name, None)) is not None:
            for atoms, value in zip(systems, values.ravel().tolist(), strict=True):
                if value:
                    atoms.info[name] = value
    return systems
