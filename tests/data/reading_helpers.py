"""A small labelled data set, as ASE computes and writes it."""

import io

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

import symmforce

LATTICE = 'Lattice="3.6 0 0 0 3.6 0 0.2 0 3.6"'
VOLUME = 3.6**3


def alloy_frames(count=3):
    frames = []
    for seed in range(count):
        atoms = bulk("Cu", a=3.85, cubic=True)
        atoms.symbols[:2] = "Au"
        atoms.set_cell(atoms.cell @ [[1, 0, 0], [0.08, 1, 0], [0.02, -0.05, 1.02]], scale_atoms=True)
        atoms.rattle(0.1, seed=seed)
        atoms.calc = EMT()
        results = {name: atoms.calc.get_property(name, atoms) for name in ("energy", "forces", "stress")}
        atoms.calc = SinglePointCalculator(atoms, **results)
        frames.append(atoms)
    return frames


def as_text(frames, **options):
    text = io.StringIO()
    ase.io.write(text, frames, "extxyz", **options)
    return text.getvalue()


def dimer(comment, columns="", values=""):
    """The text of one frame of two atoms, with further columns that are the same for both."""
    return f"2\nProperties=species:S:1:pos:R:3{columns} {comment}\nCu 0 0 0 {values}\nCu 1.8 1.8 0 {values}\n"


def saved(folder, content, name="data.xyz"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def assert_same_frames(actual, expected):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.numbers.tolist() == theirs.numbers.tolist()
        assert ours.pbc.tolist() == theirs.pbc.tolist()
        for getter in ("get_positions", "get_cell", "get_potential_energy", "get_forces", "get_stress"):
            np.testing.assert_allclose(getattr(ours, getter)(), getattr(theirs, getter)(), atol=1e-6)


def assert_refused(path, pattern, **options):
    """The message is one short line that names the file and matches."""
    with pytest.raises(symmforce.InputError, match=pattern) as caught:
        symmforce.read(path, **options)
    message = str(caught.value)
    assert message.startswith(str(path))
    assert "\n" not in message
    assert len(message) - len(str(path)) < 250
