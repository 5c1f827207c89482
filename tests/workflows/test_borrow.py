"""Borrowed labels. The real labels are EMT's, and the baselines are EMT with faults that are known."""

import logging
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from helpers import alloy, alloy_frames, command_line, labelled

import symmforce
from symmforce import DataWarning, InputError
from symmforce.data.frame import Frame
from symmforce.data.reading import load_frames
from symmforce.teachers import named
from symmforce.teachers.calls import Call
from symmforce.teachers.query import Query
from symmforce.teachers.source import CalculatorSource
from symmforce.teachers.teacher import Teacher
from symmforce.training.fit import fit, with_steps
from symmforce.training.plan import Plan
from symmforce.workflows.borrow import run as borrowing
from symmforce.workflows.borrow import transfer
from symmforce.workflows.borrow.baseline import Baseline
from symmforce.workflows.borrow.correction import Pair, best_scale
from symmforce.workflows.borrow.trial import Blend
from symmforce.workflows.learn import student
from symmforce.workflows.learn.loop import affordable_labels

# With these caps the steps end every fit and the pool, so no result depends on the machine's speed.
OPTIONS = {"preset": "fast", "threads": 1, "epochs": 12, "report": False}
SOFT = """
from ase.calculators.emt import EMT

class Soft(EMT):
    def calculate(self, atoms, properties, changes):
        with open({log!r}, "a") as log:
            log.write("call\\n")
        super().calculate(atoms, properties, changes)
        self.results = {{name: 0.8 * value for name, value in self.results.items()}}
        self.results["energy"] += 3.0 * len(atoms)
        self.results["free_energy"] = self.results["energy"]
"""


@pytest.fixture(autouse=True)
def small(monkeypatch, tmp_path):
    caps = {"STEPS": 120, "EPOCHS": 1, "MEMBERS": 2, "ATOMS_PER_SECOND": 2, "PRETRAINING_EPOCHS": 20}
    for name, value in caps.items():
        monkeypatch.setattr(borrowing, name, value)
    monkeypatch.setattr(transfer, "TUNING_STEPS", 60)
    monkeypatch.setattr(transfer, "TUNING_EPOCHS", 1)
    monkeypatch.chdir(tmp_path)
    Path("soft.py").write_text(SOFT.format(log=str(tmp_path / "calls")))


def force_error(model, frames):
    pairs = zip(model.predict(frames), frames, strict=True)
    return 1000 * np.sqrt(
        np.mean([(results["forces"] - atoms.get_forces()) ** 2 for results, atoms in pairs])
    )


def calls():
    return len(Path("calls").read_text().split())


def test_a_last_fit_that_cannot_beat_its_fitted_start_has_no_shortcoming(monkeypatch):
    monkeypatch.setattr("symmforce.training.loop.IMPROVEMENT", 0.0)
    model = symmforce.train(alloy_frames(4), baseline="soft.py:Soft", **OPTIONS | {"epochs": 1})
    assert model.metadata["options"]["borrowing"]["frames"]
    assert model.metadata["training"]["outcome"] == "improved"


def test_a_soft_baseline_lowers_the_error_and_its_frames_never_pass_for_real():
    real, test = alloy_frames(4), [labelled(alloy(seed)) for seed in range(100, 120)]
    model = symmforce.train(
        real, baseline="soft.py:Soft", output="model.safetensors", batch_size=3, **OPTIONS
    )
    plain = symmforce.train(real, **OPTIONS | {"epochs": 150})
    record, errors = model.metadata["options"]["borrowing"], model.metadata["errors"]
    assert force_error(model, test) < 0.6 * force_error(plain, test)
    assert record["scale"] == pytest.approx(1 / 0.8, rel=0.05)
    assert errors["train"]["frames"] == 4 and record["frames"] == 180
    assert 0.45 < errors["valid"]["forces"]["rmse"] / force_error(model, test) < 2
    gaps = [
        results["energy"] - atoms.get_potential_energy()
        for results, atoms in zip(model.predict(test), test, strict=True)
    ]
    assert np.mean(np.abs(gaps)) / 8 < 0.02

    pool = [
        atoms for atoms in ase.io.read("model.borrowed.xyz", ":") if atoms.info["symmforce_baseline_pool"]
    ]
    assert len(pool) == 180 and pool[0].calc is None
    np.testing.assert_allclose(
        pool[0].arrays["symmforce_borrowed_forces"], EMT().get_forces(pool[0]), atol=0.1
    )
    with pytest.raises(InputError, match="no frame has an energy"):
        symmforce.train("model.borrowed.xyz", epochs=1)


