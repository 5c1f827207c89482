"""Where the user's calculator comes from, and how it is made for each call."""

import inspect
import logging
import runpy
import tempfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field, fields
from importlib import import_module
from pathlib import Path
from time import monotonic
from typing import Any

import cloudpickle
from ase import Atoms

from symmforce.errors import InputError
from symmforce.teachers.calculation import labelled
from symmforce.teachers.codes.code import Code
from symmforce.teachers.codes.template import Template
from symmforce.teachers.named import NAMED, named_calculator, template_calculator
from symmforce.teachers.processes import marking
from symmforce.teachers.states import own_state

logger = logging.getLogger(__name__)

# A calculator that takes more seconds than this to make, as one that loads a network does, serves many calls.
SLOW_TO_MAKE = 0.5


@dataclass
class CalculatorSource:
    """`given` is an ASE calculator, a function that makes one, or text: one of `NAMED`, FILE.py:NAME, or the
    path of a DFT code's input.
    """

    given: Any
    wants_dipoles: bool = False
    wants_free_energy: bool = True
    reuses_calculator: bool = False  # Otherwise one is made in the folder of each call.
    home: Path = field(default_factory=Path.cwd)  # Names of files are relative to it.
    settings: dict[str, Any] = field(default_factory=dict)  # The function that makes it takes these.
    command: str | None = None  # It starts the program of an input file.

    def __post_init__(self) -> None:
        if isinstance(self.given, Path):
            self.given = str(self.given)
        self._traits: Traits | None = None
        self._found: Any = None  # the calculator or the function
        self._kept: Any = None  # It serves from call to call on the main thread, until one fails.

    def __reduce__(self) -> tuple:
        """cloudpickle also sends the lambdas and the classes of the user's script."""
        arguments = [getattr(self, entry.name) for entry in fields(self)]
        return _unpickled, (cloudpickle.dumps(arguments),)

    def examine(self) -> "Traits":
        """Make the calculator once, or refuse it."""
        self._traits = self._traits or self._new_traits()
        return self._traits

    def _new_traits(self) -> "Traits":
        try:
            self._kept = self._make()
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the calculator {self.given!r} cannot be made: {described(error)}") from error
        code = self._kept if isinstance(self._kept, Code) else None
        if self.command and not isinstance(code, Template):
            raise InputError("command is for a calculator that is an input file of pw.x, VASP or CP2K")
        if isinstance(self.given, str) and self.given.lower() in NAMED:
            logger.info("The calculator %s is %s.", self.given, NAMED[self.given.lower()].credit)
        began = monotonic()
        try:
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                self._make()
            self.reuses_calculator |= monotonic() - began > SLOW_TO_MAKE
        except Exception:  # It names a file by a relative path.
            self.reuses_calculator = True
        properties = getattr(self._kept, "implemented_properties", ["stress"])
        return Traits(own_state(self._kept), "stress" in properties, self._fingerprint(self._kept), code)

    def label(self, atoms: Atoms, folder: Path) -> Atoms:
        """Return the structure with its results, from a calculation in the folder. Exceptions pass."""
        with self._calculator_in(folder) as calculator:
            return labelled(atoms, calculator, self._wanted(atoms), folder)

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
        elif is_shared or self.reuses_calculator:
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
            self._found = self._named(self.given) if isinstance(self.given, str) else self.given
        return self._found

    def _make(self) -> Any:
        found = self._resolved()
        if not _is_calculator(found) and callable(found):
            found = found(**self.settings)
        elif self.settings:
            raise InputError("set needs a calculator that is named, or a function that makes one")
        if not _is_calculator(found):
            raise InputError(
                f"the calculator must be one of ASE's, or a function that makes one, not {found!r}"
            )
        return found

    def _named(self, name: str) -> Any:
        if name.lower() in NAMED:
            return named_calculator(name.lower())
        if (self.home / name).is_file():
            return template_calculator(self.home / name, self.command)
        place, _, member = name.rpartition(":")
        if not place or not member.isidentifier():
            kinds = f"{', '.join(NAMED)}, FILE.py:NAME, module:NAME or a DFT code's input file"
            raise InputError(f"the calculator must be named as {kinds}, not {name!r}")
        if place.endswith(".py"):
            found = runpy.run_path(str(self.home / place)).get(member)
        else:
            found = getattr(import_module(place), member, None)
        if found is None:
            raise InputError(f"{place}: defines no {member}")
        return found

    def _fingerprint(self, calculator: Any) -> int:
        """Return a checksum of its class, its settings and its code, as far as these can be seen."""
        plain = str | int | float | tuple | None
        settings = {name: value for name, value in vars(calculator).items() if isinstance(value, plain)}
        parts = [type(calculator).__qualname__, repr(getattr(calculator, "parameters", None)), repr(settings)]
        parts += [
            type(part).__qualname__ for part in getattr(getattr(calculator, "mixer", None), "calcs", ())
        ]
        parts += [repr(self.settings)] if self.settings else []
        for code in () if isinstance(calculator, Code) else (type(calculator), self._found):
            with suppress(OSError, TypeError):
                parts.append(inspect.getsource(code))
        if isinstance(self.given, str) and (file := self.home / self.given.rpartition(":")[0]).is_file():
            parts.append(file.read_text("utf-8", "replace"))
        return zlib.crc32("".join(parts).encode(errors="replace"))


@dataclass(frozen=True)
class Traits:
    """These can be told of a calculator before any call."""

    state: dict[str, float]  # its `own_state`
    may_have_stress: bool
    fingerprint: int
    code: Code | None  # the calculator, if it is a DFT code whose k-points we choose


def _is_calculator(value: object) -> bool:
    return hasattr(value, "get_forces") and not isinstance(value, type)


def described(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _unpickled(arguments: bytes) -> CalculatorSource:
    return CalculatorSource(*cloudpickle.loads(arguments))
