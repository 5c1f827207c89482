"""Real processes under torchrun, on the loopback interface."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from helpers import ROOT, TINY, alloy, alloy_frames, labelled

import symmforce
from symmforce.errors import LostProcessError
from symmforce.training.checkpoint import read_checkpoint
from symmforce.training.processes import Processes
from symmforce.training.trainer import Trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")

OPTIONS = TINY | {"device": "cpu", "dtype": "float64"}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]

# Each rank notes its frames and the first gradient, for a batch of everything, and then trains on.
SPY = """
import json, sys, symmforce
from symmforce.training.trainer import Trainer

seen, update = {}, Trainer.update

def spy(trainer, *arguments):
    seen.setdefault("gradient", trainer.gradient.tolist())
    seen["edges"] = [len(example.neighborhoods.pair) for example in trainer.examples.shard]
    seen["rank"] = trainer.examples.processes.rank
    return update(trainer, *arguments)

Trainer.update = spy
model = symmforce.train("data.xyz", **json.loads(sys.argv[1]))
seen |= {"errors": model.metadata["errors"], "weights": model.mlp.first.tolist()}
"""


@pytest.fixture
def torchrun(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def start(*arguments):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, *arguments]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        return subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    return start


def uneven_frames():
    """An odd number, of many sizes. One alone has silver and a stress, and some are molecules."""
    frames = [labelled(alloy(k, repeat=(1, 1, 1 + k % 3)), ["energy", "forces"][k % 2 :]) for k in range(7)]
    lone = Atoms("H")
    lone.calc = SinglePointCalculator(lone, energy=-10.0)
    return [
        *frames,
        labelled(alloy(9, (29, 47))),
        lone,
        *symmforce.read(ROOT / "data" / "ethanol.xyz")[::25][:12],
    ]


@pytest.mark.filterwarnings("ignore::symmforce.DataWarning")
def test_two_ranks_give_the_gradient_of_one_and_each_holds_half_the_work(torchrun, tmp_path, monkeypatch):
    ase.io.write("data.xyz", uneven_frames())
    options = json.dumps(
        OPTIONS | {"messages": 1, "charges": True, "epochs": 1, "batch_size": 100, "valid_fraction": 0}
    )
    (tmp_path / "spy.py").write_text(SPY + "json.dump(seen, open(f\"{seen['rank']}.json\", 'w'))")
    with torchrun("spy.py", options) as process:
        monkeypatch.setattr(sys, "argv", ["spy.py", options])
        monkeypatch.setattr(Trainer, "update", Trainer.update)  # puts it back
        exec(SPY, alone := {})
        assert process.wait(200) == 0, process.stdout.read()
    one, (first, second) = alone["seen"], (json.loads((tmp_path / f"{k}.json").read_text()) for k in (0, 1))
    assert np.abs(one["gradient"]).max() > 0.01
    np.testing.assert_allclose(first["gradient"], one["gradient"], rtol=1e-7, atol=1e-10)
    assert [first[name] for name in ("gradient", "weights", "errors")] == [
        second[name] for name in ("gradient", "weights", "errors")
    ]
    assert sorted(first["edges"] + second["edges"]) == sorted(one["edges"])
    assert (len(first["edges"]), len(second["edges"])) == (11, 10)
    assert sum(first["edges"]) == pytest.approx(sum(second["edges"]), rel=0.1)
    assert first["errors"]["train"]["frames"] == 21


def has_kept_a_step():
    return Path("model.checkpoint").exists() and read_checkpoint("model.checkpoint").snapshot.history[-1].step


@pytest.mark.long
def test_a_killed_rank_ends_the_job_and_a_timed_run_resumes(torchrun):
    ase.io.write("data.xyz", alloy_frames(21))
    command = "-m", "symmforce", "train", "data.xyz", "--resume", "--no-report", "--batch-size=2", *FLAGS
    with torchrun(*command, "--time=40") as process:
        next(line for line in process.stdout if "epoch" in line and has_kept_a_step())
        workers = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        os.kill(int(workers[-1]), signal.SIGKILL)
        process.stdout.read()
        assert process.wait(60) != 0
    stopped = read_checkpoint("model.checkpoint")
    last = stopped.snapshot.history[-1]
    assert not stopped.finished
    assert last.step > 0
    with torchrun(*command, f"--time={last.seconds + 1}") as process:
        printed = process.stdout.read()
        assert process.wait(60) == 0, printed
    for line in (f"Resuming from step {last.step} ", "in 2 processes", "Wrote model.safetensors"):
        assert printed.count(line) == 1
    model, finished = symmforce.load("model.safetensors"), read_checkpoint("model.checkpoint")
    assert finished.finished
    assert model.metadata["training"]["seconds"] == pytest.approx(last.seconds + 1, abs=0.9)
    assert (
        model.metadata["errors"]["valid"]["forces"]["rmse"] < 0.5 * finished.snapshot.history[0].forces_rmse
    )
    torch.testing.assert_close(model.mlp.first, finished.model.mlp.first)


def test_a_frame_that_one_rank_refuses_is_reported_once_and_hangs_nothing(torchrun):
    ase.io.write("data.xyz", alloy_frames(6))
    ase.io.write("valid.xyz", [*alloy_frames(1), *alloy_frames(1, numbers=(47,))])
    with torchrun("-m", "symmforce", "train", "data.xyz", "--valid=valid.xyz", *FLAGS) as process:
        printed = process.communicate(timeout=120)[0]
    assert process.returncode != 0
    assert len(re.findall("Error: on rank 1: valid.xyz, frame 2 holds Ag", printed)) == 1


def test_a_users_own_process_group_is_never_sent_anything(torchrun, tmp_path):
    """It stands for an NCCL group, which takes no CPU tensors."""
    ase.io.write("data.xyz", alloy_frames(8))
    program = f"""
import symmforce
from torch import distributed

distributed.init_process_group("gloo")
symmforce.train("data.xyz", epochs=2, **{OPTIONS})
assert distributed.group.WORLD._get_sequence_number_for_group() == 0
distributed.destroy_process_group()
"""
    (tmp_path / "program.py").write_text(program)
    with torchrun("program.py") as process:
        assert process.wait(200) == 0, process.stdout.read()


@pytest.mark.parametrize(
    ("message", "raised"),
    [("Connection closed by peer [127.0.0.1]", LostProcessError), ("CUDA out of memory", RuntimeError)],
)
def test_only_a_lost_connection_is_reported_as_a_dead_process(message, raised, monkeypatch):
    monkeypatch.setattr("torch.distributed.new_group", Mock())
    monkeypatch.setattr("torch.distributed.all_reduce", Mock(side_effect=RuntimeError(message)))
    with pytest.raises(raised) as caught:
        Processes(0, 2).sum([torch.ones(1)])
    assert caught.type is raised