def test_a_resumed_run_repeats_no_call(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    arguments = OPTIONS | {"baseline": "soft.py:Soft", "output": "model.safetensors", "resume": True}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Baseline, "keep_borrowed", interrupt)
        symmforce.train(alloy_frames(4), **arguments)
    assert calls() == 184
    with pytest.raises(InputError, match="another baseline"):
        symmforce.train(alloy_frames(4), **arguments | {"baseline": "emt"})
    with pytest.raises(InputError, match="another set"):
        symmforce.train(alloy_frames(5), **arguments)
    with pytest.raises(InputError, match="go on with --resume"):
        symmforce.train(alloy_frames(4), **arguments | {"resume": False})
    with pytest.raises(KeyboardInterrupt):
        symmforce.train(alloy_frames(4), progress=lambda now: now.fraction > 0.5 and interrupt(), **arguments)
    with pytest.raises(InputError, match="another baseline"):
        symmforce.train(alloy_frames(4), **arguments | {"baseline": "emt"})
    model = symmforce.train(alloy_frames(4), output="model.safetensors", resume=True, report=False)
    assert calls() == 184
    assert (
        model.metadata["training"]["epochs"] == 12 and model.metadata["options"]["borrowing"]["frames"] == 180
    )


class Noise(Calculator):
    implemented_properties = ("energy", "forces")

    def calculate(self, atoms, properties, changes):
        self.results = {"energy": 0.0, "forces": np.random.default_rng(0).normal(size=(len(atoms), 3))}


def test_a_useless_baseline_is_dropped_and_gives_the_plain_fit(caplog, monkeypatch):
    monkeypatch.setattr("cloudpickle.dumps", lambda _: 1 / 0)  # It is then called in this process.
    with caplog.at_level(logging.WARNING):
        model = symmforce.train(alloy_frames(6), baseline=Noise(), **OPTIONS)
    assert "does not help, since its forces are unlike" in caplog.text
    plain = symmforce.train(alloy_frames(6), **OPTIONS)
    assert model.metadata["errors"] == plain.metadata["errors"]


@pytest.mark.parametrize("has_the_real_frames", [True, False])
def test_cheap_labels_from_a_file_serve_as_a_baseline(has_the_real_frames, monkeypatch, capsys):
    cheap = [labelled(alloy(seed)) for seed in range(0 if has_the_real_frames else 4, 80)]
    for atoms in cheap:
        energy, forces = 0.8 * atoms.get_potential_energy() + 24, 0.8 * atoms.get_forces()
        atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=forces)
    ase.io.write("cheap.xyz", cheap)
    ase.io.write("real.xyz", [labelled(alloy(seed)) for seed in range(4)])
    monkeypatch.setattr(borrowing, "EPOCHS", 8)
    command = "train real.xyz --baseline-data cheap.xyz --preset fast --threads 1 --epochs 30 --no-report"
    command_line(command.split(), monkeypatch, capsys)
    model, test = symmforce.load("model.safetensors"), [labelled(alloy(seed)) for seed in range(100, 120)]
    assert model.metadata["options"]["borrowing"]["frames"] == 76
    assert force_error(model, test) < 0.7 * force_error(
        symmforce.train("real.xyz", **OPTIONS | {"epochs": 150}), test
    )


def test_a_failure_or_a_crash_costs_one_frame():
    Path("faulty.py").write_text(
        "import os\nfrom ase.calculators.emt import EMT\n"
        "class Faulty(EMT):\n"
        "    def calculate(self, atoms, *rest):\n"
        "        print('noise', flush=True)\n"
        "        if len(atoms) == 2: os._exit(7)\n"
        "        if len(atoms) == 3: raise RuntimeError('no convergence')\n"
        "        super().calculate(atoms, *rest)\n"
    )
    structures = [bulk("Cu").repeat((count, 1, 1)) for count in (1, 2, 3, 4, 5)]
    with Teacher(CalculatorSource("faulty.py:Faulty"), workers=2) as teacher:
        answers = list(teacher.answers(map(Call, structures)))
    failures = [None, "its process ended with status 7", "RuntimeError: no convergence", None, None]
    assert [answer.failure for answer in answers] == failures
    assert answers[4].atoms.info["energy"] == pytest.approx(EMT().get_potential_energy(structures[4]))


