import json
import struct

import pytest
import torch
from helpers import random_model
from safetensors import safe_open
from safetensors.torch import save_file

import symmforce
from symmforce import InputError, storage
from symmforce.storage import FORMAT_VERSION


@pytest.fixture
def path(tmp_path):
    random_model().save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def description_of(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["symmforce"])


def redescribe(path, change):
    """Change the description, with a checksum to match."""
    tensors, description = storage.read(path, "model")
    change(description)
    storage.write(path, "model", tensors, description)


def test_a_model_comes_back_whole_with_its_description(trained, tmp_path):
    trained.save(tmp_path / "a.safetensors")
    loaded, description = (
        symmforce.load(tmp_path / "a.safetensors"),
        description_of(tmp_path / "a.safetensors"),
    )
    assert isinstance(loaded, torch.nn.Module)
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), rtol=0, atol=0)
    assert (description["format_version"], description["elements"]) == (FORMAT_VERSION, ["Cu", "Au"])
    assert description["units"] == {"energy": "eV", "length": "Angstrom"}
    assert description["options"]["preset"] == "fast"
    assert description["errors"] == trained.metadata["errors"] == loaded.metadata["errors"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.pop("elements"), "damaged"),
        (lambda d: d.update(elements=["H", "H", "Qq"]), "damaged"),
        (lambda d: d["architecture"].update(hidden=10**12), "hidden must be"),
        (lambda d: d["architecture"].update(hidden=8), "do not fit"),
        (lambda d: d["architecture"].update(cutoff=None), "damaged"),
        (
            lambda d: d["architecture"].update(hidden=1024, channels=256, shifts=32, element_rank=32),
            "past the limit",
        ),
    ],
)
def test_a_wrong_description_is_refused(path, change, message):
    redescribe(path, change)
    with pytest.raises(InputError, match=f"model.safetensors: .*{message}"):
        symmforce.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": FORMAT_VERSION + 1}, "newer format version"),
        ({"kind": "checkpoint"}, "is a checkpoint, not a model"),
        ({"elements": ["H", "Ag", "Au"]}, "does not match its checksum"),
    ],
)
def test_a_newer_an_edited_or_another_kind_of_file_is_refused(path, change, message):
    tensors = storage.read(path, "model")[0]
    save_file(tensors, path, {"symmforce": json.dumps(description_of(path) | change)})
    with pytest.raises(InputError, match=f"model.safetensors: .*{message}"):
        symmforce.load(path)


def terabyte_header(_):
    header = json.dumps({"x": {"dtype": "F32", "shape": [10**12], "data_offsets": [0, 4 * 10**12]}}).encode()
    return struct.pack("<Q", len(header)) + header


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: data[:-9] + b"\1" + data[-8:],
        lambda data: b"text" * 99,
        terabyte_header,
    ],
    ids=["empty", "cut off", "one byte changed", "another kind of file", "terabytes"],
)
def test_a_damaged_file_is_refused(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"model\.safetensors: is damaged"):
        symmforce.load(path)


def test_a_nan_model_is_never_saved(path):
    model, before = random_model(), path.read_bytes()
    model.mlp.first.data[0, 0, 0] = torch.nan
    with pytest.raises(InputError, match="NaN"):
        model.save(path)
    assert path.read_bytes() == before


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(InputError, match="No space left"):
        random_model(seed=1).save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
