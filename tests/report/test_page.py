from html.parser import HTMLParser

import ase.io
import numpy as np
import pytest
from ase import Atoms
from helpers import TINY, alloy, alloy_frames, labelled, random_model

import symmforce
from symmforce import InputError
from symmforce.workflows.test import score


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.images, self.rows, self.cell = set(), {}, [], False
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.cell = tag == "td"
        if tag == "img":
            self.images[dict(attributes)["alt"]] = dict(attributes)["src"]
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, text):
        if self.cell and text.strip():
            self.rows[-1].append(text)


def test_it_holds_every_plot_finds_the_faulty_frame_and_keeps_names_as_text(trained, tmp_path):
    frames, name = alloy_frames(15, 900), "<script>alert(1)</script> $\\frac$ & é"
    frames[11].calc.results["forces"][0] += 2
    frames[11].info["config_type"] = name.replace("\\", "")
    ase.io.write(data := tmp_path / "a&amp;b.xyz", frames)
    trained.save(model := tmp_path / "&lt;b.safetensors")
    errors = score(model, data, tmp_path / "report.html")[1]
    page = Page(tmp_path / "report.html")
    ours = "html meta style title h1 h2 h3 p strong br img div table tr th td"
    assert page.tags <= set(ours.split())
    assert len(page.images) == 6
    assert all(source.startswith("data:image/png;base64,iVBOR") for source in page.images.values())
    worst = next(row for row in page.rows if row[:1] == [str(data)])
    assert worst[1:4] == ["11", "test", frames[11].info["config_type"]]
    by_element = [row for row in page.rows if row[:1] in (["Cu"], ["Au"])]
    squares = [float(row[3].split("/")[0]) ** 2 for row in by_element]
    mean = np.average(squares, weights=[int(row[2]) for row in by_element])
    assert np.sqrt(mean) == pytest.approx(errors["forces"]["rmse"], rel=0.01)
    for target, message in ((tmp_path / "report.html", "exists already"), (data, "is an input")):
        with pytest.raises(InputError, match=message):
            score(model, data, target)


def test_training_on_energies_alone_writes_one_and_replaces_none(tmp_path):
    frames = [labelled(alloy(seed), ["energy"]) for seed in range(20)]
    (tmp_path / "mine.report.html").write_text("mine")
    with pytest.raises(InputError, match=r"mine\.report\.html: exists already"):
        symmforce.train(frames, output=tmp_path / "mine.safetensors", epochs=2, **TINY)
    symmforce.train(frames, output=tmp_path / "model.safetensors", epochs=2, **TINY)
    page = Page(tmp_path / "model.report.html")
    assert set(page.images) == {
        "A frame",
        "Learning curves",
        "Parity plots",
        "Dimer curves",
        "Radial functions",
    }
    assert [row[:2] for row in page.rows[1:3]] == [["train", "19"], ["valid", "1"]]


def test_a_model_with_no_history_on_an_atom_with_no_neighbours(tmp_path):
    random_model().save(tmp_path / "model.safetensors")
    score(tmp_path / "model.safetensors", labelled(Atoms("Cu")), tmp_path / "report.html")
    assert set(Page(tmp_path / "report.html").images) == {
        "A frame",
        "Parity plots",
        "Dimer curves",
        "Radial functions",
    }
