"""When `auto` takes a GPU. torch is told that it has one, which then fails at its first use."""

import warnings
from dataclasses import replace
from threading import get_ident

import numpy as np
import pytest
import torch
from helpers import DEEP_SIZES, ODD_SIZES, TINY, alloy, alloy_frames, command_line

pytest.importorskip("triton", reason="Triton is not installed; it exists for Linux only")

import symmforce
from symmforce import InputError, SymmForceCalculator
from symmforce.backends import gpu_checks, select
from symmforce.backends.select import Work, choose_hardware
from symmforce.compute import Compute
from symmforce.training.processes import Processes
from symmforce.workflows import selftest
from symmforce.workflows.md import run as md

LARGE = Work(atoms=10**5, calls=10**4)
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU would not fail")


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(gpu_checks, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(select, "_failures", {})


def device_for(work, sizes=ODD_SIZES, **options):
    return choose_hardware(Compute.choose(threads=2, **options), sizes, (29,), work).device.type


def test_only_large_work_goes_to_a_gpu_whose_check_is_announced_and_remembered(gpu, monkeypatch, caplog):
    checks = []
    monkeypatch.setattr(gpu_checks, "_engine_error", lambda *_: checks.append(1) or 1e-6)
    modest = Work(atoms=10**4, calls=1000)
    assert [device_for(work) for work in (Work(8), Work(10**6, 1), modest)] == ["cpu"] * 3
    assert (device_for(LARGE, DEEP_SIZES), checks) == ("cpu", [])
    assert [device_for(work) for work in (LARGE, modest, Work(8))] == ["cuda", "cuda", "cpu"]
    assert (device_for(Work(8), device="cuda"), checks) == ("cuda", [1])
    assert caplog.text.count("Compiling and checking") == 1
    assert (device_for(LARGE, replace(ODD_SIZES, hidden=9)), checks) == ("cuda", [1, 1])


@pytest.mark.parametrize("error", [0.5, np.nan])
def test_wrong_numbers_warn_once_under_auto_and_raise_for_a_named_gpu(gpu, monkeypatch, error):
    monkeypatch.setattr(gpu_checks, "_engine_error", lambda *_: error)
    with pytest.warns(RuntimeWarning, match="differs from the reference") as caught:
        assert [device_for(LARGE), device_for(LARGE)] == ["cpu", "cpu"]
    assert len(caught) == 1
    for named in ({"device": "cuda"}, {"backend": "triton"}):
        with pytest.raises(InputError, match="differs from the reference"):
            device_for(LARGE, **named)


@needs_no_gpu
def test_small_work_never_touches_the_gpu(trained, gpu, tmp_path):
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        model = symmforce.train(alloy_frames(4), output=tmp_path / "m", epochs=30, **TINY)
        SymmForceCalculator(model).get_hessian(symmforce.relax(trained, alloy())[0])
        symmforce.md(trained, alloy(), steps=3, temperature=300, heat_interval=1)
        symmforce.select(trained, alloy_frames(3), 1)
        assert SymmForceCalculator(trained).get_forces(alloy()).any()


@needs_no_gpu
def test_a_gpu_that_fails_leaves_the_results_to_the_cpu(trained, gpu, monkeypatch):
    for name in ("LEAST_ATOMS_PER_THREAD", "START_SECONDS", "COMPILE_SECONDS"):
        monkeypatch.setattr(select, name, 0)
    with pytest.warns(RuntimeWarning, match="so the CPU goes on: .*(CUDA|NVIDIA)"):
        found = SymmForceCalculator(trained).get_forces(alloy())
    np.testing.assert_array_equal(found, SymmForceCalculator(trained, "cpu").get_forces(alloy()))
    assert symmforce.md(trained, alloy(), steps=2, temperature=300).get_momenta().any()
    with pytest.warns(RuntimeWarning, match="so the CPU goes on"):
        assert symmforce.train(alloy_frames(4), epochs=30, **TINY).offsets.device.type == "cpu"
    with pytest.raises(InputError, match=r"cannot be used: .*(CUDA|NVIDIA)"):
        SymmForceCalculator(trained, "cuda")


def test_runs_take_turns_on_a_gpu(trained, gpu, monkeypatch):
    on_gpu = replace(Compute.choose(threads=2), is_auto=False)
    assert (on_gpu.threads_for_runs, on_gpu.on_cpu().threads_for_runs) == (1, 2)
    threads = []
    monkeypatch.setattr(md, "choose_hardware", lambda *_: on_gpu)
    monkeypatch.setattr(md, "run_one", lambda *_, **options: threads.append((get_ident(), options["device"])))
    symmforce.md(trained, alloy(), steps=1, temperature=[300, 400], threads=2)
    assert threads == [(get_ident(), "cuda")] * 2


def test_more_processes_than_gpus_all_take_the_cpu(gpu, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        assert Processes(rank, 2).choose_compute({}).backend == "numba"


def test_selftest_shows_each_back_end_and_fails_on_a_mismatch(monkeypatch, capsys):
    tiny = {name: replace(options, **selftest.INTERPRETED_SIZES) for name, options in selftest.MODELS.items()}
    monkeypatch.setattr(selftest, "MODELS", {"local": tiny["local"]})
    printed = command_line(["selftest"], monkeypatch, capsys).out
    assert "auto takes the" in printed
    assert [line.split()[-1] for line in printed.splitlines() if line.startswith(("numba", "triton"))] == [
        "ok"
    ] * 4
    monkeypatch.setattr(selftest, "_back_ends", lambda: [Compute.choose(device="cpu")])
    monkeypatch.setattr("symmforce.backends.cpu.engine.CpuEngine.advance", lambda *_: None)
    assert "MISMATCH" in command_line(["selftest"], monkeypatch, capsys, status=1).out
