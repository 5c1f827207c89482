"""The manual's commands and programs, run as they stand."""

import re
import runpy
import shlex
import shutil

import ase.io
import pytest
from helpers import ROOT, command_line

import symmforce


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)


def follow(page, monkeypatch, capsys):
    """Run a page, and return the names that its programs define and what its commands print."""
    names, printed = {}, []
    for language, text in blocks(page):
        if language == "python":
            exec(text, names)
        else:
            printed += [
                command_line(shlex.split(line)[1:], monkeypatch, capsys) for line in text.splitlines()
            ]
    return names, printed


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "data" / "CuAgAu.xyz", tmp_path)
    _, printed = follow("docs/tutorial.md", monkeypatch, capsys)
    assert sum("atom with index" in each.err for each in printed) == 1
    before, after = re.findall(r"test +forces +10 of 10 +([\d.]+)", "".join(each.out for each in printed))
    assert float(after) < float(before) / 2
    assert {"alloy.report.html", "better-on-slabs.html", "better.so"} <= {f.name for f in tmp_path.iterdir()}


def test_the_page_on_python(tmp_path, monkeypatch):
    pytest.importorskip("dftd3", reason="the page adds dispersion with it")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "data", "data")
    symmforce.train(symmforce.read("data/ethanol.xyz")[::3], epochs=30, preset="fast").save(
        "model.safetensors"
    )
    names = {}
    for _, text in blocks("docs/python.md"):
        exec(text, names)
    assert 3000 < names["frequencies"][-1].real < 4000  # the O-H stretch
    assert -0.5 < names["with_dispersion"] - names["calculator"].get_potential_energy(names["atoms"]) < -0.05


def test_the_page_on_charges(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    ase.io.write("data/ethanol.xyz", symmforce.read(ROOT / "data" / "ethanol.xyz")[::3])
    names, _ = follow("docs/charges.md", monkeypatch, capsys)
    assert names["charges"][names["atoms"].numbers == 8] < 0
    assert names["infrared"].intensities[-1] > 0
    assert "symmforce_dipole" in ase.io.read("run.xyz").info


def test_the_runs_with_which_the_pages_begin(tmp_path, monkeypatch, capsys):
    """Each prints the rows that its page shows, and its report has the picture."""
    manual = runpy.run_path(ROOT / "scripts" / "manual_runs.py")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "data", "data")
    for name in manual["PAGES"]:
        text = (ROOT / "docs" / f"{name}.md").read_text("utf-8")
        (block,) = manual["EXAMPLE"].findall(text)
        printed = "".join(
            command_line(words, monkeypatch, capsys).out for words in manual["commands_in"](block)
        )
        assert set(re.findall(r"^\S.*?(?=  )", block, re.M)) == set(
            re.findall(r"^\S.*?(?=  )", printed, re.M)
        )
        for source, description, _ in manual["PICTURE"].findall(text):
            assert manual["picture_in"](tmp_path / source, description).startswith(b"\x89PNG")


def test_every_link_leads_to_a_page_and_a_heading():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        ):
            if target.endswith("reference.md"):  # MkDocs makes that page, and checks the links to it.
                continue
            text = (page.parent / target if target else page).read_text("utf-8", errors="replace")
            headings = [
                re.sub(r"[^\w -]", "", line).lower().replace(" ", "-")
                for line in re.findall(r"^#+ (.*)", text, re.M)
            ]
            assert not anchor or anchor in headings, f"{page.name}: {target}#{anchor}"
