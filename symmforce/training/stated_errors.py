"""The errors that a finished model states, and the size of its uncertainty, from held-out frames."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from symmforce.compute import Compute
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.metrics import ErrorTable, error_sums, tabulate
from symmforce.labels import FORCES
from symmforce.model.outputs import Outputs
from symmforce.potential import Potential
from symmforce.training.calibration import MAX_ATOMS, SYMMETRIC_FORCE
from symmforce.training.cross_validation import Tested, cross_validate
from symmforce.training.dataset import Dataset
from symmforce.training.examples import Example, ExampleSet
from symmforce.training.statistics import FORCE_SCALE_RANGE

# Data at rest says nothing of atoms off their sites. So atoms that are rattled by RATTLE along each axis are
# taken to have an error of RATTLED_ERROR, which is about the whole force on them in a usual solid.
RATTLE = 0.1  # Å
RATTLED_ERROR = 1.0  # eV/Å
UNEXPLAINED = 0.5  # A fit whose error is over this share of the forces has learned nothing from them.


def state_errors(
    model: Potential,
    dataset: Dataset,
    second: Tested | None,
    with_pool: Dataset | None,
    is_inherited: bool,
    compute: Compute,
) -> dict[str, ErrorTable]:
    """Return the errors on each set, and give the uncertainty their size. `second` is a test on the fold."""
    evaluator = Evaluator(model, compute)
    errors = {
        name: tabulate(
            examples.map_outputs(evaluator, lambda example, outputs: error_sums(example.frame, outputs))
        )
        for name, examples in dataset.named_sets().items()
    }
    own_rmse = 0.0
    if second:
        errors["valid"], own_rmse = cross_validate(model, dataset, second, compute)
    stated = errors.get("valid", errors["train"]).get(FORCES.name, {}).get("rmse", 0.0)
    if second and with_pool:  # Among the pool's frames, the real ones are no better known than new ones.
        own_rmse = stated
    known = with_pool or dataset
    examples = known.training.thinned(MAX_ATOMS)
    if not is_inherited and _is_at_rest(known, examples, stated / FORCES.error_scale, evaluator):
        squares = examples.map(lambda example: _mean_square(_rattled(example, evaluator)))
        found, wanted = np.quantile(squares, 0.25), RATTLED_ERROR  # Most frames lie above it.
    elif own_rmse:
        examples = dataset.training.thinned(MAX_ATOMS)
        squares = examples.map_outputs(evaluator, lambda _, outputs: _mean_square(outputs))
        found = np.average(squares, weights=examples.map(lambda example: example.size))
        wanted = math.sqrt(3) * own_rmse / FORCES.error_scale
    else:
        return errors
    if found > 0:
        rescale(model, model.required_uncertainty().factor * wanted / math.sqrt(found))
    return errors


def rescale(model: Potential, factor: Tensor | float) -> None:
    """Give the uncertainty another factor. The largest one of the data, which the guard goes by, follows."""
    uncertainty = model.required_uncertainty()
    before = float(uncertainty.factor.mean())
    uncertainty.set_factor(factor)
    if "largest_uncertainty" in model.metadata:
        model.metadata["largest_uncertainty"] *= float(uncertainty.factor.mean()) / before


def _is_at_rest(dataset: Dataset, examples: ExampleSet, force_rmse: float, evaluator: Evaluator) -> bool:
    """Say whether the data is of perfect crystals or of minima, whose small errors prove nothing.

    `force_rmse` is in eV/Å. A soft solid has weak forces too, but a fit explains them.
    """
    if dataset.statistics.has_forces and dataset.statistics.force_scale > FORCE_SCALE_RANGE[0]:
        return False
    squares = examples.map(lambda example: np.mean(np.square(example.targets.get("forces", 0))))
    largest_force = max(examples.map_outputs(evaluator, lambda _, outputs: abs(outputs.forces).max()))
    return force_rmse > UNEXPLAINED * math.sqrt(np.mean(squares)) or largest_force <= SYMMETRIC_FORCE


def _rattled(example: Example, evaluator: Evaluator) -> Outputs:
    structure = example.neighborhoods
    rng = np.random.default_rng(example.id)
    moves = rng.normal(0, RATTLE, structure.positions.shape)
    shifts = moves[structure.neighbor] - moves[structure.center]
    if example.size == 1:  # Its edges all lead to its own images, so each must move by itself.
        shifts = rng.normal(0, RATTLE * math.sqrt(2), shifts.shape)
    (outputs,) = evaluator(
        [replace(structure, vectors=structure.vectors + shifts.astype(structure.vectors.dtype))]
    )
    return outputs


def _mean_square(outputs: Outputs) -> float:
    return float(np.mean(np.square(np.asarray(outputs.uncertainty))))
