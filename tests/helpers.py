"""Random models and small labelled data sets."""

from copy import deepcopy
from dataclasses import replace
from functools import cache
from inspect import signature
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.thermochemistry import IdealGasThermo
from hypothesis import strategies as st

from symmforce.backends import autograd
from symmforce.cli import main
from symmforce.compute import Compute
from symmforce.data.batch import Neighborhoods
from symmforce.data.reading import load_frames
from symmforce.inference.evaluator import Evaluator
from symmforce.model.architecture import Architecture
from symmforce.model.density import plain_density
from symmforce.options.training import ModelOptions
from symmforce.potential import Potential
from symmforce.training.examples import ExampleSet

ROOT = Path(__file__).parents[1]
# From release 3.28 on, ASE must be told to take a gas's modes as they are given.
ALL_MODES = {"vib_selection": "all"} if "vib_selection" in signature(IdealGasThermo).parameters else {}
ODD_SIZES = Architecture(
    4.5, radial=5, channels=3, l_max=3, shifts=2, products=2, l_product=2, hidden=7, layers=2, element_rank=2
)
DEEP_SIZES = replace(ODD_SIZES, products=1, messages=2, l_message=2)
CHARGED_SIZES = replace(ODD_SIZES, products=1, charges=True)
MESH_ERROR = 1e-8  # of the Coulomb sum on a mesh in float64, relative to the largest value
TINY = {"radial": 8, "channels": 4, "l_max": 2, "hidden": 8, "cutoff": 4.5, "threads": 1}

# The four functions of a back end's density, in plain PyTorch.
PLAIN_KERNELS = SimpleNamespace(
    density=plain_density,
    density_dual=autograd.plain_density_dual,
    pullback=autograd.plain_pullback,
    pullback_dual=autograd.plain_pullback_dual,
)

MODEL_OPTIONS = st.builds(
    ModelOptions,
    radial=st.integers(1, 25),
    channels=st.integers(1, 17),
    l_max=st.integers(0, 5),
    shifts=st.integers(1, 10),
    products=st.integers(0, 2),
    l_product=st.integers(0, 3),
    hidden=st.integers(1, 19),
    layers=st.integers(1, 3),
    element_rank=st.integers(1, 3),
    zbl=st.booleans(),
    messages=st.sampled_from([0, 0, 1, 1, 2]),
    l_message=st.integers(0, 2),
    charges=st.booleans(),
)


@st.composite
def structures(draw, numbers):
    """Skewed cells, most of them smaller than a cutoff, of any periodicity, with atoms far outside."""
    rng, count = np.random.default_rng(draw(st.integers(0, 999))), draw(st.integers(1, 30))
    atoms = alloy(rng.integers(999), numbers, rng.integers(1, 4, 3), 0.3)[:count]
    atoms.pbc = draw(st.lists(st.booleans(), min_size=3, max_size=3))
    skew = np.eye(3) + np.triu(rng.integers(-3, 4, (3, 3)), 1) * np.outer(atoms.pbc, atoms.pbc)
    atoms.cell = skew @ atoms.cell * np.maximum(atoms.pbc, draw(st.booleans()))[:, None]
    atoms.positions += rng.integers(-5, 6, (len(atoms), 3)) * atoms.pbc @ atoms.cell
    return atoms


def fit_for(model, atoms):
    """For a model with charges, a wire becomes a slab, and the structure gets a charge and a spin."""
    if model.charges:
        atoms.info |= {"charge": len(atoms) % 3 - 1, "multiplicity": 1 + len(atoms) % 2}
        if atoms.pbc.sum() == 1:
            atoms.pbc = ~atoms.pbc if atoms.cell.volume else False
    return atoms


def reference_result(model, atoms):
    evaluator = Evaluator(model, Compute.choose(device="cpu", dtype="float64", backend="reference"))
    return next(evaluator([evaluator.prepare(atoms, "test")]))


