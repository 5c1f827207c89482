"""PLUMED as a force beside the model's. It has its own input, its own units and its own files."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms, units

from symmforce.backends.integrator import AddedForce
from symmforce.data.formats.text import read_text
from symmforce.dynamics.simulate import Simulation
from symmforce.errors import InputError, SimulationError
from symmforce.model.outputs import Outputs
from symmforce.model.strain import as_matrix, as_voigt
from symmforce.options.dynamics import DynamicsOptions

INSTALLING = "`pip install plumed`, and PLUMED itself, as conda-forge's `plumed` has it"


class PlumedInput:
    """A user's input file. It is refused at once if PLUMED is missing."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.text = read_text(path)
        self.kernel = os.environ.get("PLUMED_KERNEL") or _kernel_beside_program()
        if not find_spec("plumed") or not self.kernel:
            raise InputError(f"plumed needs {INSTALLING}; PLUMED_KERNEL may name its libplumedKernel")

    def suited(self, options: DynamicsOptions) -> DynamicsOptions:
        """Return options with no twin if the input may read the energy, which only the model's steps have."""
        if options.swap:
            raise InputError("plumed cannot go with swaps, which would not feel its bias")
        may_read_energy = re.search(r"\b(ENERGY|INCLUDE)\b(?!=)", re.sub("#.*", "", self.text))
        return replace(options, inner_steps=1) if may_read_energy else options


def _kernel_beside_program() -> str | None:
    program = shutil.which("plumed")
    found = Path(program).resolve().parents[1].glob("lib*/libplumedKernel.*") if program else ()
    return next(map(str, found), None)


class Plumed:
    """It acts on a simulation, and may go on with its bias in later ones of the same atoms.

    With `restarts`, PLUMED reads the files of an earlier run, and adds to them. Else it moves them aside.
    """

    def __init__(self, given: PlumedInput, simulation: Simulation, log: Path | None, restarts: bool) -> None:
        import plumed

        self._path, self._error = given.path, plumed.PlumedError
        try:
            self._plumed = plumed.Plumed(given.kernel)
        except RuntimeError as error:
            advice = "outside a conda environment, LD_PRELOAD the libstdc++.so.6 beside it"
            raise InputError(f"{given.kernel}: cannot be loaded; {advice}") from error
        self._masses = simulation.motion.atoms.get_masses()
        self._next_step = simulation.motion.step  # PLUMED's own count, which never goes back
        settings = {
            "setMDEngine": "SymmForce",
            "setMDEnergyUnits": units.mol / units.kJ,
            "setMDLengthUnits": 1 / units.nm,
            "setMDTimeUnits": 1e-3,
            "setTimestep": simulation.timestep,
            "setNatoms": len(self._masses),
            "setLogFile": str(log or os.devnull),
            "setRestart": int(restarts),
        }
        if simulation.options.thermostat:
            settings["setKbT"] = simulation.motion.thermal_energy
        with self._failing_as(InputError):
            for name, value in settings.items():
                self._plumed.cmd(name, value)
            self._plumed.cmd("init")
            self._plumed.cmd("readInputLines", given.text)

    def act_on(self, simulation: Simulation) -> None:
        self._offset = self._next_step - simulation.motion.step
        self._frame_interval, self._last_step = simulation.options.interval, simulation.options.steps
        simulation.add_forces(AddedForce(self._add))

    def close(self) -> None:
        """Let PLUMED finish its files."""
        self._plumed.finalize()

    def _add(self, step: int, atoms: Atoms, outputs: Outputs[np.ndarray]) -> None:
        """A step may be asked for again, after a pause or when it is undone. The bias grows only once."""
        command: Any = self._plumed.cmd
        before = as_matrix(outputs.strain_gradients.sum(0))
        forces, virial = np.array(outputs.forces, float), before.copy()
        is_new = step + self._offset >= self._next_step
        with self._failing_as(SimulationError):
            command("setStep", step + self._offset)
            # At each frame of the trajectory, PLUMED writes out all that a restart needs.
            command("doCheckPoint", int(step % self._frame_interval == 0 or step == self._last_step))
            if atoms.pbc.any():
                command("setBox", _box_of(atoms))
            command("setPositions", atoms.positions)
            command("setMasses", self._masses)
            if outputs.charges is not None:
                command("setCharges", outputs.charges)
            command("setEnergy", outputs.energy)
            command("setForces", forces)
            command("setVirial", virial)
            command("prepareCalc")
            command("performCalc" if is_new else "performCalcNoUpdate")
        self._next_step = max(self._next_step, step + self._offset + 1)
        outputs.forces[:] = forces
        outputs.strain_gradients[0] += as_voigt(virial - before)

    @contextmanager
    def _failing_as(self, kind: type[Exception]) -> Iterator[None]:
        try:
            yield
        except self._error as error:
            lines = [
                line for line in str(error).splitlines() if line.strip() and not line.startswith(("(", "+++"))
            ]
            raise kind(f"{self._path}: PLUMED says: {' '.join(lines)}") from None


def _box_of(atoms: Atoms) -> np.ndarray:
    """PLUMED is periodic along all vectors or none, so an open direction gets a very long one."""
    if atoms.pbc.all():
        return atoms.cell.array
    return atoms.cell.complete() * np.where(atoms.pbc, 1, 1e4)[:, None]
