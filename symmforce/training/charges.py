"""What a fit does for the charges alone: their start, their sign, and the dipoles that they can follow."""

import warnings
from dataclasses import replace

import numpy as np
import torch
from ase.data import covalent_radii

from symmforce.compute import Compute
from symmforce.data.electronegativity import ELECTRONEGATIVITIES, electropositivities
from symmforce.data.frame import Frame
from symmforce.data.neighbors import find_neighbors
from symmforce.errors import DataWarning
from symmforce.inference.evaluator import Evaluator
from symmforce.labels import DIPOLE
from symmforce.model.definition import Model
from symmforce.model.outputs import Outputs
from symmforce.model.sharing import RAW, RESPONSE
from symmforce.training.examples import Example, ExampleSet

# With no charges the energy has no slope in them, so they start from the electronegativities,
START_CHARGE = 0.3  # with this charge in e for each of Pauling's units,
START_NOISE = 0.3  # and with random weights of this size, for the sake of a single element.
GENTLE_START = 0.1  # times both, beside a parent that has learned to do without charges
SIGN_ATOMS = 20_000  # that decide the sign
BOND_LENGTH = 1.2  # times the sum of the covalent radii


@torch.no_grad()
def start_charges(model: Model, atoms_by_element: np.ndarray, generator: torch.Generator) -> None:
    assert model.charges
    raw, hidden = model.charges.readout[RAW], model.sizes.hidden
    raw[0, :hidden].normal_(0, START_NOISE * hidden**-0.5, generator=generator)
    if len(model.numbers) > 1:
        pauling = ELECTRONEGATIVITIES[list(model.numbers)]
        charges = START_CHARGE * (np.average(pauling, weights=atoms_by_element) - pauling)
        raw[1:, hidden] = torch.from_numpy(charges)


@torch.no_grad()
def fix_sign(model: Model, examples: ExampleSet, compute: Compute) -> None:
    """Make the electronegative elements negative, if the data leaves the sign of all charges open."""
    assert model.charges

    def decides_sign(example: Example) -> bool:
        frame = example.frame
        return bool(
            example.neighborhoods.state.charge or frame.weight_of("dipole") or frame.weight_of("born_charges")
        )

    def agreement(example: Example, outputs: Outputs) -> float:
        return float(outputs.charges @ electropositivities(example.frame.atoms.numbers))

    if any(examples.map(decides_sign)):
        return
    if sum(examples.thinned(SIGN_ATOMS).map_outputs(Evaluator(model, compute), agreement)) < 0:
        # The shifts turn with the raw charges, so the term that is linear in them must turn too.
        model.charges.readout[[RAW, RESPONSE]] *= -1


def without_undefined_dipoles(frames: list[Frame]) -> list[Frame]:
    """Σ q·r is the dipole only of whole molecules, so a frame loses that label if its cell cuts a bond."""
    cut = {frame for frame in frames if DIPOLE.name in frame.keys and _cuts_a_bond(frame)}
    if cut:
        first = next(frame for frame in frames if frame in cut)
        warnings.warn(
            f"{first.location}: the dipole is not fitted here and in {len(cut) - 1} more frames, because a "
            "bond crosses their cell's boundary; keep molecules whole, or give born_charges for a crystal",
            DataWarning,
            stacklevel=2,
        )

    def without(by_label: dict) -> dict:
        return {name: value for name, value in by_label.items() if name != DIPOLE.name}

    return [
        replace(frame, labels=without(frame.labels), keys=without(frame.keys)) if frame in cut else frame
        for frame in frames
    ]


def _cuts_a_bond(frame: Frame) -> bool:
    atoms = frame.atoms
    if not atoms.pbc.any():
        return False
    radii = covalent_radii[atoms.numbers]
    center, neighbor, vectors = find_neighbors(atoms, 2 * BOND_LENGTH * radii.max(), location=frame.location)
    is_bond = np.linalg.norm(vectors, axis=1) < BOND_LENGTH * (radii[center] + radii[neighbor])
    return not np.allclose(vectors[is_bond], (atoms.positions[neighbor] - atoms.positions[center])[is_bond])
