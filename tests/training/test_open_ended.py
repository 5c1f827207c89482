"""A run with no budget, on a clock that makes each step take a second, and the advice after a fit."""

import itertools
from dataclasses import replace

import pytest
from helpers import DEEP_SIZES, ODD_SIZES, TINY, alloy_frames, random_model

import symmforce
from symmforce.training import loop, plan
from symmforce.training.advice import advice

OPTIONS = TINY | {"device": "cpu", "report": False}


@pytest.fixture(autouse=True)
def short_legs(monkeypatch):
    monkeypatch.setattr(loop, "monotonic", itertools.count().__next__)
    monkeypatch.setitem(plan.DEFAULT_SCHEDULE, "time", 40.0)
    monkeypatch.setitem(plan.DEFAULT_SCHEDULE, "epochs", 30)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "model.safetensors"


def test_it_doubles_its_time_until_the_loss_gains_too_little(output, monkeypatch):
    monkeypatch.setattr(loop, "CONVERGED", 0.0)
    model = symmforce.train(alloy_frames(20), output=output, **OPTIONS)
    assert (model.metadata["options"]["time"], model.metadata["training"]["fraction_done"]) == (80, 1)


def test_it_ends_at_the_limit_of_epochs_while_it_still_gains(output, monkeypatch):
    monkeypatch.setattr(loop, "CONVERGED", 100.0)
    assert symmforce.train(alloy_frames(20), output=output, **OPTIONS).metadata["training"]["epochs"] == 30


def test_with_a_budget_or_without_an_output_there_is_one_leg(output):
    for options in ({"output": output, "time": 40}, {}):
        assert symmforce.train(alloy_frames(20), **options, **OPTIONS).metadata["options"]["time"] == 40


def test_an_interruption_keeps_the_first_model_and_the_run_resumes(output, monkeypatch):
    def interrupt(progress):
        if progress.seconds > 60:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "CONVERGED", 100.0)
    with pytest.raises(KeyboardInterrupt):
        symmforce.train(alloy_frames(20), output=output, progress=interrupt, **OPTIONS)
    first = symmforce.load(output).metadata
    assert (first["options"]["time"], first["training"]["fraction_done"]) == (40, 1)
    last = symmforce.train(alloy_frames(20), output=output, resume=True, **OPTIONS).metadata
    assert last["training"]["epochs"] == 30
    assert last["errors"]["train"]["forces"]["mae"] < first["errors"]["train"]["forces"]["mae"]


@pytest.mark.parametrize(
    ("valid", "epochs", "preset", "expected"),
    [
        (20, 500, "deep", "is more data:"),
        (20, 500, "balanced", "is more data, or else --preset deep"),
        (11, 30, "balanced", "is more time"),
        (11, 500, "fast", "--preset balanced"),
        (11, 500, "deep", "--messages 2"),
    ],
)
def test_the_advice_follows_the_errors(valid, epochs, preset, expected):
    metadata = {
        "errors": {"train": {"forces": {"mae": 10}}, "valid": {"forces": {"mae": valid}}},
        "training": {"epochs": epochs, "outcome": "improved"},
        "options": {"preset": preset},
    }
    model = random_model(DEEP_SIZES if preset == "deep" else ODD_SIZES)
    model.sizes, model.metadata = replace(model.sizes, messages=int(preset == "deep")), metadata
    assert expected in advice(model)
    del metadata["errors"]["valid"]
    assert advice(model) is None
