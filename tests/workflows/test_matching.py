"""Which atom goes where on a path, with no model: the ends come as users build and save them."""

import tracemalloc

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import add_adsorbate, bulk, fcc100, molecule
from helpers import from_smiles, shuffled

from symmforce import InputError
from symmforce.workflows.barrier.ends import Ends, length_of
from symmforce.workflows.barrier.path import interpolated


def matchings(first, last):
    ends = Ends([first, last])
    return ends.matchings(*ends.images)


def vacancy_hop(repeat=2):
    perfect = bulk("Cu", a=3.6, cubic=True).repeat(repeat)
    first, last = perfect[1:], perfect[1:]
    last.positions[0] = perfect.positions[0]
    return first, last


def adatom(*sites):
    ends = [fcc100("Ag", (7, 3, 3), a=4.06, vacuum=7) for _ in sites]
    for atoms, site in zip(ends, sites, strict=True):
        add_adsorbate(atoms, "Ag", 1.9, "hollow", site)
    return ends


def enol():
    """Malonaldehyde, before and after its proton has crossed."""
    x = np.array([0, 1.24, -1.19, 1.3, -1.28, 0, 2.17, -2.15, -0.31])
    y = np.array([1.1, 0.4, 0.43, -0.83, -0.89, 2.18, 1, 0.96, -1.19])
    first = Atoms("C3O2H4", np.transpose([x, y, 0 * x]))
    return first, Atoms(first, positions=(first.positions * [-1, 1, 1])[[0, 2, 1, 4, 3, 5, 7, 6, 8]])


def substitution():
    legs = [[1.03 * np.cos(angle), 1.03 * np.sin(angle), -0.32] for angle in np.arange(3) * 2 * np.pi / 3]
    first = Atoms("CCl2H3", [[0, 0, 0], [0, 0, -3], [0, 0, 1.84], *legs])
    return first, Atoms(
        first, positions=[[0, 0, 0], [0, 0, -1.84], [0, 0, 3.6], *np.multiply(legs, [1, 1, -1])]
    )


@pytest.mark.parametrize(
    ("ends", "mechanism"),
    [(enol(), "O4–H8 breaks, O3–H8 forms"), (substitution(), "C0–Cl2 breaks, C0–Cl1 forms")],
)
def test_a_reaction_with_equivalent_ends_keeps_its_order(ends, mechanism):
    found = matchings(*ends)
    assert found[0].is_given and {each.description() for each in found} == {mechanism}


def test_the_places_in_the_files_tell_such_a_reaction_if_the_order_does_not():
    first, last = enol()
    assert matchings(first, last[::-1])[0].description() == "O4–H8 breaks, O3–H8 forms"


def test_ammonia_inverts_and_a_methyl_turns_as_their_orders_say():
    ammonia, ethane = molecule("NH3"), molecule("C2H6")
    (inversion,) = matchings(ammonia, Atoms(ammonia, positions=ammonia.positions * [1, 1, -1]))
    (turn,) = matchings(ethane, ethane[[0, 1, 3, 4, 2, 5, 6, 7]])
    assert inversion.is_given and inversion.moves.max() > 0.3
    assert turn.description() == "C0–C1 turns by 120°"
    with pytest.raises(InputError, match="are the same"):
        Ends([ethane, ethane[[0, 1, 5, 6, 4, 2, 3, 7]]])


@pytest.mark.parametrize("seed", range(4))
def test_conformers_that_were_built_apart_differ_by_one_turn(seed):
    anti = molecule("trans-butane")
    gauche = anti.copy()
    side = [index for index in range(14) if anti.get_distance(2, index) < anti.get_distance(1, index)]
    gauche.rotate_dihedral(0, 1, 2, 3, 115, indices=side)
    gauche = (
        shuffled(gauche, seed)
        if seed % 2
        else gauche[[*range(4), *4 + np.random.default_rng(seed).permutation(10)]]
    )
    gauche.rotate(100 * seed, (1, 2, 3))
    best = matchings(anti, gauche)[0]
    assert best.description() == "C1–C2 turns by 115°"
    for atoms in interpolated([best.first, best.last], None):
        bonds = anti.get_all_distances() < 1.7
        assert abs(atoms.get_all_distances() - anti.get_all_distances())[bonds].max() < 0.06


