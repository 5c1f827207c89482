"""Keeping the bulk of a large data set on disk, while its frames stay ordinary objects in ordinary lists."""

import pickle
import tempfile
import weakref
from typing import Any, BinaryIO

from symmforce.errors import InputError


class Spoolable:
    """An object of which some fields may be on disk. They are read when used, and must not be changed."""

    def __getattr__(self, name: str) -> Any:
        """Python calls this only for a field that the object does not hold."""
        spool, offset = self.__dict__.get("_place", (None, 0))
        if spool is None or name not in spool.fields:
            raise AttributeError(name)
        return spool.load(offset)[name]

    def __getstate__(self) -> dict[str, Any]:
        """A copy, perhaps in another process, holds all of its fields."""
        state = dict(self.__dict__)
        spool, offset = state.pop("_place", (None, 0))
        return state | spool.load(offset) if spool else state


class Spool:
    """It lets objects keep the named fields until they fill `max_bytes` bytes, and takes those of the rest.

    Its file has no name and ends with the process, so nothing can be left behind or go stale.
    """

    def __init__(self, fields: tuple[str, ...], max_bytes: float) -> None:
        self.fields = fields
        self._bytes_left = max_bytes
        self._file: BinaryIO | None = None
        self._end = 0
        self._latest: tuple[int, dict[str, Any]] = -1, {}

    def add(self, item: Spoolable, size: int) -> None:
        """`size` is about the bytes that the item's fields take."""
        self._bytes_left -= size
        if self._bytes_left >= 0:
            return
        content = pickle.dumps(
            {name: item.__dict__.pop(name) for name in self.fields}, pickle.HIGHEST_PROTOCOL
        )
        item.__dict__["_place"] = self, self._end
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.raw.close)  # type: ignore[attr-defined]
            self._file.seek(self._end)
            self._end += self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"{tempfile.gettempdir()}: cannot hold the data there: {error.strerror}; "
                "set TMPDIR to a folder with 1 kB of room for each atom"
            ) from error

    def load(self, offset: int) -> dict[str, Any]:
        assert self._file is not None
        if offset != self._latest[0]:
            self._file.seek(offset)
            self._latest = offset, pickle.load(self._file)
        return self._latest[1]
