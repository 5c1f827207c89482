"""Running the user's C or C++ compiler."""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from symmforce.errors import InputError

SHOWN = 2000  # characters of a compiler's complaint


def link_shared(variable: str, default: str, arguments: Sequence[object], output: Path) -> None:
    """The environment's `variable` may name another compiler, with flags of its own."""
    if sys.platform == "win32":
        raise InputError(
            "export cannot build for Windows; run it on the system that will load the library, or under WSL"
        )
    compiler = shlex.split(os.environ.get(variable) or default)
    command = [*compiler, "-O2", "-shared", "-fPIC", *map(str, arguments), "-o", str(output)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise InputError(
            f"{compiler[0]} cannot be run ({error.strerror}); install it, or name one in ${variable}"
        ) from error
    if done.returncode:
        raise InputError(f"{compiler[0]} has failed:\n{done.stderr[:SHOWN]}")
