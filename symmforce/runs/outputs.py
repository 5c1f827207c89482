"""Claiming a command's outputs before any work, so that nothing a user made is lost."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from symmforce.errors import InputError
from symmforce.files import FilePath, writing


@contextmanager
def claim(
    outputs: Sequence[FilePath | None],
    inputs: Iterable[object],
    overwrite: bool,
    resume: bool = False,
    resumes_from: Sequence[Path] = (),
) -> Iterator[bool]:
    """Lock the outputs while the block lasts, and yield whether there is a run to resume.

    Outputs that are inputs too, cannot be written or exist already are refused. With `resume`, a run goes on
    if any file of `resumes_from` exists, and otherwise it starts anew. An output of None is passed over.
    """
    paths = [path for path in outputs if path is not None]
    if resume and not paths:
        raise InputError("resume needs the output of the run to go on with")
    targets = {Path(path).resolve() for path in paths}
    for name in inputs:
        if isinstance(name, str | os.PathLike) and Path(name).resolve() in targets:
            raise InputError(f"{name}: is an input, and cannot be an output too")
    with ExitStack() as locks:
        for path in paths:
            locks.enter_context(_locked(path))
        can_resume = any(path.exists() for path in resumes_from)
        is_resumed = resume and can_resume
        for path in paths:
            if Path(path).exists() and not (overwrite or is_resumed):
                advice = "go on with --resume" if can_resume else "choose another name"
                raise InputError(f"{path}: exists already; {advice}, or replace it with --overwrite")
        yield is_resumed


@contextmanager
def _locked(path: FilePath) -> Iterator[None]:
    """The lock is the operating system's, so a file that a killed run left behind blocks nothing."""
    with writing(path):
        target = Path(path).resolve()
        if target.exists() and not target.is_file():
            raise InputError(f"{path}: cannot write there: it is not a regular file")
        tempfile.TemporaryFile(dir=target.parent).close()
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"{path}: another run is writing there; wait for it, or choose another name"
        ) from None
    except (NotImplementedError, OSError):
        pass  # Some cluster file systems have no locks. Runs must still work there.
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
