"""The energy of each element, around which the model only has to learn the variation."""

import warnings
from collections import defaultdict

import numpy as np
import torch

from symmforce.compute import Compute
from symmforce.data.batch import batches_of
from symmforce.errors import DataWarning
from symmforce.inference.evaluator import Evaluator
from symmforce.model.definition import Model
from symmforce.model.outputs import Outputs
from symmforce.training.examples import Example, ExampleSet

LONE_RANGE_SHARE = 0.7  # The lone-atom term is gone at this share of the lowest coordination in the data,
MIN_LONE_RANGE = 1.0  # but where the data holds dimers, it spreads over a whole bond.
LONE_ENERGY_TOLERANCE = 1e-3  # eV, by which two isolated atoms of an element may differ without a warning


def set_isolated_atoms(model: Model, examples: ExampleSet, compute: Compute) -> np.ndarray:
    """Start the offsets at the energies of the data's isolated atoms, and make the model give those exactly.

    The result says for each element whether the data has its isolated atom.
    """
    by_element = defaultdict(list)
    for example in filter(
        None, examples.map(lambda example: example if _is_isolated(example, model) else None)
    ):
        by_element[int(example.neighborhoods.element[0])].append(example.frame)
    if by_element:
        lowest = examples.minimum(lambda some: _lowest_coordination(model, some, compute))
    for element, frames in by_element.items():
        energies = [frame.labels["energy"] for frame in frames]
        if np.ptp(energies) > LONE_ENERGY_TOLERANCE:
            message = (
                f"the isolated {model.elements[element]} atoms' energies differ by {np.ptp(energies):.3g} eV"
            )
            warnings.warn(f"{frames[0].location}: {message}; their mean is used", DataWarning, stacklevel=2)
        model.offsets[element] = np.average(energies, weights=[frame.weight_of("energy") for frame in frames])
        model.isolated[element] = 0
        coordination = float(np.nan_to_num(lowest[element], posinf=0))
        model.lone_range[element] = max(LONE_RANGE_SHARE * coordination, MIN_LONE_RANGE)
    return np.isin(np.arange(len(model.numbers)), list(by_element))


def refit_offsets(
    model: Model, examples: ExampleSet, compute: Compute, free: np.ndarray | None = None
) -> None:
    """Move the offsets, or only those that are `free`, by least squares on the errors in energy per atom.

    Where compositions leave the answer open, as when all are the same, the elements move alike.
    Isolated atoms keep their energies, and so do elements that are in no frame. With charges, the energies
    of a unit of charge and of an unpaired electron are fitted as two more offsets.
    """

    elements = len(model.numbers)

    def equation(example: Example, outputs: Outputs) -> tuple[np.ndarray, float, float] | None:
        weight = example.frame.weight_of("energy")
        if not weight or _is_isolated(example, model):
            return None
        charge, multiplicity = example.neighborhoods.state
        state = [charge, multiplicity - 1] if model.charges else []
        composition = np.append(example.composition(elements), state) / example.size
        return composition, (float(example.targets["energy"]) - outputs.energy) / example.size, weight

    equations = list(filter(None, examples.map_outputs(Evaluator(model, compute), equation)))
    if not equations:
        return
    compositions, missing, weights = map(np.array, zip(*equations, strict=True))
    is_element = np.arange(compositions.shape[1]) < elements
    moving = np.count_nonzero(compositions, axis=0) > 0
    if free is not None:
        moving &= np.pad(free, (0, len(moving) - elements))
    # Where the compositions can account for a charge or a spin, it is left to them.
    for column in range(elements, len(moving)):
        moving[column] &= _adds_a_direction(compositions[:, : column + 1])
    # Of all solutions, lstsq gives the one that is nearest to this common shift.
    common = np.average(missing, weights=weights) * (moving & is_element) * (free is None)
    root = np.sqrt(weights)
    matrix = root[:, None] * compositions * moving
    solution = np.linalg.lstsq(matrix, root * (missing - compositions @ common), rcond=1e-9)[0]
    change, of_states = torch.from_numpy(common + solution).to(model.offsets).tensor_split([elements])
    if model.charges:
        model.charges.state_energies.add_(of_states)
    has_isolated_atom = model.lone_range > 0
    isolated_energy = model.offsets + model.isolated
    model.isolated.sub_(change * has_isolated_atom)
    # `isolated` may be float32, so the offset takes up its rounding.
    model.offsets.copy_(
        torch.where(has_isolated_atom, isolated_energy - model.isolated, model.offsets + change)
    )


def _adds_a_direction(matrix: np.ndarray) -> bool:
    """Whether the last column is no mixture of the others, beyond the rounding of a charge in a file."""
    others, last = matrix[:, :-1], matrix[:, -1]
    return bool(np.linalg.norm(last - others @ np.linalg.lstsq(others, last, rcond=1e-9)[0]) > 1e-3)


def _lowest_coordination(model: Model, examples: list[Example], compute: Compute) -> np.ndarray:
    """(elements,) over all atoms but the isolated ones."""
    lowest = torch.full_like(model.lone_range, torch.inf)
    structures = (example.neighborhoods for example in examples if not _is_isolated(example, model))
    for batch in batches_of(structures, compute.device):
        lowest.scatter_reduce_(0, batch.element, model.coordination(batch), "amin")
    return lowest.cpu().numpy()


def _is_isolated(example: Example, model: Model) -> bool:
    """Whether it is a single atom with no neighbours, whose energy counts. With charges, an ion is none."""
    if model.charges and example.neighborhoods.state.rounded().charge:
        return False
    return example.size == 1 and not len(example.neighborhoods.pair) and example.frame.weight_of("energy") > 0
