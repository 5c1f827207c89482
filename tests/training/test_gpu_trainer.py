"""Fused training on the GPU or, without one, in Triton's interpreter."""

from collections import Counter

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import molecule
from helpers import alloy, labelled
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton", reason="Triton is not installed; it exists for Linux only")

import symmforce
from symmforce.training import gpu_trainer, optimizer
from symmforce.training.dataset import load_dataset
from symmforce.training.gpu_trainer import GpuTrainer
from symmforce.training.plan import Plan
from symmforce.training.start import new_model
from symmforce.training.trainer import Trainer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = {"radial": 3, "channels": 2, "l_max": 1, "shifts": 2, "l_product": 1, "hidden": 5, "cutoff": 3.2}
CRYSTALS = [labelled(alloy(seed, repeat=(1, 1, 1))) for seed in range(2)]
# They bring the lone-atom term, the bonds' prior, and a frame that lacks a label.
MIXED = [labelled(Atoms("H")), labelled(molecule("H2O")), labelled(molecule("H2O2"), ["forces"])]


def trainer_for(kind, frames, **options):
    """With weights at which no gradient vanishes."""
    fixed = {
        "dtype": "float64",
        "epochs": 1,
        "batch_size": len(frames),
        "valid_fraction": 0,
        "keep_bad_frames": True,
    }
    hardware = (
        {"backend": "triton", "device": DEVICE}
        if kind is GpuTrainer
        else {"backend": "reference", "device": "cpu"}
    )
    plan = Plan.of(**fixed | hardware | SMALL | options)
    dataset = load_dataset(frames, [], plan)
    on_host = plan.compute.choose(device="cpu", dtype="float64", backend="reference")
    model, generator = new_model(dataset, on_host, 0), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return kind(model.to(plan.compute.device), dataset, plan)


@pytest.mark.parametrize(
    ("frames", "options"),
    [
        (CRYSTALS, {"products": 2, "layers": 3}),
        (MIXED, {"element_rank": 1, "l_max": 2, "hidden": 35}),
        (
            [labelled(alloy(numbers=(29,), repeat=(1, 1, 5)))],
            {"preset": "g1", "l_max": 0, "l_product": 0, "zbl": False},
        ),
    ],
)
def test_the_loss_and_its_gradient_are_the_references(frames, options):
    fused, plain = (trainer_for(kind, frames, **options) for kind in (GpuTrainer, Trainer))
    loss = plain.compute_gradient(0, 0.3)
    assert fused.compute_gradient(0, 0.3) is None
    assert fused.deferred_losses() == pytest.approx((loss, loss), rel=1e-9)
    torch.testing.assert_close(fused.gradient.cpu(), plain.gradient, rtol=1e-7, atol=1e-9)


def test_edges_that_find_no_room_on_the_device_come_with_their_batch(monkeypatch):
    expected = trainer_for(Trainer, CRYSTALS)
    expected.compute_gradient(0, 0)
    monkeypatch.setattr(
        gpu_trainer, "_edge_capacity", lambda _: len(expected.examples.shard[0].neighborhoods.pair)
    )
    fused = trainer_for(GpuTrainer, CRYSTALS)
    fused.compute_gradient(0, 0)
    assert len(fused._residents) == 1
    torch.testing.assert_close(fused.gradient.cpu(), expected.gradient, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("many_elements", [1, 16])
def test_the_batched_optimiser_takes_the_steps_of_the_plain_one(monkeypatch, many_elements):
    monkeypatch.setattr(optimizer, "MANY_ELEMENTS", many_elements)
    monkeypatch.setattr(optimizer, "MAX_SIDE", 40)
    fused, plain = (
        trainer_for(kind, CRYSTALS, hidden=45, products=0)._optimizer for kind in (GpuTrainer, Trainer)
    )
    for steps_taken in (0, 1, 201):
        plain.gradient.normal_(generator=torch.Generator().manual_seed(steps_taken))
        fused.gradient.copy_(plain.gradient)
        for each in (fused, plain):
            each.step(1.0, 0.3, steps_taken, 0.01)
        if not steps_taken:  # Eigenvectors may differ from one device to another.
            for ours, theirs in zip(
                [*fused.state().values(), *fused.parameters],
                [*plain.state().values(), *plain.parameters],
                strict=True,
            ):
                ours.detach().copy_(theirs)
    torch.testing.assert_close(
        [fused.parameters, fused.state()], [plain.parameters, plain.state()], check_device=False
    )


class Operations(TorchDispatchMode):
    """It counts torch's operations that make work for a device."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        name = operation.overloadpacket.__name__
        if not (operation.is_view or name in ("empty", "lift_fresh")):
            self.counts[name] += 1
        return operation(*arguments, **(keywords or {}))


def test_a_step_takes_at_most_40_launches_and_reads_nothing_back(monkeypatch):
    trainer, operations, kernels = trainer_for(GpuTrainer, MIXED), Operations(), []
    trainer.compute_gradient(0, 0)
    trainer.update(0, 0.01, 0)
    monkeypatch.setattr("symmforce.backends.gpu.replay.Replay.__call__", lambda replay: replay._work())
    kind = type(gpu_trainer.root_kernel)
    monkeypatch.setattr(kind, "run", lambda kernel, *_, **__: kernels.append(kernel))
    for reader in ("item", "tolist", "cpu"):
        monkeypatch.setattr(torch.Tensor, reader, None)
    with operations:
        trainer.compute_gradient(0, 0)
        trainer.update(1, 0.01, 0)
    assert operations.counts.keys() <= {"zero_", "copy_", "sub", "mul", "sum"}
    assert (
        operations.counts["copy_"] == 2
    )  # the batch's table and the optimiser's settings, both to the device
    assert 20 < len(kernels) + operations.counts.total() <= 40


@pytest.mark.long
def test_a_fit_follows_the_references_and_rolls_back_when_it_diverges(caplog):
    options = SMALL | {"dtype": "float64", "valid_fraction": 0, "batch_size": 2, "zbl": False, "epochs": 3}
    fused = symmforce.train(CRYSTALS, backend="triton", device=DEVICE, **options).metadata["history"]
    plain = symmforce.train(CRYSTALS, backend="reference", device="cpu", **options).metadata["history"]
    np.testing.assert_allclose(fused["train_loss"][1:], plain["train_loss"][1:], rtol=1e-3)
    with pytest.warns(symmforce.DataWarning, match="diverged"), np.errstate(all="ignore"):
        wild = options | {"epochs": 1, "batch_size": 1, "learning_rate": 1e6}
        symmforce.train(CRYSTALS, backend="triton", device=DEVICE, **wild)
    assert "Rolled back to step 0" in caplog.text
