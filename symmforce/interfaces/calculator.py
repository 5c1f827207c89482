"""The ASE calculator."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, ClassVar

import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import Calculator, PropertyNotImplementedError, all_changes
from numpy.typing import ArrayLike

from symmforce.backends.select import make_engine
from symmforce.compute import Compute
from symmforce.data.electrons import declared_state
from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.inference.evaluator import ase_results
from symmforce.inference.guard import Guard, has_projectile
from symmforce.inference.hessian import hessian
from symmforce.inference.screening import electric_field_for, refuse_screened, with_dielectric
from symmforce.model.outputs import Outputs
from symmforce.options.declaring import choose
from symmforce.options.dynamics import DielectricOptions, GuardOptions
from symmforce.potential import Potential, as_potential

POLAR_PROPERTIES = "dipole", "born_effective_charges"
SCREENED_PROPERTIES = tuple(f"screened_{name}" for name in POLAR_PROPERTIES)
POLAR_NAMES, BORN_NAMES = set(POLAR_PROPERTIES), {"born_effective_charges", "screened_born_effective_charges"}
CHARGE_PROPERTIES = "charges", *POLAR_PROPERTIES, *SCREENED_PROPERTIES
UNLISTED = "uncertainty", *SCREENED_PROPERTIES


class Results(dict):
    """A calculator's results, in which the `UNLISTED` ones can be looked up but are not among the keys.

    ASE refuses results that list a name it does not know, as in `SinglePointCalculator(atoms,
    **calc.results)`.
    """

    def __init__(self, results: Mapping[str, Any]) -> None:
        super().__init__(results)
        self._unlisted = {name: self.pop(name) for name in UNLISTED if name in results}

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

    `device`, `dtype`, `threads`, `backend` and `neighbor_list` are those of `symmforce train`. Stresses
    need a cell with a volume.

    It warns once of a structure outside the model's data, and raises in dynamics that stays there.
    `max_uncertainty` in eV/Å replaces its limits, and `on_uncertain` says whether to "warn" or to "raise".

    A model with charges also gives `charges`, `dipole` and `born_effective_charges`. It reads the total
    charge and the multiplicity from `atoms.info`, and feels an `electric_field` in V/Å, which `set` changes.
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
        on_uncertain: str | None = None,
        electric_field: ArrayLike | None = None,
        dielectric_constant: float | None = None,
    ) -> None:
        super().__init__()
        self._compute = Compute.choose(
            device=device, dtype=dtype, threads=threads, backend=backend, neighbor_list=neighbor_list
        )
        dielectric = choose(DielectricOptions, {"dielectric_constant": dielectric_constant})
        self.model = with_dielectric(as_potential(model), dielectric.dielectric_constant)
        self._frozen = deepcopy(self.model)
        self._guard = Guard(
            self._frozen,
            choose(GuardOptions, {"max_uncertainty": max_uncertainty, "on_uncertain": on_uncertain}),
        )
        self._calls = 0
        self._momenta: np.ndarray | None = None  # at the guard's last check
        self.engine = make_engine(self.model, self._compute)
        self._copy: Atoms | None = None
        self._copied_state: tuple[np.ndarray, ...] = ()
        self._declared: dict[str, float] = {}  # the charge and the spin of that copy
        self.use_cache = False  # ASE would copy the atoms before `calculate` copies them again.
        self._watch = self._frozen.state_watch()
        if self.model.charges:
            self.implemented_properties = [*self.implemented_properties, *CHARGE_PROPERTIES]  # type: ignore[misc]
        if electric_field is not None:
            self.set(electric_field=electric_field)

    @property
    def electric_field(self) -> np.ndarray | None:
        """(3,) V/Å, or None if there is none."""
        return None if self.engine.electric_field is None else self.engine.electric_field.copy()

    @electric_field.setter
    def electric_field(self, field: ArrayLike | None) -> None:
        self.set(electric_field=field)

    def set(self, **parameters: Any) -> dict[str, Any]:
        if "electric_field" in parameters:
            self.engine.electric_field = electric_field_for(self._frozen, parameters["electric_field"])
            parameters["electric_field"] = (
                None if self.electric_field is None else self.electric_field.tolist()
            )
            self.results = {}
        return super().set(**parameters)

    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        """What has changed, of what the energy depends on. Exact, and much quicker than ASE's comparison."""
        if self.atoms is None:
            return list(all_changes)
        pairs = zip(_state(atoms), _state(self.atoms), ("positions", "numbers", "cell", "pbc"), strict=True)
        changes = [name for new, old, name in pairs if new.tobytes() != old.tobytes()]
        return changes if declared_state(atoms) == self._declared else [*changes, "charge"]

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
        if not POLAR_NAMES.isdisjoint(properties):
            refuse_screened(self._frozen, self.atoms, "the dipole or a Born charge")
        if self.engine.electric_field is not None:
            refuse_screened(self._frozen, self.atoms, "the response to an electric field")
        wants_born = not BORN_NAMES.isdisjoint(properties)
        outputs = self.engine(self.atoms, stresses="stresses" in properties, born=wants_born)
        self._guard_against_new_atoms(self.atoms if atoms is None else atoms, outputs)
        self.results = Results(ase_results(outputs, self.atoms, self._frozen))
        if "stress" not in self.results and {"stress", "stresses"} & set(properties):
            raise PropertyNotImplementedError("stress needs a cell with a volume")

    def _guard_against_new_atoms(self, atoms: Atoms, outputs: Outputs[np.ndarray]) -> None:
        """Atoms whose momenta change are in dynamics, which may leave the data briefly but not for long."""
        guard, momenta = self._guard, atoms.arrays.get("momenta")
        self._calls += 1
        if momenta is None or not guard.is_automatic:
            guard.check(atoms, outputs)
        elif self._calls % guard.interval == 1:
            before, self._momenta = self._momenta, momenta.copy()
            if not guard.doubtful_steps and has_projectile(atoms):
                guard.alarms = []
            elif before is None or before.shape != momenta.shape or np.array_equal(before, momenta):
                guard.forget_streaks()
                guard.check(atoms, outputs)
            elif lost := guard.follow(atoms, outputs):
                guard.report_lost(lost)

    def _copy_of(self, atoms: Atoms, only_moved: bool) -> Atoms:
        """A copy to compare the next atoms with. It is reused, since a new one costs five atoms' forces."""
        if only_moved and self._copy is not None and len(self._copy) == len(atoms):
            for old, new in zip(self._copied_state, _state(atoms), strict=True):
                old[:] = new
        else:
            self._copy = atoms.copy()
            self._declared = declared_state(atoms)
            self._copied_state = _state(self._copy)
            self._watch.check(atoms)
        return self._copy

    def get_born_effective_charges(self, atoms: Atoms | None = None) -> np.ndarray:
        """(atoms, 3, 3) e, where [i, a, b] is the change of the dipole along a as atom i moves along b."""
        return self.get_property("born_effective_charges", atoms)

    def get_hessian(self, atoms: Atoms | None = None) -> np.ndarray:
        """(3·atoms, 3·atoms) eV/Å², analytic and in float64, as `VibrationsData.from_2d` takes it."""
        if (atoms := self.atoms if atoms is None else atoms) is None:
            raise InputError("the calculator has no atoms yet")
        self._watch.check(atoms)
        return hessian(self._frozen, atoms, self._compute, self.electric_field)


def _state(atoms: Atoms) -> tuple[np.ndarray, ...]:
    return atoms.arrays["positions"], atoms.arrays["numbers"], atoms.cell.array, atoms.pbc
