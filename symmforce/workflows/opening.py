"""Every long command begins here: it checks its options, claims its outputs, and digests its inputs."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.compute import Compute
from symmforce.data.electrons import declared_state
from symmforce.data.formats.ase_io import detached
from symmforce.data.reading import structures_of
from symmforce.files import FilePath
from symmforce.inference.evaluator import Evaluator
from symmforce.options.declaring import Group, choose, refuse_unknown, without_none
from symmforce.options.learning import TeacherOptions
from symmforce.options.reading import ReadOptions
from symmforce.potential import Potential, as_potential
from symmforce.runs.journal import Journal, journal_of, label_of_files, peek
from symmforce.runs.outputs import claim
from symmforce.runs.resuming import Values, fixed_options, resumed_options
from symmforce.teachers.query import digest_of
from symmforce.teachers.source import CalculatorSource
from symmforce.teachers.states import agreed_state, heeded_state, in_state
from symmforce.teachers.teacher import Teacher

TELLING_COLUMNS = "masses", "momenta", "initial_magmoms", "initial_charges", "move_mask"


@dataclass(frozen=True)
class Files:
    """These are what a run writes. It can be resumed if its journal or a file of `resumes_from` exists."""

    outputs: Sequence[FilePath | None]
    journal: Path | None = None
    resumes_from: Sequence[Path] = ()
    stored_options: Callable[[], Values] | None = None  # Without them, the journal holds the fixed ones.

    @classmethod
    def with_page(cls, page: FilePath | None, *others: Path | None) -> "Files":
        """A finished run's journal blocks no other run, once the user has taken its page away."""
        journal = None if page is None else journal_of(page)
        return cls([None if peek(journal).get("finished") else journal, page, *others], journal)


@dataclass(frozen=True)
class Inputs:
    model: Potential | FilePath | None = None
    structures: Sequence[Atoms | FilePath] = ()  # Each gives its last frame.
    # If this holds for the frames of a single file, it gives them all.
    takes_all: Callable[[Sequence[Atoms]], bool] | None = None
    others: Sequence[object] = ()  # The command loads these, and names them to `Journal.belongs_to`.


@dataclass(frozen=True)
class Run:
    options: dict[str, Any]  # the given ones, over any that a resumed run has stored
    is_resumed: bool
    journal: Journal
    model: Any  # a `Potential`, if the inputs have one
    structures: list[tuple[str, Atoms]]  # each after what messages call it
    until_the_end: ExitStack

    def choose(self, group: type[Group]) -> Group:
        return choose(group, self.options)

    def precise_evaluator(self, structures: Sequence[tuple[str, Atoms]]) -> Evaluator:
        """Return one in float64 by default, and refuse structures that the model cannot take."""
        self.model.check_states(structures)
        evaluator = Evaluator(self.model, Compute.choose(**self.options).precise(self.options.get("dtype")))
        for location, atoms in structures:
            evaluator.prepare(atoms, location)
        return evaluator

    def teacher(self, calculator: Any, structure: tuple[str, Atoms]) -> Teacher:
        """Return one that computes the charge and the spin of this structure, or refuse the calculator."""
        options = self.choose(TeacherOptions)
        source = CalculatorSource(calculator, settings=options.set or {}, command=options.command)
        teacher = self.until_the_end.enter_context(Teacher(source, timeout=options.timeout))
        location, atoms = structure
        own, code = teacher.traits.state, teacher.traits.code
        state = agreed_state(atoms, own, location)
        if code:
            code.refuse_missing_program()
            code.refuse_unfit(in_state(atoms, state))
            # The teacher goes on with the k-points and the cutoff that it gave the model's labels with.
            learned = self.model.metadata.get("learning", {})
            if learned.get("teacher") == teacher.traits.fingerprint:
                teacher.resolution = dict(learned.get("resolution", {}))
                if converged := teacher.resolution.get("closing_kspacing"):
                    teacher.resolution["kspacing"] = converged
        else:
            heeded_state(atoms, declared_state(atoms), own, partial(teacher.label, journal=self.journal))
        return teacher

    def finish_with_page(self, page: FilePath, sections: Iterable[str], title: str | None = None) -> None:
        from symmforce.report.html import write_page  # It brings matplotlib, which is slow to import.

        write_page(page, title or Path(page).stem, sections)
        self.journal.keep("finished", True)


@contextmanager
def open_run(
    groups: Sequence[Any], options: Values, inputs: Inputs, files: Files, resume: bool, overwrite: bool
) -> Iterator[Run]:
    """Hold the outputs while the block lasts. A resumed run with other inputs or fixed options is refused."""
    refuse_unknown(options, groups)
    sources = [inputs.model, *inputs.structures, *inputs.others]
    resumes_from = files.resumes_from or ([files.journal] if files.journal else [])
    with claim(files.outputs, sources, overwrite, resume, resumes_from) as is_resumed, ExitStack() as stack:
        given = without_none(options)
        if is_resumed and files.stored_options and (stored := files.stored_options()):
            given = resumed_options(options, stored, groups, files.outputs[0])
        found = [structures_of(source, choose(ReadOptions, given)) for source in inputs.structures]
        is_whole = len(found) == 1 and inputs.takes_all and inputs.takes_all([each for _, each in found[0]])
        chosen = found[0] if is_whole else [frames[-1] for frames in found]
        structures = [(location, detached(atoms)) for location, atoms in chosen]
        model = None if inputs.model is None else as_potential(inputs.model)

        journal = Journal(files.journal, is_resumed)
        starts = [identity_of(atoms) for _, atoms in structures]
        journal.belongs_to(structure=starts, model=model and model.digest())
        if files.journal and not files.stored_options:
            journal.belongs_to(**fixed_options(given, groups))
            journal.parts["files"] = label_of_files(inputs.structures, files.journal)
        yield Run(given, is_resumed, journal, model, structures, stack)


def identity_of(atoms: Atoms) -> int:
    """Return a checksum of all in a structure that a result can depend on."""
    checksum = zlib.crc32(digest_of(atoms).encode())
    for name in TELLING_COLUMNS:
        if name in atoms.arrays and atoms.arrays[name].dtype.kind in "fib":
            rounded = np.round(atoms.arrays[name].astype(float), 4) + 0.0
            checksum = zlib.crc32(name.encode() + rounded.tobytes(), checksum)
    return checksum
