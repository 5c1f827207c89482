import json

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from helpers import alloy_frames, labelled

from symmforce.data.checks.summary import summarize
from symmforce.data.reading import load_frames
from symmforce.results import as_plain


def test_a_crystal_is_described_by_its_known_geometry():
    crystal = labelled(bulk("Cu", a=3.6, cubic=True), ("energy", "forces"))
    summary = json.loads(json.dumps(as_plain(summarize(load_frames([crystal, Atoms("Au")]), cutoff=3.0))))
    assert (summary["frames"], summary["elements"], summary["isolated_atoms"]) == (2, {"Cu": 4, "Au": 1}, 1)
    assert summary["labels"] == {"energy": 1, "forces": 1, "stress": 0}
    assert summary["periodicity"] == {"bulk": 1, "molecule": 1}
    assert summary["shortest_distances"] == {"Cu-Cu": pytest.approx(3.6 / np.sqrt(2))}
    assert summary["neighbors_per_atom"] == {"min": 0, "mean": 9.6, "max": 12}
    assert summary["ranges"]["energy"]["max"] == pytest.approx(crystal.get_potential_energy() / 4)


def test_duplicates_and_outliers_are_named():
    frames = alloy_frames(30)
    clean = as_plain(summarize(load_frames(frames)))
    assert clean["duplicates"] == clean["outliers"] == []
    frames.append(labelled(frames[1][::-1]))
    frames[4].calc.results["energy"] += 40
    frames[6].calc.results["forces"] *= 100
    summary = as_plain(summarize(load_frames(frames)))
    assert summary["duplicates"] == [["frames, frame 2", "frames, frame 31"]]
    assert [outlier["frame"] for outlier in summary["outliers"]] == ["frames, frame 5", "frames, frame 7"]
