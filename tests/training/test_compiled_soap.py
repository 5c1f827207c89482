import pytest
import torch

from symmforce.training.compiled_soap import CompiledSoap
from symmforce.training.soap import Soap, moves_bases


@pytest.mark.parametrize(("is_anchored", "row_bases"), [(False, None), (True, 1), (False, 0)])
@pytest.mark.parametrize("shape", [(3, 21, 10), (2, 1, 37), (1, 5, 1)])
def test_the_kernel_takes_the_steps_of_the_definition(shape, is_anchored, row_bases):
    """The matrices are cut from larger ones, whose other entries must stay as they are."""
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(shape[0], shape[1] + 2, shape[2] + 3, generator=generator, dtype=torch.float64)
    other_weights, gradient = weights.clone(), torch.zeros_like(weights)
    plain, fused = (
        Soap(w[:, 2:, 1:-2], gradient[:, 2:, 1:-2], 0.3, is_anchored, row_bases)
        for w in (weights, other_weights)
    )
    kernel = CompiledSoap([fused], threads=2)
    for step in [*range(5), *range(201, 210)]:
        gradient.normal_(generator=generator)
        plain.step(0.7, 0.2, step, 0.01)
        (fused if moves_bases(step) else kernel).step(0.7, 0.2, step, 0.01)
    torch.testing.assert_close(other_weights, weights, rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(fused.state(), plain.state(), rtol=1e-9, atol=1e-9)
