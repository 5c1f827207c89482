"""One call of the user's calculator, in a folder of its own.

Whoever makes the call leaves its result or its failure in that folder, so neither is lost if the main process
dies.
"""

import errno
import inspect
import logging
import runpy
import shutil
import subprocess
import sys
import tempfile
import threading
import traceback
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from time import monotonic
from typing import Any

import cloudpickle
from ase import Atoms

from symmforce.data.formats.extxyz import read_extxyz
from symmforce.data.formats.writing import write_structures
from symmforce.errors import InputError
from symmforce.files import writing
from symmforce.teachers.calculation import labelled
from symmforce.teachers.named import NAMED, named_calculator
from symmforce.teachers.processes import (
    MARK,
    kill_programs,
    kill_with_descendants,
    marking,
    python_environment,
    start_apart,
)
from symmforce.teachers.states import own_state

logger = logging.getLogger(__name__)

STRUCTURE, RESULT, FAILURE, OUTPUT = "structure.xyz", "result.xyz", "failure.txt", "output.txt"
RESERVE = ".reserve"  # It holds the disk space for the result while the calculator runs.
FULL_DISK = 1_000_000  # bytes. A call that fails with less than this free has failed for want of space.
SLOW_TO_MAKE = 0.5  # seconds. A calculator that takes longer, as one that loads a network, serves many calls.


