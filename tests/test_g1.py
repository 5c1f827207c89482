"""`G1Layer` against the same formula in plain PyTorch, under losses that hold derivatives."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, vmap
from torch.testing import assert_close

from symmforce import G1Layer


class PlainG1(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.eta, self.Fs = copy.deepcopy((layer.eta, layer.Fs))
        self.cutoff, self.charge = layer.cutoff, layer.charge

    def forward(self, distances):
        inside = distances[..., None].abs() < self.cutoff
        r = torch.where(inside, distances[..., None], 0)
        fc = torch.exp(1 - 1 / (1 - (r / self.cutoff) ** 2)) * inside
        return 0.1 * self.charge * (fc * torch.exp(-self.eta * (r - self.Fs) ** 2)).sum(-2)


def twins(backend, device, *rest):
    """Two models with the same weights, one fused and one plain."""
    torch.manual_seed(0)
    layer, rest = G1Layer(2, 5.0, 2.0, backend=backend), (*rest, nn.Linear(2, 1))
    return [
        nn.Sequential(first, *copy.deepcopy(rest)).to(device, torch.float64)
        for first in (layer, PlainG1(layer))
    ]


def distances(device):
    return (6 * torch.rand(4, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(1))).to(device)


def input_gradient(output, x):
    return torch.autograd.grad(output.sum(), x, create_graph=True)[0]


def assert_twins_agree(function, backend, device):
    assert_close(
        *(function(model, distances(device)) for model in twins(backend, device, nn.Tanh())),
        rtol=1e-9,
        atol=1e-12,
    )


def parameter_gradients(loss, model):
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_follow_the_formula_and_padding_counts_for_nothing(backend, device, dtype):
    layer = G1Layer(11, 5.0, 2.0, seed=0, backend=backend).to(device, dtype)
    x = torch.tensor(
        [[0.0, 1.3, -0.4, 4.9], [2.2, 5.0, 1e30, torch.inf]], dtype=dtype, device=device
    ).requires_grad_()
    assert_close(layer(x), PlainG1(layer)(x))
    assert_close(input_gradient(layer(x), x), input_gradient(PlainG1(layer)(x), x))
    assert_close(layer(x)[1], layer(x[1:, :1])[0])


def test_the_start_is_even_and_seeded():
    before = torch.get_rng_state()
    layer = G1Layer(8, 5.0, 1.0, seed=3)
    jitter, width = layer.Fs - torch.linspace(0.1, 5, 8), layer.eta * layer.Fs.diff().mean() ** 2
    assert 0 <= jitter.min() < jitter.max() < 0.01
    assert 0.8 <= width.min() < width.max() < 1.2
    assert_close(layer.state_dict(), G1Layer(8, 5.0, 1.0, seed=3).state_dict(), rtol=0, atol=0)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (4,), (2, 3, 4)])
def test_any_batch_shape_works(shape):
    layer, x = G1Layer(1, 5.0, 1.0, seed=0), torch.ones(shape, requires_grad=True)
    assert_close(layer(x), PlainG1(layer)(x))
    assert_close(input_gradient(layer(x), x), input_gradient(PlainG1(layer)(x), x))


def test_nan_is_not_hidden():
    assert G1Layer(2, 5.0, 1.0)(torch.tensor([[1.0, torch.nan]])).isnan().all()


def test_half_precision_and_pickling_work():
    layer, x = G1Layer(3, 5.0, 1.0, seed=0), torch.tensor([[1.0, 2.5]])
    assert_close(
        pickle.loads(pickle.dumps(layer)).bfloat16()(x.bfloat16()), layer(x).bfloat16(), rtol=0.03, atol=1e-3
    )


def test_training_on_energies_and_input_gradients_follows_plain_pytorch(backend, device):
    def train(model):
        optimizer, x, losses = (
            torch.optim.Adam(model.parameters(), 0.02),
            distances(device).requires_grad_(),
            [],
        )
        for _ in range(5):
            energy = model(x)
            loss = (energy - 1).square().mean() + input_gradient(energy, x).norm()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.item())
        assert losses[-1] < losses[0]
        return losses, list(model.parameters())

    assert_close(*map(train, twins(backend, device)))


def test_a_gradient_penalty(backend, device):
    def penalty(model, x):
        slope = input_gradient(model(x.requires_grad_()), x)
        return parameter_gradients((slope.norm(dim=1) - 1).square().mean(), model)

    assert_twins_agree(penalty, backend, device)


def test_a_gradient_through_a_gradient_step(backend, device):
    def meta_gradient(model, x):
        parameters = dict(model.named_parameters())
        inner = model(x.requires_grad_()).square().mean() + input_gradient(model(x), x).square().sum()
        gradients = torch.autograd.grad(inner, list(parameters.values()), create_graph=True)
        adapted = {
            name: value - 0.3 * step
            for (name, value), step in zip(parameters.items(), gradients, strict=True)
        }
        return parameter_gradients(functional_call(model, adapted, 0.9 * x).square().mean(), model)

    assert_twins_agree(meta_gradient, backend, device)


def test_a_loss_with_a_second_derivative_in_the_input(backend, device):
    def curvature(model, x):
        second = input_gradient(input_gradient(model(x.requires_grad_()), x), x)
        return second, parameter_gradients(second.square().sum(), model)

    assert_twins_agree(curvature, backend, device)


def test_per_sample_input_gradients(backend, device):
    def per_sample(model, x):
        mapped = vmap(grad(lambda sample: model(sample[None]).sum()))(x)
        assert_close(mapped, input_gradient(model(x.requires_grad_()), x))
        return mapped, parameter_gradients(mapped.square().sum(), model)

    assert_twins_agree(per_sample, backend, device)


def test_per_sample_parameter_gradients(backend, device):
    def per_sample(model, x):
        gradient = grad(
            lambda parameters, sample: functional_call(model, parameters, sample[None]).square().sum()
        )
        return vmap(gradient, (None, 0))(dict(model.named_parameters()), x)

    assert_twins_agree(per_sample, backend, device)


TRANSFORMS = {
    "hessian": lambda function, x: hessian(function)(x),
    "forward twice": lambda function, x: jacfwd(jacfwd(function))(x),
    "reverse twice": lambda function, x: torch.func.jacrev(torch.func.jacrev(function))(x),
    "batched jacobian": lambda function, x: torch.autograd.functional.jacobian(function, x, vectorize=True),
    "batched hessian": lambda function, x: torch.autograd.functional.hessian(function, x, vectorize=True),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_other_transforms_are_right_too(transform):
    assert_twins_agree(lambda model, x: TRANSFORMS[transform](lambda y: model(y).sum(), x), "numba", "cpu")
