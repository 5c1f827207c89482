"""Writing files so that nothing a user made is lost or half overwritten."""

import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from symmforce.errors import InputError

FilePath = str | os.PathLike[str]


def check_output(path: FilePath, overwrite: bool) -> None:
    """Refuse, before any long work, an output that cannot or must not be written."""
    try:
        target = Path(path).resolve()
        if target.exists() and not target.is_file():
            raise InputError(f"{path}: cannot write there: it is not a regular file")
        if target.exists() and not overwrite:
            raise InputError(f"{path}: exists already; choose another name, or replace it with --overwrite")
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise InputError(f"{path}: cannot write there: {error.strerror}") from error


@contextmanager
def locked(*paths: FilePath | None) -> Iterator[None]:
    """Refuse a second run on any of these outputs for as long as the block lasts. None locks nothing."""
    with ExitStack() as locks:
        for path in filter(None, paths):
            locks.enter_context(_locked(path))
        yield


@contextmanager
def _locked(path: FilePath) -> Iterator[None]:
    """The lock is the operating system's, so a file that a killed run left behind blocks nothing."""
    check_output(path, overwrite=True)
    target = Path(path).resolve()
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        message = f"{path}: another run is writing there; wait for it, or choose another name"
        raise InputError(message) from None
    except (NotImplementedError, OSError):
        pass  # Some cluster file systems have no locks. Runs must still work there.
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


@contextmanager
def claimed(path: FilePath | None, overwrite: bool) -> Iterator[None]:
    """`locked` and `check_output`, for a job that writes one file or, with None, nothing."""
    with locked(path):
        if path is not None:
            check_output(path, overwrite)
        yield


def refuse_inputs(outputs: Iterable[FilePath], inputs: Iterable[object]) -> None:
    """Refuse to write over any of the inputs that is a file's name."""
    targets = {Path(output).resolve() for output in outputs}
    for name in inputs:
        if isinstance(name, str | os.PathLike) and Path(name).resolve() in targets:
            raise InputError(f"{name}: is an input, and cannot be an output too")


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Yield a temporary path with the same ending, which becomes `path` in one step if the block succeeds."""
    target = Path(path).resolve()
    temporary = target.with_name(f".{secrets.token_hex(4)}.{target.name}")
    try:
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(target)
    except OSError as error:
        raise InputError(f"{path}: cannot write there: {error.strerror}") from error
    finally:
        temporary.unlink(missing_ok=True)


def cache_folder() -> Path:
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    return Path(chosen) / "symmforce" if chosen else user_cache_path("symmforce")


def is_safetensors(path: FilePath) -> bool:
    """Whether a file is meant to be a model or a checkpoint: by its name, or by the way that it begins."""
    if Path(path).suffix in (".safetensors", ".checkpoint"):
        return True
    try:
        with Path(path).open("rb") as file:
            return file.read(10)[4:] == b'\0\0\0\0{"'
    except OSError:
        return False
