"""The ASE calculator."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, ClassVar

import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import Calculator, PropertyNotImplementedError, all_changes

from symmforce.backends import make_engine
from symmforce.compute import Compute
from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.inference.evaluator import ase_results
from symmforce.inference.guard import Guard
from symmforce.inference.hessian import hessian
from symmforce.potential import Potential, as_potential


class Results(dict):
    """A calculator's results, in which `uncertainty` can be looked up but is not listed.

    ASE refuses results that list a name it does not know, as in `SinglePointCalculator(atoms,
    **calc.results)`.
    """

    def __init__(self, results: Mapping[str, Any]) -> None:
        super().__init__(results)
        self._unlisted = {"uncertainty": self.pop("uncertainty")} if "uncertainty" in results else {}

    def __missing__(self, name: str) -> Any:
        return self._unlisted[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._unlisted

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def clear(self) -> None:
        super().clear()
        self._unlisted.clear()

    def copy(self) -> "Results":
        return Results({**self, **self._unlisted})


class SymmForceCalculator(Calculator):
    """Energies, forces, stresses and uncertainties from a model or its file, with the weights as they are.

    `device`, `dtype`, `threads`, `backend` and `neighbor_list` are those of `symmforce train`. If an atom's
    uncertainty is above `max_uncertainty` in eV/Å, `on_uncertain` says whether to "warn" once or to "raise".
    Stresses need a cell with a volume.
    """

    implemented_properties: ClassVar = [  # type: ignore[misc]
        *("energy", "free_energy", "energies", "forces", "stress", "stresses", "uncertainty")
    ]

    def __init__(
        self,
        model: Potential | FilePath,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "float32",
        threads: int | None = None,
        backend: str = "auto",
        neighbor_list: str = "vesin",
        max_uncertainty: float | None = None,
        on_uncertain: str = "warn",
    ) -> None:
        super().__init__()
        self._compute = Compute.choose(
            device=device, dtype=dtype, threads=threads, backend=backend, neighbor_list=neighbor_list
        )
        self.model = as_potential(model)
        self._frozen = deepcopy(self.model)
        self._guard = Guard(self._frozen, {"max_uncertainty": max_uncertainty, "on_uncertain": on_uncertain})
        self.engine = make_engine(self.model, self._compute)
        self._copy: Atoms | None = None
        self.use_cache = False  # ASE would copy the atoms before `calculate` copies them again.

    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        """What has changed, of what the energy depends on. Exact, and much quicker than ASE's comparison."""
        if self.atoms is None:
            return list(all_changes)
        pairs = zip(_state(atoms), _state(self.atoms), ("positions", "numbers", "cell", "pbc"), strict=True)
        return [name for new, old, name in pairs if new.tobytes() != old.tobytes()]

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] | None = ("energy",),
        system_changes: Any = all_changes,
    ) -> None:
        self.results = {}  # A refusal must not leave the last structure's results behind.
        properties = properties or ()
        if atoms is not None:
            self.atoms = self._copy_of(atoms, only_moved=system_changes == ["positions"])
        if self.atoms is None:
            raise InputError("the calculator has no atoms yet")
        outputs = self.engine(self.atoms, stresses="stresses" in properties)
        self._guard.check(self.atoms, outputs)
        self.results = Results(ase_results(outputs, self.atoms))
        if "stress" not in self.results and {"stress", "stresses"} & set(properties):
            raise PropertyNotImplementedError("stress needs a cell with a volume")

    def _copy_of(self, atoms: Atoms, only_moved: bool) -> Atoms:
        """A copy to compare the next atoms with. It is reused, since a new one costs five atoms' forces."""
        if only_moved and self._copy is not None and len(self._copy) == len(atoms):
            for old, new in zip(_state(self._copy), _state(atoms), strict=True):
                old[:] = new
        else:
            self._copy = atoms.copy()
        return self._copy

    def get_hessian(self, atoms: Atoms | None = None) -> np.ndarray:
        """(3·atoms, 3·atoms) eV/Å², analytic and in float64, as `VibrationsData.from_2d` takes it."""
        if (atoms := self.atoms if atoms is None else atoms) is None:
            raise InputError("the calculator has no atoms yet")
        return hessian(self._frozen, atoms, self._compute)


def _state(atoms: Atoms) -> tuple[np.ndarray, ...]:
    return atoms.arrays["positions"], atoms.arrays["numbers"], atoms.cell.array, atoms.pbc
