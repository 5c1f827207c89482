"""The finished parts of a workflow, kept beside its page so that a stopped run can go on."""

import json
import logging
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from threading import Lock
from typing import Any

from symmforce.errors import InputError
from symmforce.files import FilePath, replacing
from symmforce.results import as_plain

logger = logging.getLogger(__name__)


TEACHER = "teacher"  # The names of the parts that are a teacher's answers begin with this.


class Journal:
    """Without a `path`, it keeps nothing. Several threads may use it."""

    def __init__(self, path: Path | None = None, is_resumed: bool = False) -> None:
        self.path = path
        self.parts: dict[str, Any] = read_json(path) if path and is_resumed and path.exists() else {}
        self._is_new = not is_resumed
        self._lock = Lock()

    def belongs_to(self, **inputs: Any) -> None:
        """Name what the parts depend on. A resumed run that differs in one of these is refused."""
        digests = {name: checksum(value) for name, value in inputs.items()}
        refuse_another(digests, self.parts.get("identity", {}), self.path)
        self.parts["identity"] = self.parts.get("identity", {}) | digests

    def finished(self, name: str) -> Any:
        """Return the part of this name, or None."""
        return self.parts.get(name)

    def remember(self, name: str, work: Callable[[], Any]) -> Any:
        """Return what `work` gives, as JSON holds it. It is done only if no part of this name is finished."""
        if name not in self.parts:
            self.keep(name, work())
        return self.parts[name]

    def keep(self, name: str, part: Any) -> None:
        """Store a part, in place of any earlier one of its name."""
        with self._lock:
            self.parts[name] = as_plain(part)
            self.write()

    def write(self) -> None:
        if not self.path:
            return
        if self._is_new and self.path.exists() and f'"{TEACHER} '.encode() in self.path.read_bytes():
            # A teacher's answers are precious, so those of an earlier run are only moved aside.
            aside = next(path for path in numbered(self.path) if not path.exists())
            logger.info("Moved %s to %s.", self.path, self.path.rename(aside))
        self._is_new = False
        with replacing(self.path) as temporary:
            temporary.write_text(json.dumps(self.parts), "utf-8")


def checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(as_plain(value)).encode())


def refuse_another(identity: Mapping[str, Any], stored: Mapping[str, Any], run: object) -> None:
    """Refuse to go on with other inputs. An earlier release has stored less, and is held to that."""
    for name, value in identity.items():
        if stored.get(name, value) != value:
            advice = "give the same again, or start anew with --overwrite"
            raise InputError(f"{run}: was begun with another {name}; {advice}")


def numbered(path: Path) -> Iterator[Path]:
    """Yield a-2.json, a-3.json and so on, for a.json."""
    return (path.with_stem(f"{path.stem}-{number}") for number in count(2))


def journal_of(page: FilePath) -> Path:
    return Path(page).with_suffix(".journal.json")


def label_of_files(inputs: Iterable[object], journal: Path) -> int:
    """Return a checksum of where the input files lie, as seen from a journal. It tells no path."""
    folder = journal.resolve().parent
    paths = [Path(each).resolve() for each in inputs if isinstance(each, str | os.PathLike)]
    return checksum(
        [os.path.relpath(path, folder) if path.drive == folder.drive else str(path) for path in paths]
    )


def own_page(default: Path, inputs: Sequence[Path], resume: bool) -> Path:
    """Return a command's default page, with a number if files of the same names have taken that one."""
    for page in chain([default], numbered(default)):
        journal = journal_of(page)
        if not journal.exists():
            break
        label = label_of_files(inputs, journal)
        if peek(journal).get("files", label) == label:
            return page
    return default if resume else page


def peek(path: Path | None) -> dict[str, Any]:
    """Return the parts of a journal, or none if it cannot be read."""
    with suppress(InputError):
        return read_json(path) if path else {}
    return {}


def beside(page: FilePath | None, ending: str) -> Path | None:
    return None if page is None else Path(page).with_suffix(f".{ending}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text("utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path}: cannot be read: {error}; start anew with --overwrite") from error
