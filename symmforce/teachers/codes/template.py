"""A program that runs on a user's own input file, into which each structure is put."""

import re
import shutil
import subprocess
from abc import abstractmethod
from pathlib import Path
from typing import Any

from ase import Atoms

from symmforce.data.formats import read_structures
from symmforce.data.formats.text import read_text
from symmforce.errors import InputError
from symmforce.teachers.codes.code import Code, Job

ENDED = "ended"  # A queued job leaves this file in its folder, however its program has fared.
MESSAGES = "messages.txt"  # This file gets what the program prints, other than its output.
HIGHER_CUTOFFS = 1.3, 1.7, 2.2  # A template's cutoff is compared with these multiples of it.


class Template(Code):
    """`command` starts the program, and is given without the names of its files."""

    program: str  # the command by default
    arguments: str  # They follow the command.
    output: str
    last_words: str  # of an output that is complete

    def __init__(self, path: Path, command: str | None = None, **settings: Any) -> None:
        if unknown := sorted(settings.keys() - {"kspacing", "cutoff"}):
            raise InputError(
                f"{path}: only kspacing and cutoff can be set; put {unknown[0]} in the file itself"
            )
        if command and re.search(r"[<>]|\s-i(n|np|nput)?\s", command):
            raise InputError(f"give the command without its files, as in 'mpirun -np 4 {self.program}'")
        super().__init__(**settings)
        self.path = path.absolute()
        self.text = read_text(str(path))
        self.commands = [command or self.program]  # In a list, it is no part of the teacher's fingerprint.
        self.parse()
        self.cutoffs = tuple(self.usual_cutoff * factor for factor in (1, *HIGHER_CUTOFFS))

    @abstractmethod
    def parse(self) -> None:
        """Take the template apart, set `usual_cutoff` to its own, and refuse what cannot be kept."""

    @abstractmethod
    def inputs(self, job: Job) -> dict[str, str]:
        """Return the text of each input file."""

    def results_of(self, job: Job, found: Atoms, output: str) -> dict[str, Any]:
        """Return the labels that were `found` in the output, in the order and the axes of the job."""
        names = found.info.keys() & {"energy", "free_energy", "stress"}
        return {"forces": found.arrays["forces"], **{name: found.info[name] for name in names}}

    @property
    def command_line(self) -> str:
        return f"{self.commands[0]} {self.arguments}"

    def refuse_unfit(self, atoms: Atoms) -> None:
        super().refuse_unfit(atoms)
        self.inputs(self.job_for(atoms, Path()))

    def refuse_missing_program(self) -> None:
        if self.commands[0] == self.program and not shutil.which(self.program):
            raise InputError(f"{self.program} is not on the PATH; say how to run it with --command")

    def write(self, job: Job) -> None:
        for name, text in self.inputs(job).items():
            (job.folder / name).write_text(text, "utf-8")

    def has_ended(self, folder: Path) -> bool:
        output = folder / self.output
        return (folder / ENDED).exists() or (output.exists() and self.last_words in read_text(str(output)))

    def compute(self, job: Job) -> dict[str, Any]:
        if not self.has_ended(job.folder):
            self.write(job)
            with (job.folder / MESSAGES).open("wb") as messages:
                streams: dict[str, Any] = {
                    "stdin": subprocess.DEVNULL,
                    "stdout": messages,
                    "stderr": messages,
                }
                subprocess.run(self.command_line, shell=True, cwd=job.folder, check=False, **streams)
        output = job.folder / self.output
        try:
            found = read_structures(output)[-1]
        except InputError as error:
            raise RuntimeError(f"{self.program} gave no result: {self._cause(job.folder) or error}") from None
        if "forces" not in found.arrays or len(found) != len(job.atoms):
            raise RuntimeError(f"{self.program} gave no forces: {self._cause(job.folder)}")
        return self.results_of(job, found, read_text(str(output)))

    def refusal(self, cause: str) -> InputError:
        return InputError(f"{self.path}: {cause}")

    def located(self, name: str) -> Path:
        """Return a file that the template names, as seen from any folder."""
        return self.path.parent / Path(name).expanduser()

    def _cause(self, folder: Path) -> str:
        """Return the lines in which the program or the shell has named an error."""
        files = (folder / name for name in (self.output, MESSAGES))
        text = "\n".join(file.read_text("utf-8", "replace") for file in files if file.exists())
        found = re.search(r"(?i).*(error in|error:|not found|abort|not achieved|not converged).*\n?.*", text)
        return " ".join(found[0].split()) if found else ""


def last_number(pattern: str, text: str) -> float | None:
    """Return the number that follows the pattern's last match."""
    found = re.findall(pattern + r"\s*(-?\d+\.\d+)", text)
    return float(found[-1]) if found else None
