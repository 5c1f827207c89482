"""One call of the user's calculator, in a folder of its own.

Whoever makes the call leaves its result or its failure in that folder, so neither is lost if the main process
dies. This module imports no torch, since a process of its own may run it for each call.
"""

import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import chdir, nullcontext, suppress
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from ase import Atoms
from ase.calculators.calculator import PropertyNotImplementedError

from symmforce.data.formats.extxyz import read_extxyz
from symmforce.data.formats.writing import write_structures
from symmforce.errors import InputError

STRUCTURE, RESULT, FAILURE, OUTPUT = "structure.xyz", "result.xyz", "failure.txt", "output.txt"


class Teacher:
    """An ASE calculator, a function that makes one, or the name of either as FILE.py:NAME or module:NAME."""

    def __init__(self, source: Any, wants_dipoles: bool = False, home: Path | None = None) -> None:
        self._source, self._wants_dipoles = source, wants_dipoles
        self._home = home or Path.cwd()  # Names of files are relative to it.
        self._calculator: Any = None  # It serves from call to call on the main thread, until one fails.

    def __reduce__(self) -> tuple:
        """cloudpickle also sends the lambdas and the classes of the user's script."""
        return _unpickled, (cloudpickle.dumps((self._source, self._wants_dipoles, self._home)),)

    def check(self, travels: bool) -> None:
        """Refuse a teacher that cannot be made or, if it `travels` to other processes, be sent there."""
        try:
            self._calculator = self._make()
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"the calculator {self._source!r} cannot be made: {_described(error)}"
            ) from error
        try:
            if travels:
                cloudpickle.dumps(self)
        except Exception as error:
            advice = "give a function that makes it"
            raise InputError(
                f"the calculator cannot be sent to another process ({error}); {advice}"
            ) from error

    def call(self, folder: Path) -> None:
        """In this process. Only its main thread changes the working directory, which all threads share."""
        is_main = threading.current_thread() is threading.main_thread()
        try:
            if is_main:
                calculator, self._calculator = self._calculator, None
                if calculator is None:
                    calculator = self._make()
            else:
                calculator = deepcopy(self._source) if _is_calculator(self._source) else self._make()
            (atoms,) = read_extxyz(str(folder / STRUCTURE))
            before, calculator.directory = getattr(calculator, "directory", "."), folder
            try:
                with chdir(folder) if is_main else nullcontext():
                    write_structures(folder / RESULT, [self._labelled(atoms, calculator)])
            finally:
                calculator.directory = before
            if is_main:
                self._calculator = calculator
        except (Exception, SystemExit) as error:
            record_failure(folder, _described(error), traceback.format_exc())

    def call_apart(self, folder: Path, timeout: float | None) -> None:
        """In a new process, which a crash or the `timeout` in seconds ends with all that it has started."""
        with (folder / OUTPUT).open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, folder],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=self._home,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,
            )
        _running.add(process)
        try:
            process.communicate(cloudpickle.dumps(self), timeout)
            cause = f"its process ended with status {process.returncode}"
        except subprocess.TimeoutExpired:
            cause = f"it took over {timeout:g} s"
        finally:
            _kill(process)
            _running.discard(process)
        if not (folder / RESULT).exists() and not (folder / FAILURE).exists():
            record_failure(folder, cause)

    def _make(self) -> Any:
        found = self._named(self._source) if isinstance(self._source, str) else self._source
        if not _is_calculator(found) and callable(found):
            found = found()
        if not _is_calculator(found):
            raise InputError(
                f"the calculator must be one of ASE's, or a function that makes one, not {found!r}"
            )
        return found

    def _named(self, name: str) -> Any:
        place, _, member = name.rpartition(":")
        if not place or not member.isidentifier():
            raise InputError(f"the calculator must be named as FILE.py:NAME or module:NAME, not {name!r}")
        members = (
            runpy.run_path(str(self._home / place)) if place.endswith(".py") else _members_of(place, member)
        )
        if members.get(member) is None:
            raise InputError(f"{place}: defines no {member}")
        return members[member]

    def _labelled(self, atoms: Atoms, calculator: Any) -> Atoms:
        posed = atoms.copy()
        posed.calc = calculator
        labels = {"forces": posed.get_forces(), "energy": float(posed.get_potential_energy())}
        with suppress(PropertyNotImplementedError, AttributeError):
            if atoms.pbc.all():
                labels["stress"] = posed.get_stress()
            elif self._wants_dipoles and not atoms.pbc.any():
                labels["dipole"] = posed.get_dipole_moment()
        if getattr(calculator, "converged", True) in (False, np.False_):
            raise RuntimeError("the calculation did not converge")
        if not all(np.isfinite(value).all() for value in labels.values()):
            raise RuntimeError("the calculator returned NaN or infinity")
        atoms.set_array("forces", np.reshape(labels.pop("forces"), (len(atoms), 3)), float)
        atoms.info |= labels
        return atoms


_running: set[subprocess.Popen] = set()


def stop_calls() -> None:
    """End the processes of `call_apart` that this process has started. Ctrl-C does not reach them."""
    for process in list(_running):
        _kill(process)


def record_failure(folder: Path, cause: str, details: str = "") -> None:
    (folder / FAILURE).write_text(f"{cause}\n\n{details}", "utf-8", errors="replace")


def _kill(process: subprocess.Popen) -> None:
    with suppress(OSError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _members_of(module: str, member: str) -> dict[str, Any]:
    return {member: getattr(import_module(module), member, None)}


def _is_calculator(value: object) -> bool:
    return hasattr(value, "get_forces") and not isinstance(value, type)


def _described(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _unpickled(arguments: bytes) -> Teacher:
    return Teacher(*cloudpickle.loads(arguments))


if __name__ == "__main__":
    cloudpickle.load(sys.stdin.buffer).call(Path(sys.argv[1]))
