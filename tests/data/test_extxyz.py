import bz2
import gzip
import lzma
import re

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from data.reading_helpers import (
    LATTICE,
    alloy_frames,
    as_text,
    assert_refused,
    assert_same_frames,
    dimer,
    saved,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import symmforce
from symmforce.data.formats import read_structures

FRAMES = alloy_frames()
CLEAN = as_text(FRAMES)
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}


def before_lattice(text):
    return CLEAN.replace("Lattice", f"{text} Lattice")


def with_lattice(template):
    return re.sub(r'Lattice="(.*?)"', lambda match: "Lattice=" + template % tuple(match[1].split()), CLEAN)


def with_line(number, text):
    lines = CLEAN.splitlines()
    lines[number - 1] = text
    return "\n".join(lines) + "\n"


SAME = {
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": re.sub(" +", "\t", CLEAN),
    "no final newline": CLEAN.rstrip(),
    "blank lines": "\n" + CLEAN.replace("\n4\n", "\n \n\n4\n") + "\n\n",
    "joined with marks": CLEAN.replace("\n4\n", "\n\ufeff4\n"),
    "fortran": re.sub(
        r"-?\d+\.\d+(e-\d+)?", lambda match: f"{float(match[0]):.12E}".replace("E", "D"), CLEAN
    ),
    "typographic minus": CLEAN.replace(" -", " −"),
    "lower case": CLEAN.lower(),
    "upper case": CLEAN.upper(),
    "spaced equals": CLEAN.replace("=", " = "),
    "single quotes": CLEAN.replace('"', "'"),
    "braces": re.sub(r'"(.*?)"', r"{\1}", CLEAN),
    "quoted scalars": re.sub(r"(energy|Properties)=(\S+)", r'\1="\2"', CLEAN),
    "commas": CLEAN.replace(" energy", ", energy").replace(" stress", ", stress"),
    "nested lattice": with_lattice("[[%s, %s, %s], [%s, %s, %s], [%s, %s, %s]]"),
    "printed lattice": with_lattice('"[[%s %s %s] [%s %s %s] [%s %s %s]]"'),
    "no pbc": CLEAN.replace(' pbc="T T T"', ""),
    "numeric pbc": CLEAN.replace('"T T T"', '"1 1 1"'),
    "one pbc": CLEAN.replace('"T T T"', "True"),
    "atomic numbers": CLEAN.replace("species:S", "Z:I").replace("Cu ", "29 ").replace("Au ", "79 "),
    "species last": re.sub(r"(?m)^(Cu|Au)(.*)", r"\2 \1", CLEAN).replace(
        "species:S:1:pos:R:3:forces:R:3", "pos:R:3:forces:R:3:element:S:1"
    ),
    "empty string": before_lattice('note=""'),
    "empty value": before_lattice("note="),
    "apostrophes": before_lattice("a=5' b=it's"),
    "windows folder": before_lattice('a=C:\\runs\\ b="C:\\my runs\\"'),
    "label inside a string": before_lattice('note="old \\"run\\" energy=5"'),
    "latin-1 remark": before_lattice('note="réseau Å"').encode("latin-1"),
}


@pytest.mark.parametrize("kind", SAME)
@pytest.mark.filterwarnings("error")
def test_other_spellings_give_the_same_frames(tmp_path, kind):
    assert_same_frames(symmforce.read(saved(tmp_path, SAME[kind])), FRAMES)


@pytest.mark.parametrize("name", ["run@300K.xyz", "TRAIN.XYZ", "train.txt", "train", "input.data"])
def test_the_name_does_not_matter(tmp_path, name):
    assert_same_frames(symmforce.read(saved(tmp_path, CLEAN, name)), FRAMES)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_are_read_whole_or_refused(tmp_path, suffix):
    packed = COMPRESSORS[suffix](CLEAN.encode())
    name = f"data.xyz.{suffix}"
    assert_same_frames(symmforce.read(saved(tmp_path, packed, name)), FRAMES)
    for damaged in (packed[:-9], packed[:60] + bytes(20) + packed[80:], CLEAN):
        assert_refused(saved(tmp_path, damaged, name), "damaged or cut off")


