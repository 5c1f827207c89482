"""Reactions, whose direct barriers come from Sella and from ASE's vibrations."""

from functools import partial
from pathlib import Path

import ase.io
import numpy as np
from ase.calculators.calculator import Calculator

from scripts.answers.reactions import CASES as REACTIONS
from scripts.answers.reactions import teachers_own
from scripts.panel.case import ENERGY, Case, Row, row_of

NAMES = "keto-enol isonitrile cyclobutene amide formic-dimer Pt-exchange W-vacancy Si-vacancy"


def direct(name: str, teacher: Calculator, model: Path, answer: dict) -> dict:
    path, example = ase.io.read(model.with_suffix(".neb.xyz"), ":"), REACTIONS[name]()[0][0]
    top = int(np.argmax(answer["path"]["energies"]))
    end, saddle = (np.array(teachers_own(path[k], example, lambda: teacher, bool(k))) for k in (0, top))
    return {"barrier": (saddle - end)[0], "free_energy_barrier": (saddle - end)[1]}


def rows(answer: dict, theirs: dict) -> list[Row]:
    return [
        row_of(answer, "barrier", key, answer[key]["value"], theirs[key], ENERGY)
        for key in ("barrier", "free_energy_barrier")
    ]


def case(name: str) -> Case:
    return Case(
        "neb", lambda: REACTIONS[name]()[0], lambda: REACTIONS[name]()[1](), partial(direct, name), rows
    )


CASES = {name: case(name) for name in NAMES.split()}
