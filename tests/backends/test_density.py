from unittest.mock import Mock

import pytest
import torch
from helpers import PLAIN_KERNELS
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

from symmforce import InputError
from symmforce.backends.cpu import density as launchers
from symmforce.backends.cpu.compiler import kernel
from symmforce.backends.select import get_backend
from symmforce.compute import Compute
from symmforce.model.density import Edges
from symmforce.threads import torch_threads


def density(vectors, radial, edges, backend):
    return get_backend(backend, vectors.device).density(vectors, radial, edges)


def problem(counts, width=3, l_max=2, axes=3, dtype=torch.float64, device="cpu"):
    generator, edges = torch.Generator().manual_seed(0), sum(counts)
    vectors = 1.7 * torch.randn(edges, axes, dtype=dtype, generator=generator)
    radial = (0.3 + torch.rand(3, 2, width, dtype=dtype, generator=generator)) * torch.tensor([1, 1, 3])[
        :, None, None
    ]
    pair = torch.randint(2, (edges,), generator=generator, dtype=torch.int32)
    layout = torch.tensor([0, *counts]).cumsum(0), pair, torch.tensor([0, 3.0], dtype=dtype)
    return vectors.to(device), radial.to(device), Edges(*(part.to(device) for part in layout), 4.0, l_max)


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
@pytest.mark.parametrize(("l_max", "axes"), [(0, 1), (3, 3)])
def test_derivatives_in_vectors_weights_eta_and_fs_match_finite_differences(
    backend, device, check, l_max, axes
):
    vectors, radial, edges = problem([3, 0, 2], 2, l_max, axes, device=device)

    def function(vectors, weight, eta, centers):
        return density(vectors, torch.stack([weight, eta, centers]), edges, backend)

    inputs = [tensor.clone().requires_grad_() for tensor in (vectors, *radial)]
    interpreted = backend == "triton" and device == "cpu"
    assert check(function, inputs, fast_mode=interpreted, nondet_tol=1e-12)


def test_third_derivatives_match_finite_differences():
    vectors, radial, edges = problem([2, 1], 2, 1)

    def gradient(*inputs):
        return torch.autograd.grad(density(*inputs, edges, "numba").sin().sum(), inputs, create_graph=True)

    assert gradgradcheck(gradient, (vectors.requires_grad_(), radial.requires_grad_()), fast_mode=True)


@settings(max_examples=12)
@given(
    st.lists(st.integers(0, 70), max_size=30),
    st.integers(1, 33),
    st.integers(0, 8),
    st.sampled_from([(torch.float32, 1e-5), (torch.float64, 1e-12)]),
)
def test_the_numba_launchers_match_the_reference(counts, width, l_max, precision):
    dtype, tolerance = precision
    vectors, radial, edges = problem(counts, width, l_max, dtype=dtype)
    cotangent = PLAIN_KERNELS.density(vectors, radial, edges).cos()
    direction = vectors.sin(), radial.cos()
    arguments = {"density": (), "density_dual": (direction,), "pullback": (cotangent,)}
    for name, more in (arguments | {"pullback_dual": (cotangent, direction)}).items():
        found, expected = (
            getattr(module, name)(vectors, radial, *more, edges) for module in (launchers, PLAIN_KERNELS)
        )
        for a, b in zip(found, expected, strict=True) if "pullback" in name else [(found, expected)]:
            scale = max(1, b.abs().max()) if b.numel() else 1
            torch.testing.assert_close(a, b, rtol=0, atol=tolerance * scale)


def test_a_torch_without_the_private_parts_that_we_ask_gets_the_plain_density(monkeypatch):
    monkeypatch.setattr("symmforce.backends.autograd.forward_ad", object())
    monkeypatch.setattr(launchers, "density", None)
    inputs = problem([3, 2])
    torch.testing.assert_close(density(*inputs, "numba"), PLAIN_KERNELS.density(*inputs))


def test_threads_share_the_atoms_between_them():
    vectors, radial, edges = problem([40] * 400)
    cotangent = PLAIN_KERNELS.density(vectors, radial, edges)
    with torch_threads(3):
        found = (
            launchers.density(vectors, radial, edges),
            launchers.pullback(vectors, radial, cotangent, edges),
        )
    torch.testing.assert_close(found, (cotangent, PLAIN_KERNELS.pullback(vectors, radial, cotangent, edges)))


def test_a_kernel_is_compiled_once_and_again_if_its_file_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    compiler = Mock(wraps=kernel._compile)
    monkeypatch.setattr(kernel, "_compile", compiler)
    inputs = problem([3, 2])

    def compilations_in_a_new_process():
        monkeypatch.setattr(kernel, "_kernels", {})
        compiler.reset_mock()
        torch.testing.assert_close(launchers.density(*inputs), PLAIN_KERNELS.density(*inputs))
        return compiler.call_count

    assert [compilations_in_a_new_process() for _ in range(2)] == [1, 0]
    (file,) = tmp_path.rglob("*.kernel")
    file.write_bytes(file.read_bytes()[:-100])
    assert [compilations_in_a_new_process() for _ in range(2)] == [1, 0]
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(file))  # No folder can be made there.
    assert [compilations_in_a_new_process() for _ in range(2)] == [1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "no such CUDA GPU"),
        ({"device": "gpu"}, "cpu, cuda"),
        ({"backend": "cupy"}, "numba"),
    ],
)
def test_hardware_that_is_not_there_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        Compute.choose(**options)