def test_two_ways_to_label_are_blended_by_the_inverse_of_their_variances():
    first, second = np.random.default_rng(0).normal(size=(2, 20_000, 3))
    blend = Blend.of([{"forces": 2 * first}], [{"forces": second}])
    assert blend[:3] == pytest.approx((0.8, 0.8**0.5, 2), rel=0.02)


def test_a_model_of_the_baseline_that_is_tuned_beats_a_fit_to_the_real_frames_alone():
    real, test = load_frames(alloy_frames(2)), [labelled(alloy(seed)) for seed in range(100, 120)]
    cheap = load_frames([labelled(alloy(seed)) for seed in range(2, 80)])
    plan = Plan.of(preset="fast", threads=1, cutoff=5.0)
    pretrained = transfer.Pretrained.on(cheap, 0.8, plan, 400, None)  # It is a fifth too soft.
    tuned = force_error(pretrained.tuned(real, None), test)
    assert tuned < 0.6 * force_error(pretrained.model, test)
    assert tuned < 0.6 * force_error(fit(real, with_steps(plan, real, 400)), test)


def test_the_scale_is_that_of_least_squares_unless_the_forces_are_unlike():
    rng = np.random.default_rng(0)
    forces, noise = rng.normal(size=(2, 3000, 3))

    def scale(cheap):
        return best_scale([Pair(*(Frame(Atoms("H3000"), {"forces": each}) for each in (forces, cheap)))])

    assert scale(0.5 * forces) == pytest.approx(2)
    assert scale(forces + 0.5 * noise) == pytest.approx(0.8, abs=0.02)
    assert scale(-forces) == scale(forces + 2 * noise) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "emt", "baseline_data": "x.xyz"}, "not both"),
        ({"pool_temperature": 900}, "--baseline names"),
        ({"baseline": "dftb"}, "gpaw, pyscf, xtb, sevennet, sevennet-l3i5, chgnet, emt, FILE.py:NAME"),
        ({"baseline": "chgnet"}, "pip install chgnet"),
        ({"baseline": "emt", "pool_start": bulk("Ag")}, "holds Ag"),
    ],
)
def test_what_cannot_work_is_refused(options, message, monkeypatch):
    monkeypatch.setattr(named, "find_spec", lambda package: package == "ase")
    with pytest.raises(InputError, match=message):
        symmforce.train(alloy_frames(4), **OPTIONS, **options)


def test_one_frame_cannot_judge_a_baseline():
    with pytest.raises(InputError, match="at least two"):
        symmforce.train(alloy_frames(1), baseline="emt", **OPTIONS)


@pytest.mark.long
def test_learn_fits_a_pool_and_keeps_it_apart_from_the_labels(monkeypatch):
    monkeypatch.setattr(student, "BORROWING_STEPS", 100)
    monkeypatch.setattr(student, "MEMBERS", 1)
    options = {"temperature": 600, "steps": 200, "preset": "fast", "threads": 1, "max_labels": 6}
    with pytest.warns(DataWarning, match="max_labels"):
        plain, model = (
            symmforce.learn(alloy(0), "emt", f"{name}.safetensors", baseline=baseline, **options)
            for name, baseline in (("plain", None), ("model", "soft.py:Soft"))
        )
    assert len(ase.io.read("model.labels.xyz", ":")) == 6 and calls() == 186
    test = [labelled(alloy(0, rattle=0.1 + 0.001 * step)) for step in range(5)]
    assert force_error(model, test) < 0.7 * force_error(plain, test)


def test_the_limit_of_labels_follows_the_teachers_cost():
    limits = [affordable_labels([Query(info={"learn_seconds": seconds})]) for seconds in (600, 1.0, 0.01)]
    assert (affordable_labels([]), *limits) == (300, 300, 900, 2000)
