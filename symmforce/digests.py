"""Digests of the package's own code, by which a cache knows that it is out of date."""

import hashlib
import re
import sys
from functools import cache
from pathlib import Path

IMPORT = re.compile(r"^from (symmforce[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def source_digest(*modules: str) -> str:
    """A digest of these imported modules, and of all of the package that they import in turn."""
    sources: dict[str, str] = {}
    pending = list(modules)
    while pending:
        if (name := pending.pop()) not in sources:
            sources[name] = _source_of(name)
            pending += _imports_in(sources[name])
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()


@cache
def _source_of(module: str) -> str:
    return Path(str(sys.modules[module].__file__)).read_text(encoding="utf-8")


def _imports_in(source: str) -> list[str]:
    """The modules that stand after `from`, and those of the names after `import` that are modules."""
    found = []
    for package, names in IMPORT.findall(source):
        found += [package, *(f"{package}.{name}" for name in re.findall(r"\w+", names))]
    return [name for name in found if name in sys.modules]
