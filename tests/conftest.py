import os
from dataclasses import replace
from importlib.util import find_spec

# The workers have the cores already. Torch and NumPy's BLAS read this when they are imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # must be set before triton is imported
    if find_spec("triton"):
        from triton.runtime.interpreter import interpreter_builder

        # The interpreter spends much of its time on overflow checks whose results it never reads.
        interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=["reference", "numba", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton", reason="triton exists for Linux only")
    return request.param


@pytest.fixture(params=["numba", "triton"])
def fused_backend(request):
    """For a comparison with the reference, which would always pass for the reference itself."""
    if request.param == "triton":
        pytest.importorskip("triton", reason="triton exists for Linux only")
    return request.param, "cuda" if torch.cuda.is_available() and request.param == "triton" else "cpu"


@pytest.fixture
def device(backend):
    """The GPU, where there is one and the back end runs on it."""
    return "cuda" if torch.cuda.is_available() and backend != "numba" else "cpu"


@pytest.fixture
def every_figure(monkeypatch):
    """Figures are given however far beyond the data they lie, so that their values can be checked."""
    monkeypatch.setattr("symmforce.inference.committee.Committee.leaves_open", lambda *_: False)


@pytest.fixture(scope="session")
def trained():
    """A model of CuAu, good enough to run dynamics with."""
    from helpers import alloy_frames

    import symmforce

    return symmforce.train(alloy_frames(80), epochs=40, preset="fast", threads=1, device="cpu")
