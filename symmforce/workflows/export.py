"""`export`: a model as a shared library, and the pair style with which LAMMPS loads it."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from symmforce.backends.weights import is_fused
from symmforce.errors import InputError
from symmforce.files import FilePath, replacing
from symmforce.interfaces.lammps import plugin
from symmforce.interfaces.lammps.script import input_lines, library_of_twin
from symmforce.interfaces.library.export import HEADER, write_library
from symmforce.options.compute import ExportOptions
from symmforce.options.declaring import choose, refuse_unknown, without_none
from symmforce.potential import load
from symmforce.runs.outputs import claim
from symmforce.storage.pickled import is_pickled_export, unpack
from symmforce.training.twin_file import Twin


def export(
    model: FilePath, output: FilePath, overwrite: bool = False, twin: FilePath | None = None, **options: Any
) -> str:
    """Write the library with its C header beside it, and return the lines of LAMMPS's input that use it.

    `model` may also be an earlier release's export for `pair_style mliap unified`. With the `twin` that
    `md` has written beside a trajectory, the lines are for `run_style respa`.
    """
    refuse_unknown(options, [ExportOptions])
    if is_pickled_export(model):
        content, earlier_dtype = unpack(model)
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, Path(model).name)).write_bytes(content)
            potential = load(file)
        options = {"dtype": earlier_dtype} | without_none(options)
    else:
        potential = load(model)
    dtype = choose(ExportOptions, options).dtype
    small = Twin.load(twin) if twin else None
    if small and small.trial.model_digest != potential.digest():
        raise InputError(f"{twin}: is the twin of another model than {model}")
    lines = input_lines(potential, output, small)
    if not is_fused(potential):
        raise InputError(f"{model}: has a stage that the kernels do not compute")
    texts = _not_yet_written({Path(output).with_name(HEADER.name): HEADER.read_text("utf-8")})
    with claim([output, library_of_twin(output) if small else None, *texts], [model, twin], overwrite):
        write_library(potential, output, dtype)
        if small:
            write_library(small.model, library_of_twin(output), dtype)
        _write(texts)
    return lines


def export_plugin(output: FilePath, lammps_source: FilePath | None, overwrite: bool = False) -> list[Path]:
    """Write the pair style's two files beside the `output` and, given LAMMPS's headers, build it."""
    headers = None if lammps_source is None else plugin.headers_in(Path(lammps_source))
    sources = {Path(output).with_name(name): text for name, text in plugin.sources().items()}
    texts = _not_yet_written(sources)
    built = [Path(output)] if headers else []
    with claim([*built, *texts], [], overwrite):
        if headers:
            plugin.build_plugin(headers, output)
        _write(texts)
    return [*built, *sources]


def _not_yet_written(texts: Mapping[Path, str]) -> dict[Path, str]:
    """An earlier export may have left the very same files."""
    return {
        path: text for path, text in texts.items() if not path.is_file() or path.read_bytes() != text.encode()
    }


def _write(texts: Mapping[Path, str]) -> None:
    for path, text in texts.items():
        with replacing(path) as temporary:
            temporary.write_bytes(text.encode())
