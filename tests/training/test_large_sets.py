"""A set that outgrows its max_bytes in memory goes to disk, and trains as it did."""

import pickle
import tracemalloc
from unittest.mock import Mock

import ase.io
import numpy as np
import pytest
import torch
from helpers import alloy_frames

import symmforce
from symmforce.data.reading import load_frames
from symmforce.training import dataset, finish


@pytest.fixture
def file(tmp_path):
    ase.io.write(tmp_path / "data.xyz", alloy_frames(12))
    return tmp_path / "data.xyz"


def test_the_model_is_the_same_to_the_bit(file, tmp_path, monkeypatch):
    options = {"epochs": 3, "preset": "fast", "threads": 1}
    in_memory = symmforce.train(file, **options)
    monkeypatch.setattr(dataset, "FRAME_BYTES", 10_000)
    monkeypatch.setattr(dataset, "EDGE_BYTES", 50_000)
    monkeypatch.setattr(finish, "MAX_EVALUATED_ATOMS", 20)
    on_disk = symmforce.train(file, output=tmp_path / "model.safetensors", **options)
    torch.testing.assert_close(on_disk.state_dict(), in_memory.state_dict(), rtol=0, atol=0)
    assert on_disk.metadata["errors"] == in_memory.metadata["errors"]
    assert "train, a sample" in (tmp_path / "model.report.html").read_text(encoding="utf-8")


def test_reading_needs_no_memory_for_the_frames_on_disk(file):
    file.write_text(file.read_text() * 160)

    def peak(max_bytes):
        tracemalloc.start()
        load_frames(file, max_bytes=max_bytes)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    load_frames(file)
    assert peak(max_bytes=0) < peak(max_bytes=1e9) / 2


def test_a_frame_on_disk_can_be_sent_to_another_process(file):
    sent = pickle.loads(pickle.dumps(load_frames(file, max_bytes=0)[5]))
    np.testing.assert_array_equal(sent.forces, load_frames(file)[5].forces)


def test_a_full_disk_is_named(file, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", Mock(side_effect=OSError(28, "No space left on device")))
    with pytest.raises(symmforce.InputError, match=r"No space left.*TMPDIR"):
        load_frames(file, max_bytes=0)
