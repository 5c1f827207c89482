"""Each Triton launcher against the reference: on the GPU if there is one, else in the interpreter."""

import math

import pytest
import torch

pytest.importorskip("triton", reason="Triton is not installed; it exists for Linux only")

from helpers import PLAIN_KERNELS

from symmforce.model.density import Edges
from symmforce.model.harmonics import harmonics
from symmforce.triton_kernels import launchers
from symmforce.triton_kernels.factors import harmonic_factors

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CUTOFF = 4.7  # not a float32, so a float64 kernel that rounds it fails
TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-12}  # of the largest expected value

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])


@pytest.fixture(autouse=True)
def empty_tensors_hold_nan(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", _filled_with_nan(torch.Tensor.new_empty))
    monkeypatch.setattr(torch, "empty", _filled_with_nan(torch.empty))
    monkeypatch.setattr(torch, "empty_like", _filled_with_nan(torch.empty_like))


def _filled_with_nan(allocate):
    def filled(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        return tensor.fill_(math.nan) if tensor.is_floating_point() else tensor

    return filled


@pytest.fixture
def gpu_tiles(monkeypatch):
    monkeypatch.setattr(launchers, "INTERPRETED", False)


def problem(dtype, counts, k, l_max, pairs, width=3):
    """Random inputs, with edges inside the fade, in the clear and past the cutoff."""
    generator = torch.Generator().manual_seed(0)

    def uniform(low, high, *shape):
        return (low + (high - low) * torch.rand(shape, generator=generator, dtype=dtype)).to(DEVICE)

    count = sum(counts)
    vectors = torch.nn.functional.normalize(uniform(-1, 1, count, width)) * uniform(
        0.6, 1.1 * CUTOFF, count, 1
    )
    radial = torch.stack(
        [uniform(-1, 1, pairs, k), uniform(0.3, 4, pairs, k), uniform(0.5, CUTOFF, pairs, k)]
    )
    fade = uniform(1.5, 2.5, pairs)
    fade[::2] = 0
    first = torch.tensor([0, *counts], device=DEVICE).cumsum(0)
    pair = torch.randint(pairs, (count,), generator=generator, dtype=torch.int32).to(DEVICE)
    cotangent = uniform(-1, 1, len(counts), (l_max + 1) ** 2, k)
    direction = uniform(-1, 1, count, width), uniform(-1, 1, 3, pairs, k)
    return vectors, radial, cotangent, direction, Edges(first, pair, fade, CUTOFF, l_max)


def results(backend, vectors, radial, cotangent, direction, edges):
    """Every output by name, with the planes of the radial gradients apart, since their scales differ."""
    named = {
        "density": backend.density(vectors, radial, edges),
        "density_dual": backend.density_dual(vectors, radial, direction, edges),
    }
    for name, (vectors_bar, radial_bar) in {
        "pullback": backend.pullback(vectors, radial, cotangent, edges),
        "pullback_dual": backend.pullback_dual(vectors, radial, cotangent, direction, edges),
    }.items():
        parts = zip(["vectors", "weight", "eta", "Fs"], [vectors_bar, *radial_bar], strict=True)
        named |= {f"{name} in {part}": value for part, value in parts}
    return named


def assert_matches_reference(*inputs):
    actual, expected = results(launchers, *inputs), results(PLAIN_KERNELS, *inputs)
    for name, value in expected.items():
        scale = value.abs().max().item() if value.numel() else 0
        torch.testing.assert_close(
            {name: actual[name]}, {name: value}, rtol=0, atol=TOLERANCE[value.dtype] * scale
        )


@pytest.mark.parametrize("l_max", range(1, 9))
def test_linear_factors_multiply_to_the_harmonics(l_max):
    points = torch.randn(50, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    unit = torch.nn.functional.normalize(points)
    affine = torch.nn.functional.pad(unit, (0, 1), value=1)
    product = (affine @ torch.from_numpy(harmonic_factors(l_max))).prod(0)
    torch.testing.assert_close(product, harmonics(unit, l_max), rtol=0, atol=1e-13)


@both_dtypes
@pytest.mark.parametrize(
    ("counts", "k", "l_max", "pairs"),
    [
        pytest.param([17, 0, 33, 5, 16], 16, 4, 4, id="typical"),
        pytest.param([0, 19, 7, 0], 24, 3, 1, id="one pair"),
        pytest.param([9], 1, 1, 1, id="smallest"),
        pytest.param([7, 0, 11], 5, 0, 3, id="no angles"),
        pytest.param([5, 9], 7, 8, 2, id="highest degree"),
        pytest.param([5, 9], 128, 2, 2, id="most functions"),
        pytest.param([5, 9], 37, 5, 2, id="several blocks of both"),
        pytest.param([3, 211, 1], 3, 2, 2, id="crowded atom"),
        pytest.param([1, 3, 0] * 47, 3, 1, 89**2, id="many atoms and pairs"),
        pytest.param([0, 0, 0], 3, 2, 2, id="no edges"),
        pytest.param([], 3, 2, 2, id="no atoms"),
    ],
)
def test_launchers_match_the_reference(dtype, counts, k, l_max, pairs):
    assert_matches_reference(*problem(dtype, counts, k, l_max, pairs))


@both_dtypes
@pytest.mark.parametrize("k", [1, 2, 37])
def test_signed_distances_may_be_zero_negative_or_infinite(dtype, k):
    vectors, *rest = problem(dtype, [13, 0, 8, 21], k, 0, 3, width=1)
    vectors[:7, 0] = torch.tensor([0, -0.3, CUTOFF, -CUTOFF, math.inf, -math.inf, 1e30], dtype=dtype)
    assert_matches_reference(vectors, *rest)


@both_dtypes
def test_edges_along_the_axes_match_the_reference(dtype):
    _, *rest = problem(dtype, [6], 5, 4, 1)
    axes = torch.eye(3, dtype=dtype, device=DEVICE)
    assert_matches_reference(2 * torch.cat([axes, -axes]), *rest)


@both_dtypes
def test_edges_at_or_past_the_cutoff_give_exactly_zero(dtype):
    _, *rest = problem(dtype, [3], 5, 2, 2)
    vectors = torch.tensor([[CUTOFF, 0, 0], [0, 3, -4], [1e8, 0, 1e8]], dtype=dtype, device=DEVICE)
    for name, value in results(launchers, vectors, *rest).items():
        assert not value.any(), name


def test_a_nan_distance_spoils_its_own_atom_only():
    vectors, radial, _, _, edges = problem(torch.float32, [3, 4, 2], 5, 0, 1, width=1)
    vectors[4] = math.nan
    assert launchers.density(vectors, radial, edges).isnan().flatten(1).sum(1).tolist() == [0, 5, 0]


def test_fading_applies_with_one_pair():
    *inputs, edges = problem(torch.float64, [25], 5, 1, 1)
    assert_matches_reference(*inputs, edges._replace(fade=edges.fade + 3))


@pytest.mark.parametrize(("l_max", "writers", "slab_elements"), [(0, 4, 2**24), (2, 2, 0), (5, 4, 2**24)])
def test_programs_stride_over_more_atoms_than_they_hold(
    gpu_tiles, monkeypatch, l_max, writers, slab_elements
):
    monkeypatch.setattr(launchers, "MAX_WRITERS", writers)
    monkeypatch.setattr(launchers, "MAX_SLAB_ELEMENTS", slab_elements)
    monkeypatch.setattr(launchers, "SHARED_SLABS", 1)
    assert_matches_reference(*problem(torch.float64, [2, 0, 17, 0, 3], 3, l_max, 2))


@pytest.mark.skipif(DEVICE != "cuda", reason="only a GPU runs programs at the same time")
@pytest.mark.parametrize(("k", "l_max", "pairs"), [(16, 4, 1), (24, 3, 49), (16, 0, 1)])
def test_a_large_system_is_right_and_repeats_bit_for_bit(k, l_max, pairs):
    sizes = [15, 41, 28] * 2000, k, l_max, pairs
    assert_matches_reference(*problem(torch.float64, *sizes))
    inputs = problem(torch.float32, *sizes)
    torch.testing.assert_close(results(launchers, *inputs), results(launchers, *inputs), rtol=0, atol=0)
