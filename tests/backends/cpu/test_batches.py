"""The fused kernels against the model's definition in plain PyTorch."""

import pytest
import torch
from helpers import DEEP_SIZES, MODEL_OPTIONS, ODD_SIZES, alloy, fit_for, random_model
from hypothesis import given, settings
from hypothesis import strategies as st

from symmforce.backends.cpu.batches import FusedModel
from symmforce.backends.cpu.compiler import kernel
from symmforce.model.architecture import PRESETS, Architecture, choose_architecture
from symmforce.options.training import ModelOptions


def results_and_gradients(model, batch, backend):
    prediction = vars(model(batch, backend))
    loss = sum(part.sin().sum() for part in prediction.values())
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return prediction | dict(zip(names, gradients, strict=True))


def assert_same_as_reference(model, batch, backend):
    expected, found = (results_and_gradients(model, batch, name) for name in ("reference", backend))
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("sizes", [ODD_SIZES, DEEP_SIZES], ids=["local", "messages"])
def test_the_gradient_of_a_force_loss_matches_the_reference_in_every_parameter(backend, device, sizes):
    model = random_model(sizes).to(device)
    batch = model.batch([alloy(0, (1, 29, 79)), alloy(1, (29,), (1, 1, 1))])
    assert_same_as_reference(model, batch, backend)
    assert all(gradient.abs().max() > 0 for gradient in results_and_gradients(model, batch, backend).values())


@settings(max_examples=5)  # Each compiles its own kernels.
@given(MODEL_OPTIONS, st.integers(1, 3), st.integers(1, 5), st.lists(st.booleans(), min_size=3, max_size=3))
def test_any_sizes_elements_and_cells_match_the_reference(options, elements, length, pbc):
    numbers = (1, 29, 79)[:elements]
    model = random_model(choose_architecture(options, elements, 4.5), numbers)
    atoms = alloy(length, numbers, (1, 1, length))[1:]
    atoms.pbc = pbc
    fit_for(model, atoms)
    assert_same_as_reference(model, model.batch([atoms, atoms[:1]]), "numba")


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_matches_the_reference(preset):
    model = random_model(choose_architecture(ModelOptions(preset), 3, 3.6))
    with torch.no_grad():
        for network in model.networks:
            network.invariants.mix *= 0.1  # or products of wide random layers reach 10⁴ eV
    assert_same_as_reference(model, model.batch([alloy()]), "numba")


@pytest.mark.parametrize(
    ("register_bytes", "registers"), [(64, 32), (32, 16), (16, 32)], ids=["AVX-512", "AVX2", "NEON"]
)
def test_the_kernels_for_any_registers_match_the_reference(register_bytes, registers, monkeypatch):
    """LLVM splits or pads vectors as this CPU needs, so the kernels of every other can run here."""
    other = kernel.machine()._replace(register_bytes=register_bytes, registers=registers)
    monkeypatch.setattr(kernel, "machine", lambda: other)
    monkeypatch.setattr(kernel, "_kernels", {})
    model = random_model(Architecture(3.6, 19, 10, 2, 2, 1, 2, 21, 2))
    assert_same_as_reference(model, model.batch([alloy()]), "numba")


def test_the_number_of_threads_changes_no_bit_of_the_forces():
    model = random_model().float()
    batch = model.batch([alloy(repeat=(3, 3, 4))])
    with torch.no_grad():
        one, three = (vars(FusedModel(model, threads)(batch)) for threads in (1, 3))
    torch.testing.assert_close(one, three, rtol=0, atol=0)


@pytest.mark.parametrize("sizes", [ODD_SIZES, DEEP_SIZES], ids=["local", "messages"])
def test_threads_add_up_to_the_same_gradient(sizes):
    model = random_model(sizes)
    batch = model.batch([alloy(repeat=(3, 3, 4))])
    one, three = (
        torch.autograd.grad(FusedModel(model, threads)(batch).forces.square().sum(), list(model.parameters()))
        for threads in (1, 3)
    )
    torch.testing.assert_close(one, three)


def test_a_second_derivative_in_the_weights_is_refused_rather_than_wrong():
    model = random_model(ODD_SIZES)
    loss = model(model.batch([alloy()]), "numba").forces.square().sum()
    with pytest.raises(RuntimeError, match="higher derivatives"):
        torch.autograd.grad(loss, model.mlp.first, create_graph=True)