@dataclass
class Teacher:
    """`source` is an ASE calculator, a function that makes one, or a name: of `NAMED`, or as FILE.py:NAME."""

    source: Any
    wants_dipoles: bool = False
    wants_free_energy: bool = True
    home: Path = field(default_factory=Path.cwd)  # Names of files are relative to it.
    is_made_at_home: bool = False  # and kept, rather than made in the folder of each call

    def __post_init__(self) -> None:
        self._found: Any = None  # the calculator or the function
        self._kept: Any = None  # It serves from call to call on the main thread, until one fails.

    def __reduce__(self) -> tuple:
        """cloudpickle also sends the lambdas and the classes of the user's script."""
        arguments = self.source, self.wants_dipoles, self.wants_free_energy, self.home, self.is_made_at_home
        return _unpickled, (cloudpickle.dumps(arguments),)

    def examine(self, travels: bool) -> "Traits":
        """Refuse a teacher that cannot be made or, if it `travels` to other processes, be sent there."""
        try:
            self._kept = self._make()
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the calculator {self.source!r} cannot be made: {described(error)}") from error
        if isinstance(self.source, str) and self.source.lower() in NAMED:
            logger.info("The calculator %s is %s.", self.source, NAMED[self.source.lower()].credit)
        began = monotonic()
        try:
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                self._make()
            self.is_made_at_home = monotonic() - began > SLOW_TO_MAKE
        except Exception:  # It names a file by a relative path.
            self.is_made_at_home = True
        try:
            if travels:
                cloudpickle.dumps(self)
        except Exception as error:
            advice = "give a function that makes it"
            raise InputError(
                f"the calculator cannot be sent to another process ({error}); {advice}"
            ) from error
        properties = getattr(self._kept, "implemented_properties", ["stress"])
        return Traits(own_state(self._kept), "stress" in properties, self._fingerprint(self._kept))

    def label(self, atoms: Atoms, folder: Path) -> Atoms:
        """The structure with its results, from a calculation in the folder. Whatever that raises passes."""
        with self._calculator_in(folder) as calculator:
            return labelled(atoms, calculator, self._wanted(atoms), folder)

    def call(self, folder: Path) -> None:
        """In this process. A full disk is no failure of the teacher's, and raises an `InputError`."""
        (atoms,) = read_extxyz(str(folder / STRUCTURE))
        with writing(folder):
            (folder / RESERVE).write_bytes(b" " * (4 * (folder / STRUCTURE).stat().st_size + 8192))
        began = monotonic()
        try:
            label = self.label(atoms, folder)
            label.info["learn_seconds"] = round(monotonic() - began, 3)
        except (Exception, SystemExit) as error:
            refuse_full_disk(folder, error)
            record_failure(folder, described(error), traceback.format_exc())
            return
        finally:
            (folder / RESERVE).unlink(missing_ok=True)
        write_structures(folder / RESULT, [label])

    def call_apart(self, folder: Path, timeout: float | None) -> None:
        """In a new process, which a crash or the `timeout` in seconds ends with all that it has started."""
        command = [sys.executable, "-m", __name__, str(folder)]
        environment = python_environment() | {MARK: str(folder)}
        with writing(folder), (folder / OUTPUT).open("wb") as output:
            process = start_apart(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=self.home,
                env=environment,
            )
        try:
            process.communicate(cloudpickle.dumps(self), timeout)
            cause = f"its process ended with status {process.returncode}"
        except subprocess.TimeoutExpired:
            cause = f"it took over {timeout:g} s"
        finally:
            kill_with_descendants(process)
            kill_programs(folder)
            process.wait()
        if not (folder / RESULT).exists() and not (folder / FAILURE).exists():
            refuse_full_disk(folder, OSError(process.returncode, cause))
            record_failure(folder, cause)

    def _wanted(self, atoms: Atoms) -> list[str]:
        is_wanted = {
            "free_energy": self.wants_free_energy,
            "stress": atoms.pbc.all(),
            "dipole": self.wants_dipoles and not atoms.pbc.any(),
        }
        return [name for name in is_wanted if is_wanted[name]]

    @contextmanager
    def _calculator_in(self, folder: Path) -> Iterator[Any]:
        """Only the main thread changes the working directory and the environment, which all threads share."""
        is_main = threading.current_thread() is threading.main_thread()
        is_shared = _is_calculator(self._resolved())
        calculator = None
        if not is_main:
            calculator = deepcopy(self._found) if is_shared else self._make()
        elif is_shared or self.is_made_at_home:
            calculator, self._kept = self._make() if self._kept is None else self._kept, None
        with ExitStack() as stack:
            if is_main:
                stack.enter_context(chdir(folder))
                stack.enter_context(marking(folder))
            calculator = self._make() if calculator is None else calculator
            is_like_castep = hasattr(calculator, "_directory") and not hasattr(type(calculator), "directory")
            name = "_directory" if is_like_castep else "directory"
            stack.callback(setattr, calculator, name, getattr(calculator, name, "."))
            setattr(calculator, name, str(folder) if is_like_castep else folder)
            yield calculator
        if is_main:
            self._kept = calculator

    def _resolved(self) -> Any:
        if self._found is None:
            self._found = self._named(self.source) if isinstance(self.source, str) else self.source
        return self._found

    def _make(self) -> Any:
        found = self._resolved()
        if not _is_calculator(found) and callable(found):
            found = found()
        if not _is_calculator(found):
            raise InputError(
                f"the calculator must be one of ASE's, or a function that makes one, not {found!r}"
            )
        return found

    def _named(self, name: str) -> Any:
        if name.lower() in NAMED:
            return named_calculator(name.lower())
        place, _, member = name.rpartition(":")
        if not place or not member.isidentifier():
            kinds = f"{', '.join(NAMED)}, FILE.py:NAME or module:NAME"
            raise InputError(f"the calculator must be named as {kinds}, not {name!r}")
        if place.endswith(".py"):
            found = runpy.run_path(str(self.home / place)).get(member)
        else:
            found = getattr(import_module(place), member, None)
        if found is None:
            raise InputError(f"{place}: defines no {member}")
        return found

    def _fingerprint(self, calculator: Any) -> int:
        """Of its class, its settings and its code, as far as these can be seen."""
        plain = str | int | float | tuple | None
        settings = {name: value for name, value in vars(calculator).items() if isinstance(value, plain)}
        parts = [type(calculator).__qualname__, repr(getattr(calculator, "parameters", None)), repr(settings)]
        parts += [
            type(part).__qualname__ for part in getattr(getattr(calculator, "mixer", None), "calcs", ())
        ]
        for code in (type(calculator), self._found):
            with suppress(OSError, TypeError):
                parts.append(inspect.getsource(code))
        if isinstance(self.source, str) and (file := self.home / self.source.rpartition(":")[0]).is_file():
            parts.append(file.read_text("utf-8", "replace"))
        return zlib.crc32("".join(parts).encode(errors="replace"))


@dataclass(frozen=True)
class Traits:
    """What can be told of a teacher before any call."""

    state: dict[str, float]  # its `own_state`
    may_have_stress: bool
    fingerprint: int


def refuse_full_disk(folder: Path, error: BaseException) -> None:
    if (
        getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        or shutil.disk_usage(folder).free < FULL_DISK
    ):
        raise InputError(
            f"{folder}: cannot write there: no space is left; free some, and go on with --resume"
        )


def record_failure(folder: Path, cause: str, details: str = "") -> None:
    with writing(folder / FAILURE):
        (folder / FAILURE).write_text(f"{cause}\n\n{details}", "utf-8", errors="replace")


def _is_calculator(value: object) -> bool:
    return hasattr(value, "get_forces") and not isinstance(value, type)


def described(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _unpickled(arguments: bytes) -> Teacher:
    return Teacher(*cloudpickle.loads(arguments))


if __name__ == "__main__":
    try:
        cloudpickle.load(sys.stdin.buffer).call(Path(sys.argv[1]))
    except InputError:
        sys.exit(errno.ENOSPC)
