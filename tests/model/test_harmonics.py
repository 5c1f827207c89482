import numpy as np
import torch
from scipy.special import eval_legendre

from symmforce.model.harmonics import degrees, gaunt_coefficients, gradient_coefficients, harmonics


def directions(count, seed=0):
    vectors = torch.randn(count, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return vectors / vectors.norm(dim=1, keepdim=True)


def test_harmonics_obey_the_addition_theorem():
    a, b = directions(20, 0), directions(20, 1)
    products = (harmonics(a, 8) * harmonics(b, 8)).numpy()
    for degree in range(9):
        expected = (2 * degree + 1) * eval_legendre(degree, (a * b).sum(1).numpy())
        np.testing.assert_allclose(products[:, degrees(8) == degree].sum(1), expected, atol=1e-11)


def test_gaunt_coefficients_multiply_functions_on_the_sphere():
    y = harmonics(directions(10), 4).numpy()
    expanded = np.einsum("abc,pa->pbc", gaunt_coefficients(4)[:, :9, :9], y)
    np.testing.assert_allclose(expanded, y[:, :9, None] * y[:, None, :9], atol=1e-12)


def test_gradient_coefficients_differentiate_the_solid_harmonics():
    def solid(vector):
        return harmonics(vector / vector.norm(), 6) * vector.norm() ** torch.tensor(degrees(6))

    vector = 1.3 * directions(1)[0]
    found = np.einsum("abx,b->ax", gradient_coefficients(6), solid(vector))
    np.testing.assert_allclose(found, torch.func.jacrev(solid)(vector), atol=1e-10)
