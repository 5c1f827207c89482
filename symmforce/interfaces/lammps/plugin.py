"""The pair style's two files, and the plugin that is built from them."""

import sys
from pathlib import Path

from symmforce.errors import InputError
from symmforce.files import FilePath, replacing
from symmforce.interfaces.library.compiler import link_shared
from symmforce.interfaces.library.export import HEADER

NAMES = "pair_symmforce.cpp", "pair_symmforce.h"
HEADER_FOLDERS = ".", "src", "include/lammps"  # within a checkout or an installation of LAMMPS


def sources() -> dict[str, str]:
    """By name. The model's C interface is pasted in, so that LAMMPS's src/ needs no third file."""
    texts = {name: Path(__file__).with_name(name).read_text("utf-8") for name in NAMES}
    return {
        name: text.replace('#include "symmforce.h"\n', HEADER.read_text("utf-8"))
        for name, text in texts.items()
    }


def headers_in(folder: Path) -> Path:
    for name in HEADER_FOLDERS:
        if (folder / name / "pair.h").is_file():
            return folder / name
    raise InputError(
        f"{folder}: holds no pair.h; give the folder src of the LAMMPS that will load the plugin"
    )


def build_plugin(headers: Path, output: FilePath) -> None:
    flags = ["-std=c++17", "-DSYMMFORCE_PLUGIN", "-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX"]
    if sys.platform == "darwin":  # LAMMPS's own symbols are found only as it loads the plugin.
        flags += ["-undefined", "dynamic_lookup"]
    folders = ["-I", headers.absolute(), "-I", HEADER.parent]
    with replacing(output) as temporary:
        link_shared("MPICXX", "mpicxx", [Path(__file__).with_name(NAMES[0]), *flags, *folders], temporary)
