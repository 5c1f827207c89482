import re
import warnings

import numpy as np
import pytest
from ase.build import bulk
from helpers import TINY, alloy_frames, labelled

import symmforce


def warnings_after(label, change, every=4):
    frames = alloy_frames(48)
    for index, atoms in enumerate(frames):
        atoms.info["config_type"] = "good" if index % every else "odd"
        if index % every == 0:
            atoms.calc.results[label] = change(atoms.calc.results[label])
    with warnings.catch_warnings(record=True, action="always") as caught:
        symmforce.train(frames, epochs=30, **TINY)
    return [str(warning.message) for warning in caught if warning.category is symmforce.DataWarning]


def test_clean_labels_raise_no_doubt():
    assert warnings_after("stress", lambda stress: stress) == []


@pytest.mark.parametrize(
    ("label", "change", "expected"),
    [
        ("forces", lambda forces: -forces, "the forces [^(]* the opposite sign( \\(|$)"),
        ("stress", lambda stress: -stress, "the stresses [^(]* the opposite sign( \\(|$)"),
        ("stress", lambda stress: stress[[0, 1, 2, 5, 4, 3]], "with the shear components yz and xy swapped"),
        (
            "stress",
            lambda stress: stress[[0, 1, 2, 5, 3, 4]],
            "with the shear components swapped to xz xy yz",
        ),
    ],
)
def test_a_config_type_in_another_convention_is_named(label, change, expected):
    # Wrong validation frames may also make the model look no better than its start.
    (message,) = (each for each in warnings_after(label, change) if "untrained start" not in each)
    assert "config_type 'odd'" in message
    assert re.search(expected, message)


@pytest.mark.parametrize(("label", "noun"), [("forces", "forces"), ("stress", "stresses")])
def test_a_whole_set_with_the_opposite_sign_is_noticed(label, noun):
    messages = warnings_after(label, lambda values: -values, every=1)
    assert any(f"the {noun}" in message and "opposite sign" in message for message in messages)


@pytest.mark.parametrize("sign", [1, -1])
def test_flipped_stresses_of_ideal_crystals_are_noticed_though_they_have_no_forces_to_contradict(sign):
    frames = [labelled(bulk("Cu", a=a)) for a in np.linspace(3.3, 3.9, 30)]
    for atoms in frames:
        atoms.calc.results["stress"] *= sign
    with warnings.catch_warnings(record=True, action="always") as caught:
        symmforce.train(frames, epochs=30, **TINY)
    assert any(re.search("the stresses .* opposite sign", str(each.message)) for each in caught) == (sign < 0)
