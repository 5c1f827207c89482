"""From a fit that has ended to the model and the files that the user gets."""

from dataclasses import replace

import numpy as np
from ase import Atoms

from symmforce.data.electrons import State
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.metrics import Evaluated
from symmforce.potential import Potential
from symmforce.training.calibration import calibrate
from symmforce.training.charges import fix_sign
from symmforce.training.conventions import convention_warnings
from symmforce.training.cross_validation import Tested
from symmforce.training.dataset import Dataset
from symmforce.training.history import learning_curve
from symmforce.training.loop import Loop
from symmforce.training.offsets import refit_offsets
from symmforce.training.plan import Plan
from symmforce.training.rehearsal import draw_sample
from symmforce.training.repulsion import raise_walls
from symmforce.training.stated_errors import state_errors

MAX_EVALUATED_ATOMS = 300_000  # of a set, whose outputs are all held at once for the checks and the report


def label_warnings(loop: Loop, dataset: Dataset) -> list[str]:
    """Find them with the latest weights, since wrong validation labels make an untrained model look best."""
    with np.errstate(all="ignore"):  # They may have diverged.
        sets = _evaluated_sets(dataset, Evaluator(loop.model, loop.plan.compute))
        return convention_warnings([pair for evaluated in sets.values() for pair in evaluated])


def finish(
    loop: Loop, dataset: Dataset, second: Tested | None = None, with_pool: Dataset | None = None
) -> None:
    """Make the loop's model the best one, and complete it. `second` is its `second_fit`, if any.

    The frames of the set `with_pool` count as known to the uncertainty, though real errors give its size.
    """
    model, compute, lineage = loop.model, loop.plan.compute, loop.plan.lineage
    model.uncertainty = loop.parent_uncertainty  # An earlier call that was interrupted may have replaced it.
    outcome = loop.restore_best_model(dataset)
    if model.charges and not (lineage and lineage.parent_has_charges):
        fix_sign(model, dataset.training, compute)
    refit_offsets(model, dataset.training, compute)
    if model.sizes.zbl:
        raise_walls(model, dataset.statistics.atoms_by_element, compute)
    known = replace(with_pool, validation=dataset.validation) if with_pool else dataset
    calibrate(model, known, compute)

    errors = state_errors(model, dataset, second, with_pool, loop.parent_uncertainty is not None, compute)
    model.keep_sample(
        draw_sample(dataset.training) + [Atoms(**stored) for stored in dataset.rehearsed], compute
    )
    model.metadata = model.metadata | {
        "errors": errors,
        "training": {
            "epochs": loop.epoch,
            "seconds": loop.seconds,
            "fraction_done": loop.fraction_done,
            "outcome": outcome,
            "cross_validated": second is not None,
        },
        "states": _states(dataset, loop.plan),
        "history": learning_curve(loop.snapshot.history),
    }


def write_results(model: Potential, dataset: Dataset, plan: Plan) -> None:
    """Write the model and its report, if the run has an output."""
    if plan.files:
        plan.files.save_model(model)
    if plan.has_report:
        sets = _evaluated_sets(dataset, Evaluator(model, plan.compute))
        if plan.files and plan.files.report:
            from symmforce.report.page import write_report  # It brings matplotlib, which is slow to import.

            write_report(plan.files.report, plan.files.model.name, model, sets, plan.compute)


def _states(dataset: Dataset, plan: Plan) -> list[list[float]]:
    """Return each total charge and multiplicity that the model, or its parent, has been trained on."""
    states = set(dataset.training.map(lambda example: example.neighborhoods.state.rounded()))
    states.update(State(*state) for state in (plan.lineage.parent_states if plan.lineage else ()))
    return [list(state) for state in sorted(states) if np.isfinite(state).all()]


def _evaluated_sets(dataset: Dataset, evaluator: Evaluator) -> dict[str, list[Evaluated]]:
    sets = {}
    for name, examples in dataset.named_sets().items():
        sample = examples.thinned(MAX_EVALUATED_ATOMS)
        sets[name if sample is examples else f"{name}, a sample"] = sample.evaluated(evaluator)
    return sets
