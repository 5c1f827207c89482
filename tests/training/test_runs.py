"""Runs that are killed, stopped, resumed, or diverge."""

import csv
import signal
import subprocess
import sys
import time
import warnings

import ase.io
import pytest
import torch
from helpers import TINY, alloy_frames, command_line

import symmforce
from symmforce import DataWarning, InputError
from symmforce.training.checkpoint import read_checkpoint
from symmforce.training.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*the model is unfinished")
OPTIONS = TINY | {"device": "cpu", "threads": 2, "batch_size": 8}
QUICK = OPTIONS | {"report": False}


@pytest.fixture
def data(tmp_path):
    ase.io.write(tmp_path / "data.xyz", alloy_frames(20))
    return tmp_path / "data.xyz"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "model.safetensors"


def history(output):
    with output.with_name("model.history.csv").open() as file:
        return list(csv.DictReader(file))


def interrupt_at(fraction):
    def progress(now):
        if now.fraction >= fraction:
            raise KeyboardInterrupt

    return progress


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("fraction", [0.01, 0.52, 1.0])
def test_an_interrupted_run_leaves_a_model_and_resumes_to_the_same_weights(data, output, fraction):
    with pytest.raises(KeyboardInterrupt):
        symmforce.train(data, output=output, epochs=20, progress=interrupt_at(fraction), **QUICK)
    assert symmforce.load(output).metadata["training"]["epochs"] == pytest.approx(20 * fraction, abs=0.4)
    symmforce.train(data, output=output, resume=True, device="cpu", threads=2)
    assert_same_weights(symmforce.load(output), symmforce.train(data, epochs=20, **QUICK))
    assert [float(row["epoch"]) for row in history(output)] == list(range(21))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_process_survives_kill_sigterm_and_ctrl_c_in_turn(data, output):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (OPTIONS | {"epochs": 200}).items()]
    command, checkpoint = (
        [sys.executable, "-m", "symmforce", "train", data, "-o", output, "--resume", "--no-report", *flags],
        output.with_suffix(".checkpoint"),
    )
    expected = symmforce.train(data, epochs=200, **QUICK)
    for number, status in ((signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            lines = (line for line in process.stderr if "epoch" in line)
            for _ in range(4):  # Each line is a twentieth of the run further.
                next(lines)
            time.sleep(0.013)
            process.send_signal(number)
            assert "Traceback" not in process.stderr.read()
        assert process.returncode == status
        assert not read_checkpoint(checkpoint).finished
        if number != signal.SIGKILL:  # how far the run got depends on timing, but it is past its start
            error = symmforce.load(output).metadata["errors"]["valid"]["forces"]["rmse"]
            assert error < 0.5 * float(history(output)[0]["forces_rmse"])
    subprocess.run(command, check=True, capture_output=True)
    assert_same_weights(symmforce.load(output), expected)


def test_resuming_on_other_data_or_options_is_refused_and_harms_nothing(data, output):
    symmforce.train(data, output=output, epochs=2, **QUICK)
    before = {path: path.read_bytes() for path in output.parent.iterdir()}
    frames = symmforce.read(data)
    frames[3].calc.results["energy"] += 1e-6
    with pytest.raises(InputError, match="other data"):
        symmforce.train(frames, output=output, resume=True)
    with pytest.raises(InputError, match="seed = 0, and cannot go on with 1"):
        symmforce.train(data, output=output, resume=True, seed=1)
    assert {path: path.read_bytes() for path in output.parent.iterdir()} == before
    assert symmforce.train(data, output=output, resume=True, epochs=3).metadata["training"]["epochs"] == 3


def test_nothing_is_replaced_without_overwrite(data, output):
    with pytest.raises(KeyboardInterrupt):
        symmforce.train(data, output=output, epochs=4, progress=interrupt_at(0.5), **QUICK)
    with pytest.raises(InputError, match=r"model\.safetensors: exists already.*--overwrite"):
        symmforce.train(data, output=output)
    output.unlink()
    with pytest.raises(InputError, match="unfinished run; go on with --resume"):
        symmforce.train(data, output=output)
    with pytest.raises(InputError, match="is an input"):
        symmforce.train(data, output=data, overwrite=True)
    symmforce.train(data, output=output, overwrite=True, epochs=1, **QUICK)
    assert len(history(output)) == 2
    output.with_suffix(".checkpoint").unlink()
    with pytest.raises(InputError, match="exists already"):
        symmforce.train(data, output=output, resume=True)


@pytest.mark.parametrize("poison", [torch.nan, 1e6])
@pytest.mark.parametrize("when", [10, 11], ids=["within a round", "at its end"])
def test_a_diverging_step_is_rolled_back_and_reported(data, output, monkeypatch, caplog, poison, when):
    update, calls = Trainer.update, iter(range(10**6))

    def poisoned(trainer, *arguments):
        update(trainer, *arguments)
        if next(calls) == when:
            trainer.model.mlp.first.data.fill_(poison)

    monkeypatch.setattr(Trainer, "update", poisoned)
    symmforce.train(data, output=output, epochs=60, **QUICK)
    rows = history(output)
    assert caplog.text.count("Rolled back to step 9") == int(rows[-1]["rollbacks"]) == 1
    assert float(rows[-1]["valid_loss"]) < 0.5 * float(rows[0]["valid_loss"])


def test_an_absurd_learning_rate_is_halved_at_each_rollback_and_never_spoils_the_model(data, output, caplog):
    seen = []
    model = symmforce.train(data, output=output, epochs=30, learning_rate=1e4, progress=seen.append, **QUICK)
    first, last = seen[0].latest, seen[-1].latest
    assert caplog.text.count("diverged") == last.rollbacks > 5
    assert 0 < last.learning_rate < 1e4 / 2**5
    best = min((progress.latest for progress in seen), key=lambda record: record.valid_loss)
    kept = [p.latest for p in seen if p.latest.valid_loss <= 1.1 * best.valid_loss][-1]
    assert model.metadata["errors"]["valid"]["forces"]["rmse"] == pytest.approx(kept.forces_rmse, rel=1e-3)
    assert kept.valid_loss <= 1.1 * first.valid_loss


def test_a_resume_with_larger_batches_goes_on_from_the_same_epoch(output, monkeypatch):
    """As on more processes."""
    frames, options, fractions = alloy_frames(40), TINY | {"output": output, "report": False}, []
    monkeypatch.setattr("symmforce.training.trainer.BATCH_ATOMS", 16)
    with pytest.raises(KeyboardInterrupt):
        symmforce.train(frames, epochs=10, progress=interrupt_at(0.51), **options)
    monkeypatch.setattr("symmforce.training.trainer.BATCH_ATOMS", 32)
    symmforce.train(frames, resume=True, progress=lambda now: fractions.append(now.fraction), **options)
    assert fractions[0] == pytest.approx(0.51)


def test_a_second_run_on_one_output_is_refused_while_the_first_goes_on(data, output):
    refusals = []

    def start_another(now):
        if not refusals:
            with pytest.raises(InputError, match="another run is writing there") as refusal:
                symmforce.train(data, output=output, overwrite=True, epochs=1, **QUICK)
            refusals.append(refusal)

    symmforce.train(data, output=output, epochs=3, progress=start_another, **QUICK)
    assert len(refusals) == 1
    assert len(history(output)) == 4
    assert not list(output.parent.glob("*.lock"))


def test_an_unfinished_model_says_so_whenever_it_is_loaded(data, output):
    with pytest.raises(KeyboardInterrupt):
        symmforce.train(data, output=output, epochs=20, progress=interrupt_at(0.5), **QUICK)
    for load in (symmforce.load, symmforce.SymmForceCalculator):
        with pytest.warns(DataWarning, match=r"model\.safetensors: the model is unfinished: .* at 50%"):
            load(output)
    symmforce.train(data, output=output, resume=True)
    with warnings.catch_warnings(action="error"):
        symmforce.load(output)


def test_a_model_that_has_learned_nothing_says_so_whenever_it_is_loaded(data, output):
    with pytest.warns(DataWarning, match="the model is no better than its untrained start$"):
        symmforce.train(data, output=output, epochs=1, learning_rate=1e-9, **QUICK)
    with pytest.warns(DataWarning, match="the model is no better than its untrained start$"):
        symmforce.load(output)


def test_a_diverged_fit_exits_with_1(data, output, monkeypatch, capsys):
    words = ["train", str(data), "-o", str(output), "--epochs=3", "--learning-rate=1e9", "--no-report"]
    assert "comes from a fit that diverged" in command_line(words, monkeypatch, capsys, status=1).err
    with pytest.warns(DataWarning, match="no better than its untrained start, and .* diverged"):
        symmforce.load(output)


def test_the_report_of_a_replaced_model_does_not_stay(data, output):
    symmforce.train(data, output=output, epochs=2, **OPTIONS)
    assert output.with_name("model.report.html").exists()
    symmforce.train(data, output=output, epochs=2, overwrite=True, **QUICK)
    assert not output.with_name("model.report.html").exists()
