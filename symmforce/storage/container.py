"""The file of a model or a checkpoint: safetensors with a versioned JSON description, and no pickle."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from symmforce import __version__
from symmforce.errors import InputError
from symmforce.files import FilePath, replacing
from symmforce.storage.migrations import FORMAT_VERSION, Contents, migrate

KEY = "symmforce"  # of the description in the safetensors metadata


def serialize(kind: str, tensors: Mapping[str, Tensor], description: Mapping[str, Any]) -> bytes:
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    header = {**description, "kind": kind, "format_version": FORMAT_VERSION, "written_by": __version__}
    header["crc32"] = _checksum(tensors, header)
    return save(tensors, {KEY: json.dumps(header)})


def write(path: FilePath, kind: str, tensors: Mapping[str, Tensor], description: Mapping[str, Any]) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(serialize(kind, tensors, description))


def read(path: FilePath, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the description, as the present format version has them.

    safetensors itself refuses a header that claims more than the file holds.
    """
    if not Path(path).is_file():
        raise InputError(f"{path}: there is no such file")
    try:
        with safe_open(path, "pt") as file:
            description = _description(path, kind, file.metadata() or {})
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (no dict)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path}: is damaged, or is no SymmForce {kind} ({error})") from error
    if description.get("crc32") != _checksum(tensors, description):
        raise InputError(f"{path}: is damaged: it does not match its checksum")
    try:
        migrate(Contents(tensors, description))
    except (KeyError, TypeError) as error:
        raise InputError(f"{path}: is damaged: its description lacks or garbles {error}") from error
    return tensors, description


def _description(path: FilePath, kind: str, metadata: dict[str, str]) -> dict[str, Any]:
    try:
        description = json.loads(metadata[KEY])
        version, found = description["format_version"], description["kind"]
        newer = version > FORMAT_VERSION
        if version < 1:
            raise ValueError(version)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: is damaged, or is no SymmForce {kind}: it has no description") from error
    if newer:
        raise InputError(
            f"{path}: has the newer format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade SymmForce"
        )
    if found != kind:
        raise InputError(f"{path}: is a {found}, not a {kind}")
    return description


def _checksum(tensors: Mapping[str, Tensor], description: Mapping[str, Any]) -> int:
    checksum = zlib.crc32(json.dumps({**description, "crc32": None}, sort_keys=True).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