REFUSED = {
    "holds no frames": " \n",
    "frame 3: .*has 2 of its 4 atoms": "".join(CLEAN.splitlines(keepends=True)[:-2]),
    "frame 3: .*has 3 of its 4 atoms": CLEAN[:-30],
    "frame 4: .*has 0 of its 4 atoms": CLEAN + '4\nLattice="3.8',
    "line 12: expected an atom count": with_line(7, "3"),
    "line 13: frame 2 ends here, with 4 of its 5": with_line(7, "5"),
    "line 7: frame 1 ends here, with 4 of its 9000000": with_line(1, "9000000"),
    "line 1: .*above the limit": with_line(1, "9" * 5000),
    "line 4: frame 1 ends here": with_line(4, ""),
    "line 10: in forces, 'nan'": with_line(10, "Cu 0 0 0 0 nan 0"),
    r"line 4: in positions, '\*\*\*'": with_line(4, "Cu 0 *** 0 0 0 0"),
    "line 4: in positions, '0,5'": with_line(4, "Cu 0 0,5 0 0 0 0"),
    "line 5: 8 columns where Properties declares 7": with_line(5, "Cu 0 0 0 0 0 0 0"),
    "line 3: 7 columns where Properties declares 9000007": CLEAN.replace(
        "forces:R:3", "forces:R:3:a:R:9000000"
    ),
    "line 3: 7 columns where plain XYZ has 4": with_line(2, "a remark"),
    "line 9: in species, 'Qq'": with_line(9, "Qq 0 0 0 0 0 0"),
    "line 3: .*different elements": dimer("", ":Z:I:1", "28"),
    "frame 1, line 2: .*Lattice is missing": dimer('pbc="T T T"'),
    "not read as a cell": dimer(LATTICE.replace("Lattice", "cell")),
    "Lattice=.* nine numbers": dimer("Lattice=3 0 0 0 3 0 0 0 3"),
    "frame 1: .*no independent vector": dimer('Lattice="3 0 0 6 0 0 0 0 3"'),
    "pbc=.* three of T or F": dimer(f'{LATTICE} pbc="T T"'),
    "quotation mark after 'note='": dimer('note="open energy=1 pbc="F F F"'),
    "'energy' is given twice": dimer("energy=1 energy=2"),
    "declares a column twice": dimer("", ":a:R:1:a:R:1", "1 2"),
    "not a list of name:type:width": dimer("", ":forces:R"),
    "not UTF-8 text": CLEAN.encode("utf-16"),
    "line 1: ": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("pattern", REFUSED)
def test_a_fault_is_named_with_its_place(tmp_path, pattern):
    assert_refused(saved(tmp_path, REFUSED[pattern]), pattern)


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("symmforce.data.formats.text.MAX_LINE_LENGTH", 100)
    assert_refused(saved(tmp_path, CLEAN), "line 2: longer than the limit")


def test_a_frame_is_the_same_when_read_in_several_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("symmforce.data.formats.extxyz._LINES_AT_ONCE", 3)
    assert_same_frames(symmforce.read(saved(tmp_path, CLEAN)), FRAMES)


@pytest.mark.parametrize("remark", ["Bob's water [draft", "===== step 5 =====", 'size="2', "5"])
def test_a_plain_xyz_file_keeps_its_remark(tmp_path, remark):
    (atoms,) = read_structures(saved(tmp_path, f"1\n{remark}\nH 0 0 1\n"))
    assert atoms.info == {"comment": remark}
    assert atoms.positions.tolist() == [[0, 0, 1]]


def test_cell_vectors_may_follow_the_atoms(tmp_path):
    frames = read_structures(saved(tmp_path, as_text(FRAMES, vec_cell=True)))
    np.testing.assert_allclose(frames[2].cell, FRAMES[2].cell, atol=1e-7)
    assert frames[2].pbc.all()


# Strings that ASE itself reads back; it garbles empty ones and backslashes.
TEXTS = st.text("abXY é_-=:/'\"[]{}#", min_size=1, max_size=10).map(lambda text: f"s{text}s")
SCALARS = st.booleans() | st.integers(-(10**15), 10**15) | st.floats(allow_nan=False)
VALUES = st.one_of(
    SCALARS,
    TEXTS,
    st.lists(st.floats(-1e9, 1e9), min_size=2, max_size=9).map(np.array),
    st.lists(st.booleans(), min_size=2, max_size=4).map(np.array),
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=3).map(np.array),
    st.dictionaries(st.sampled_from("abc"), st.integers(0, 9)),
)


@st.composite
def structures(draw):
    numbers = draw(st.lists(st.integers(1, 118), min_size=1, max_size=6))
    count = len(numbers)
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    atoms = Atoms(numbers, random.normal(0, 5, (count, 3)))
    atoms.info = draw(st.dictionaries(st.sampled_from(["a", "B-2", "two words", "config_type"]), VALUES))
    results = {"energy": draw(st.floats(-1e9, 1e9)), "forces": random.normal(size=(count, 3))}
    if draw(st.booleans()):
        atoms.cell = 8 * np.eye(3) + random.normal(size=(3, 3))
        atoms.pbc = draw(st.tuples(*[st.booleans()] * 3))
        results["stress"] = random.normal(size=6)
    columns = {
        "tags": random.integers(-9, 9, count),
        "momenta": random.normal(size=(count, 3)),
        "flags": random.random((count, 2)) < 0.5,
        "site": np.array([f"#{index}'" for index in range(count)]),
    }
    atoms.arrays.update({name: values for name, values in columns.items() if draw(st.booleans())})
    kept = {name: value for name, value in results.items() if draw(st.booleans())}
    atoms.calc = SinglePointCalculator(atoms, **kept)
    return atoms


@pytest.mark.filterwarnings("ignore::symmforce.DataWarning")
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(structures(), min_size=1, max_size=3))
def test_reads_what_ase_writes_as_ase_does(tmp_path_factory, frames):
    path = saved(tmp_path_factory.getbasetemp(), as_text(frames), "from_ase.xyz")
    for ours, theirs in zip(symmforce.read(path), ase.io.read(path, ":"), strict=True):
        np.testing.assert_equal(ours.cell.array, theirs.cell.array)
        np.testing.assert_equal(ours.pbc, theirs.pbc)
        np.testing.assert_equal(ours.arrays, theirs.arrays)
        np.testing.assert_equal(ours.info, theirs.info)
        np.testing.assert_equal(ours.calc.results, theirs.calc.results if theirs.calc else {})
