"""Writing files so that nothing a user made is lost or half overwritten."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from symmforce.errors import InputError

FilePath = str | os.PathLike[str]


@contextmanager
def writing(path: FilePath | None) -> Iterator[None]:
    """Turn the system's refusal to write, as on a full disk, into a message that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot write there: {error.strerror}") from error


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Yield a temporary path with the same ending, which becomes `path` in one step if the block succeeds."""
    target = Path(path).resolve()
    temporary = target.with_name(f".{secrets.token_hex(4)}.{target.name}")
    try:
        with writing(path):
            yield temporary
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
            temporary.replace(target)
    finally:
        with suppress(OSError):
            temporary.unlink()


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