@pytest.mark.parametrize(
    ("first", "last", "changes"),
    [("C=CO", "CC=O", 2), ("C=CCOC=C", "C=CCCC=O", 2), ("CC(=O)OC.O", "CC(=O)O.CO", 4)],
)
def test_a_reaction_from_two_strings_changes_the_fewest_bonds(first, last, changes):
    assert matchings(from_smiles(first), shuffled(from_smiles(last)))[0].changes == changes


def test_a_hydrogen_goes_round_a_linear_molecule_and_not_through_it():
    ends = Ends(
        [Atoms("HCN", [[0, 0, z] for z in heights]) for heights in ([-1.06, 0, 1.15], [2.16, 0, 1.16])]
    )
    path = interpolated(ends.images, None)
    assert all(1.05 < atoms.get_distance(1, 2) < 1.35 for atoms in path)
    assert min(atoms.get_distances(0, [1, 2]).min() for atoms in path) > 0.95


def test_an_adatom_goes_three_sites_by_itself_unless_the_order_is_lost():
    first, last = adatom((0, 0), (3, 0))
    (given,) = matchings(first, last)
    assert given.description() == "Ag63 moves 8.6 Å"
    alone, together = matchings(first, shuffled(last))
    assert alone.description() == given.description() and together.moves.max() < 3


def test_an_exchange_that_the_order_describes_is_kept():
    first, last = adatom((0, 0), (1, 1))
    between = np.linalg.norm(
        first.positions[:-1] - (first.positions[-1] + last.positions[-1]) / 2, axis=1
    ).argmin()
    last.positions[[between, -1]] = last.positions[[-1, between]]
    (found,) = matchings(first, last)
    assert found.is_given and np.sum(found.moves > 1) == 2


def test_an_adsorbed_molecule_whose_hydrogens_are_in_another_order_is_not_turned_inside_out():
    ends = adatom((0, 0), (1, 0))
    for atoms in ends:
        methane = molecule("CH4")
        methane.translate(atoms.positions[-1] + [0, 0, 1.5])
        del atoms[-1]
        atoms += methane
    best = matchings(ends[0], ends[1][[*range(64), 65, 64, 66, 67]])[0]
    np.testing.assert_allclose(best.moves[63:], 4.06 / np.sqrt(2))


@pytest.mark.filterwarnings("ignore:.*crystal system")
@pytest.mark.parametrize("change", ["order", "axes", "vectors", "both", "origin", "cif", "vasp"])
def test_a_crystal_may_come_in_any_axes_vectors_origin_and_format(change, tmp_path):
    first, last = vacancy_hop(3)
    for atoms in (first, last):
        atoms.symbols[[7, 30, 41]] = "Au"
    expected, last = last.positions.copy(), shuffled(last)
    if change in ("vectors", "both", "cif"):
        last.cell = np.array([[1, 1, 0], [0, 1, 0], [1, 0, 1]]) @ last.cell
    if change in ("axes", "both"):
        last.rotate(50, (1, 2, 3), rotate_cell=True)
    if change == "origin":
        last.translate([1.1, 5.2, -3.3])
    last.wrap()
    if change in ("cif", "vasp"):
        ase.io.write(tmp_path / f"last.{change}", last)
        last = ase.io.read(tmp_path / f"last.{change}")
    np.testing.assert_allclose(Ends([first, last]).images[1].positions, expected, atol=1e-3)


def test_a_slab_may_come_with_other_vacuum_and_as_periodic():
    first, last = adatom((0, 0), (1, 0))
    last.center(vacuum=10, axis=2)
    last.pbc = True
    last.translate([0, 0, 12])
    last.wrap()
    assert length_of(Ends([first, last]).images) == pytest.approx(4.06 / np.sqrt(2))


def test_the_memory_of_a_large_cell_does_not_grow_with_the_square_of_its_atoms():
    first, last = vacancy_hop(10)
    tracemalloc.start()
    ends = Ends([first, shuffled(last)])
    interpolated(ends.images, None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert length_of(ends.images) == pytest.approx(3.6 / np.sqrt(2)) and peak < 8 * 3999**2