def random_model(sizes=ODD_SIZES, numbers=(1, 29, 79), seed=0):
    """A float64 model in which every term is at work at ordinary distances."""
    model, generator = Potential(sizes, numbers).double(), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for tensor in (*model.parameters(), model.mlp.mean, model.offsets, model.isolated):
            tensor.normal_(0, 0.3, generator=generator)
        for network in model.networks:
            network.radial.start.uniform_(0, 1, generator=generator)[..., 2 * sizes.radial :] *= sizes.cutoff
            network.radial.scale.fill_(0.2)
            network.mlp.gain.uniform_(0.1, 0.3, generator=generator)
        for weights in model.rounds:
            weights.mlp.mean.normal_(0, 0.3, generator=generator)
            weights.send *= 0.2  # or the products of later rounds overflow
        model.mixing.trust.uniform_(0.5, 1, generator=generator)
        model.lone_range.uniform_(8, 12, generator=generator)
        for name, value in {"reach": 2.8, "onset": 3.1, "wall": 2.0, "setback": 0.1, "fade": 2.6}.items():
            getattr(model.repulsion, name).uniform_(value, 1.1 * value, generator=generator).mul_(sizes.zbl)
        if sizes.messages:
            fade = model.repulsion.fade.view(len(numbers), -1)
            fade.copy_(fade.maximum(fade.T))
    return model


def alloy(seed=0, numbers=(29, 79), repeat=(1, 1, 2), rattle=0.08):
    """A strained, rattled fcc cell with elements at random."""
    rng = np.random.default_rng(seed)
    atoms = bulk("Cu", a=3.85, cubic=True).repeat(repeat)
    atoms.numbers = rng.choice(numbers, len(atoms))
    atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, 0.02, (3, 3))), scale_atoms=True)
    atoms.positions += rng.normal(0, rattle, (len(atoms), 3))
    return atoms


def labelled(atoms, labels=("energy", "forces", "stress")):
    atoms = atoms.copy()
    emt = EMT()
    results = {name: emt.get_property(name, atoms) for name in labels if name != "stress" or atoms.pbc.all()}
    atoms.calc = SinglePointCalculator(atoms, **results)
    return atoms


@cache
def _labelled_alloy(seed, **options):
    return labelled(alloy(seed, **options))


def alloy_frames(count, first=0, **options):
    """EMT is slow, so each frame is labelled only once, and copied for each test."""
    return [deepcopy(_labelled_alloy(seed, **options)) for seed in range(first, first + count)]


def command_line(words, monkeypatch, capsys, status=0):
    """Run `symmforce` in this process, and return what it printed."""
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("sys.argv", ["symmforce", *words])
    with pytest.raises(SystemExit) as ended:
        main()
    printed = capsys.readouterr()
    assert ended.value.code == status, printed.err
    return printed


def examples_of(source, numbers, cutoff=5.0):
    compute = Compute.choose(device="cpu", dtype="float64")
    return ExampleSet.distribute(
        load_frames(source), lambda frame: Neighborhoods.around(frame.atoms, numbers, cutoff, compute, "test")
    )


def shuffled(atoms, seed=0):
    return atoms[np.random.default_rng(seed).permutation(len(atoms))]


def from_smiles(smiles, seed=1):
    """A shape that a classical force field has relaxed. Separate molecules lie side by side."""
    from rdkit import Chem
    from rdkit.Chem import AllChem

    atoms = Atoms()
    for part in smiles.split("."):
        molecule = Chem.AddHs(Chem.MolFromSmiles(part))
        AllChem.EmbedMolecule(molecule, randomSeed=seed)
        AllChem.MMFFOptimizeMolecule(molecule)
        positions = molecule.GetConformer().GetPositions() + np.array([0, 0, 5]) * bool(len(atoms))
        atoms += Atoms([atom.GetAtomicNum() for atom in molecule.GetAtoms()], positions)
    return atoms
