"""The finished parts of a workflow, kept beside its page so that a stopped run can go on."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Any

from symmforce.errors import InputError
from symmforce.files import FilePath, replacing
from symmforce.results import as_plain
from symmforce.runs.outputs import claim


class Journal:
    """Without a `path`, it keeps nothing. Several threads may use it."""

    def __init__(self, path: Path | None = None, is_resumed: bool = False) -> None:
        self._path, self._lock = path, Lock()
        self._parts: dict[str, Any] = _read(path) if path and is_resumed else {}

    def belongs_to(self, **identity: Any) -> None:
        """Name all that the parts depend on. A resumed run that differs in one of these is refused.

        An earlier release may have named less, and its journal is held to what it did name.
        """
        digests = {name: zlib.crc32(json.dumps(as_plain(value)).encode()) for name, value in identity.items()}
        stored = self._parts.setdefault("identity", digests)
        for name, digest in digests.items():
            if stored.setdefault(name, digest) != digest:
                raise InputError(f"{self._path}: was begun with another {name}; start anew with --overwrite")

    def finished(self, name: str) -> Any:
        """Return the part of this name, or None."""
        return self._parts.get(name)

    def remember(self, name: str, work: Callable[[], Any]) -> Any:
        """What `work` gives, as JSON holds it. It is done only if no part of this name is finished."""
        if name not in self._parts:
            self.keep(name, work())
        return self._parts[name]

    def keep(self, name: str, part: Any) -> None:
        """Store a part, in place of any earlier one of its name."""
        with self._lock:
            self._parts[name] = as_plain(part)
            if self._path:
                with replacing(self._path) as temporary:
                    temporary.write_text(json.dumps(self._parts), "utf-8")


@contextmanager
def journal_beside(
    page: FilePath | None, inputs: Iterable[object], overwrite: bool, resume: bool, *others: Path | None
) -> Iterator[Journal]:
    """Claim a page, its journal and any other outputs."""
    path = beside(page, "journal.json")
    with claim([path, page, *others], inputs, overwrite, resume, [path] if path else []) as is_resumed:
        yield Journal(path, is_resumed)


def beside(page: FilePath | None, ending: str) -> Path | None:
    return None if page is None else Path(page).with_suffix(f".{ending}")


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text("utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path}: cannot be read: {error}; start anew with --overwrite") from error
