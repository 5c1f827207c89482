import numpy as np
import pytest
import torch
from helpers import alloy, examples_of, labelled

from symmforce.model.outputs import Outputs
from symmforce.options.training import FitOptions
from symmforce.training.loss import Loss, loss_and_gradient
from symmforce.training.schedule import Schedule
from symmforce.training.soap import Soap
from symmforce.training.statistics import Statistics


def test_the_gradient_of_the_loss_matches_finite_differences():
    structures = [
        labelled(alloy(0)),
        labelled(alloy(1, repeat=(1, 1, 1)), ["energy"]),
        labelled(alloy(2), ["forces"]),
    ]
    structures[0].info["weight"] = 3.0
    examples, rng = examples_of(structures, (29, 79)), np.random.default_rng(0)
    loss = Loss(FitOptions(), Statistics.of(examples, 2))
    atoms = 20 + 5  # The last five have no labels.
    point, direction = (
        [rng.normal(size=shape) for shape in (atoms, (atoms, 3), (atoms, 6))] for _ in range(2)
    )

    def evaluate(step):
        outputs = Outputs(*(x + step * v for x, v in zip(point, direction, strict=True)))
        return loss_and_gradient(loss.terms(examples.shard), outputs, 3, 0.9)

    slope = sum(np.vdot(*pair) for pair in zip(vars(evaluate(0)[1]).values(), direction, strict=True))
    assert slope == pytest.approx((evaluate(1e-6)[0] - evaluate(-1e-6)[0]) / 2e-6, rel=1e-7)


def test_the_loss_weights_the_mean_squared_errors_as_the_manual_says():
    atoms = labelled(alloy(0))
    examples = examples_of([atoms], (29, 79))
    loss = Loss(FitOptions(energy_weight=2, forces_weight=3, stress_weight=5), Statistics.of(examples, 2))
    energies = np.full(8, atoms.get_potential_energy() / 8 + 0.1)
    virials = np.tile(atoms.get_stress() * atoms.get_volume() / 8 + 0.3, (8, 1))
    outputs = Outputs(energies, atoms.get_forces() - 0.2, virials)
    assert loss.of_frame(examples.shard[0], outputs) == pytest.approx(2 * 0.1**2 + 3 * 0.2**2 + 5 * 0.3**2)


@pytest.mark.parametrize(
    ("given", "atoms", "expected"), [(None, 2, 5), (None, 20, 10), (None, 500, 30), (30, 8, 30), (0, 8, 0)]
)
def test_the_default_energy_weight_is_lower_for_small_frames(given, atoms, expected):
    assert FitOptions(energy_weight=given).weight_of("energy", atoms) == pytest.approx(expected)


def test_the_penalty_follows_the_noise_and_the_held_out_loss_and_falls_with_the_atoms():
    def penalty(atoms, training, held_out):
        statistics = Statistics(10, np.array([atoms]), 30.0, 1.0, 1.0, True, np.ones((1, 1)))
        return Schedule(FitOptions(), statistics, is_fine_tuning=False).penalty(training, held_out, 100, 0.1)

    usual = penalty(1000, 0.01, 0.04)
    others = penalty(1000, 0.02, 0.04), penalty(1000, 0.01, 0.08), penalty(20_000, 0.01, 0.04)
    assert np.divide(others, usual) == pytest.approx([4, 2, 0.1])


def test_a_budget_of_seconds_has_the_penalty_of_the_epochs_that_it_gives():
    statistics = Statistics(10, np.array([1000]), 30.0, 1.0, 1.0, True, np.ones((1, 1)))
    timed = Schedule(FitOptions(time=60), statistics, is_fine_tuning=False)
    short, long, longer = (timed.penalty(0.01, 0.04, 50, 50 / epochs) for epochs in (100, 500, 5000))
    assert (short, longer) == pytest.approx((long / 5, long))


def test_without_forces_small_frames_keep_the_whole_energy_weight():
    atoms = labelled(alloy(0), ["energy"])
    examples = examples_of([atoms], (29, 79))
    outputs = Outputs(np.full(8, atoms.get_potential_energy() / 8 + 0.1), np.zeros((8, 3)), np.zeros((8, 6)))
    loss = Loss(FitOptions(), Statistics.of(examples, 2))
    assert loss.of_frame(examples.shard[0], outputs) == pytest.approx(30 * 0.1**2)


def test_soap_solves_a_problem_too_badly_conditioned_for_adam():
    generator = torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(20, 20, generator=generator))[0]
    mixing, target = torch.logspace(0, -3, 20)[:, None] * rotation, torch.randn(20, 4, generator=generator)
    weights = {name: torch.zeros(20, 4, requires_grad=True) for name in ("soap", "adam")}
    soap = Soap(weights["soap"].detach()[None], torch.zeros(1, 20, 4), 0.0, is_anchored=False)
    adam = torch.optim.Adam([weights["adam"]])
    for step in range(600):
        inputs, rate = torch.randn(16, 20, generator=generator) @ mixing, 0.05 * (1 - step / 600)
        for value in weights.values():
            value.grad = torch.autograd.grad((inputs @ (value - target)).norm(), value)[0]
        soap.gradient[0] = weights["soap"].grad
        soap.step(1.0, 0.0, step, rate)
        adam.param_groups[0]["lr"] = rate
        adam.step()
    assert (weights["soap"] - target).norm() < 0.2 * (weights["adam"] - target).norm()
