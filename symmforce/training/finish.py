"""From a fit that has ended to the model and the files that the user gets."""

import numpy as np

from symmforce.inference.evaluator import Evaluator
from symmforce.inference.metrics import error_sums, tabulate
from symmforce.potential import Potential
from symmforce.training.calibration import calibrate
from symmforce.training.conventions import convention_warnings
from symmforce.training.dataset import Dataset
from symmforce.training.examples import ExampleSet
from symmforce.training.history import learning_curve
from symmforce.training.loop import Loop
from symmforce.training.offsets import refit_offsets
from symmforce.training.plan import Plan
from symmforce.training.rehearsal import draw_sample
from symmforce.training.repulsion import raise_walls


def finish(loop: Loop, dataset: Dataset) -> list[str]:
    """Make the loop's model the best one, and complete it. The result is the warnings about the labels."""
    model, compute = loop.model, loop.plan.compute
    model.uncertainty = loop.parent_uncertainty  # An earlier call that was interrupted may have replaced it.

    # The latest weights check the labels, since wrong validation labels make an untrained model look best.
    latest = Evaluator(model, compute)
    with np.errstate(all="ignore"):  # An interruption may have caught the weights diverging.
        messages = convention_warnings(
            dataset.training.evaluated(latest) + dataset.validation.evaluated(latest)
        )

    outcome = loop.restore_best_model(dataset)
    refit_offsets(model, dataset.training, compute)
    if model.sizes.zbl:
        raise_walls(model, compute)
    calibrate(model, dataset, compute)

    final = Evaluator(model, compute)
    errors = {
        name: tabulate(
            examples.map_outputs(final, lambda example, outputs: error_sums(example.frame, outputs))
        )
        for name, examples in _named_sets(dataset).items()
    }
    model.metadata = model.metadata | {
        "errors": errors,
        "training": {
            "epochs": loop.epoch,
            "seconds": loop.seconds,
            "fraction_done": loop.fraction_done,
            "outcome": outcome,
        },
        "sample": draw_sample(dataset.training) + dataset.rehearsed,
        "history": learning_curve(loop.snapshot.history),
    }
    return messages


def write_results(model: Potential, dataset: Dataset, plan: Plan) -> None:
    """Write the model and its report, if the run has an output."""
    if plan.files:
        plan.files.save_model(model)
    if plan.has_report:
        evaluator = Evaluator(model, plan.compute)
        sets = {name: examples.evaluated(evaluator) for name, examples in _named_sets(dataset).items()}
        if plan.files and plan.files.report:
            from symmforce.report.page import write_report  # It brings matplotlib, which is slow to import.

            write_report(plan.files.report, plan.files.model.name, model, sets, plan.compute)


def _named_sets(dataset: Dataset) -> dict[str, ExampleSet]:
    sets = {"train": dataset.training, "valid": dataset.validation}
    return {name: examples for name, examples in sets.items() if examples.size}
