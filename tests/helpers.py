"""Random models and small labelled data sets."""

from pathlib import Path

import numpy as np
import torch
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

from symmforce.data.batch import Batch, Neighborhoods
from symmforce.nn.architecture import Architecture
from symmforce.nn.potential import Potential
from symmforce.ops.backends import Compute

ROOT = Path(__file__).parents[1]
ODD_SIZES = Architecture(
    4.5, radial=5, channels=3, l_max=3, shifts=2, products=2, l_product=2, hidden=7, layers=2, element_rank=2
)
TINY = {"radial": 8, "channels": 4, "l_max": 2, "hidden": 8, "cutoff": 4.5, "threads": 1}


def random_model(sizes=ODD_SIZES, numbers=(1, 29, 79), seed=0):
    """A float64 model in which every term is at work at ordinary distances."""
    model, generator = Potential(sizes, numbers).double(), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for tensor in (*model.parameters(), model.mlp.mean, model.offsets, model.isolated):
            tensor.normal_(0, 0.3, generator=generator)
        model.radial.start.uniform_(0, 1, generator=generator)[..., 2 * sizes.radial :] *= sizes.cutoff
        model.radial.scale.fill_(0.2)
        model.mlp.gain.uniform_(0.1, 0.3, generator=generator)
        model.mixing.trust.uniform_(0.5, 1, generator=generator)
        model.lone_range.uniform_(8, 12, generator=generator)
        for name, value in {"reach": 2.8, "onset": 3.1, "wall": 2.0, "fade": 2.6}.items():
            getattr(model.repulsion, name).uniform_(value, 1.1 * value, generator=generator).mul_(sizes.zbl)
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
    results = {
        name: EMT().get_property(name, atoms) for name in labels if name != "stress" or atoms.pbc.all()
    }
    atoms.calc = SinglePointCalculator(atoms, **results)
    return atoms


def alloy_frames(count, first=0, **options):
    return [labelled(alloy(seed, **options)) for seed in range(first, first + count)]


def batch_of(model, structures, device="cpu"):
    compute = Compute.choose(device=device, dtype=model.isolated.dtype)
    parts = [
        Neighborhoods.around(atoms, model.numbers, model.cutoff, compute, "test") for atoms in structures
    ]
    return Batch.join(parts, compute.device)
