import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.neighborlist import neighbor_list
from hypothesis import given, settings
from hypothesis import strategies as st

from symmforce import InputError
from symmforce.data.cutoff import choose_cutoff
from symmforce.data.frame import Frame
from symmforce.data.neighbors import find_neighbors


def in_order(center, neighbor, vectors):
    rows = np.column_stack([center, neighbor, vectors])
    return rows[np.lexsort(rows.round(6).T)]


@settings(max_examples=60)
@given(
    st.integers(0, 2**32), st.integers(1, 9), st.lists(st.booleans(), min_size=3, max_size=3), st.booleans()
)
def test_vesin_gives_the_list_that_ase_gives(seed, count, pbc, skewed):
    rng = np.random.default_rng(seed)
    cell = np.diag(rng.uniform(2.5, 7, 3)) + rng.uniform(-0.6, 0.6, (3, 3))
    cell[2] += 3 * skewed * cell[0]
    atoms = Atoms(f"H{count}", rng.uniform(-6, 6, (count, 3)), cell=cell * np.array(pbc)[:, None], pbc=pbc)
    expected = in_order(*neighbor_list("ijD", atoms, 4.0))
    for library in ("vesin", "ase"):
        found = find_neighbors(atoms, 4.0, library)
        assert (np.diff(found[0]) >= 0).all()
        np.testing.assert_allclose(in_order(*found), expected, atol=1e-9)


def test_atoms_far_apart_in_open_space_or_a_huge_cell_are_no_trouble():
    atoms = Atoms("H3", [[0, 0, 0], [1, 0, 0], [9e6, -9e6, 9e6]])
    assert len(find_neighbors(atoms, 5.0)[0]) == 2
    atoms.cell, atoms.pbc = [1e7] * 3, True
    assert len(find_neighbors(atoms, 5.0)[0]) == 2


@pytest.mark.parametrize(
    "atoms",
    [
        bulk("Si", a=0.543, cubic=True).repeat(20),
        Atoms("H", cell=[1e-3, 50, 50], pbc=True),
        Atoms("H", cell=[1e-3, 1e-3, 0], pbc=[True, True, False]),
        Atoms("H", cell=[[5, 0, 0], [5, 1e-4, 0], [0, 0, 500]], pbc=True),
        Atoms("H200000", np.random.default_rng(0).random((200_000, 3))),
    ],
    ids=["nanometres", "thin cell", "dense sheet", "nearly parallel vectors", "heap"],
)
def test_too_many_neighbours_are_refused_before_the_search(atoms):
    with pytest.raises(InputError, match=r"here: an atom has over 2000 neighbours .* --length-unit"):
        find_neighbors(atoms, 5.0, location="here")


def test_atoms_that_coincide_through_the_boundary_are_named():
    atoms = Atoms("H3", [[1, 1, 1], [0, 0, 0], [4, 0, 0]], cell=[4, 4, 4], pbc=True)
    with pytest.raises(InputError, match="indices 1 and 2 coincide"):
        find_neighbors(atoms, 3.0)


def test_the_cutoff_follows_the_density():
    diamond, silicon, caesium, water = (
        choose_cutoff([Frame(atoms)]) for atoms in (bulk("C"), bulk("Si"), bulk("Cs"), molecule("H2O"))
    )
    assert diamond < water < silicon < caesium
