"""Borrowing with no baseline.

The mean of several fits to a few frames errs less than one, and labels the pool.
"""

import logging
from dataclasses import replace
from time import monotonic

import numpy as np

from symmforce.data.frame import Frame
from symmforce.training.dataset import Dataset
from symmforce.training.fit import fit, with_steps
from symmforce.training.plan import Plan
from symmforce.workflows.borrow.correction import Pair, fit_correction
from symmforce.workflows.borrow.pool import explore
from symmforce.workflows.borrow.run import INTERVALS, MEMBERS, STEPS, Borrowing, Record, until

logger = logging.getLogger(__name__)

MEMBERS_SHARE, POOL_SHARE = 0.45, 0.1  # of a run's time, at most
POOL_PER_ATOM, FRAMES_PER_RUN = 30, 10  # atoms in the pool for each real one, and frames from one start


def borrow_from_the_mean(dataset: Dataset, seconds: float, plan: Plan) -> Borrowing:
    began = monotonic()
    real = dataset.training.map(lambda example: example.frame)
    logger.info(
        "The frames limit this fit, and not its time. So the mean of several fits labels more of them."
    )
    mean = fit_correction(
        [Pair(frame, _blank(frame)) for frame in real], 0.0, plan, STEPS, MEMBERS, MEMBERS_SHARE * seconds
    )
    explorer = fit(real, with_steps(plan, real, STEPS, POOL_SHARE * seconds))
    rng = np.random.default_rng(plan.fit.seed)
    compute = plan.compute.on_cpu()
    frames = explore(
        explorer, [frame.atoms for frame in real], 0.0, FRAMES_PER_RUN, INTERVALS[0], compute, rng
    )
    deadline = monotonic() + POOL_SHARE * seconds
    pool = until(frames, POOL_PER_ATOM * dataset.statistics.atoms, lambda: monotonic() > deadline)
    forces_alone = [Frame(atoms, {"forces": np.zeros((len(atoms), 3))}) for atoms in pool]
    borrowed = mean.applied_to(forces_alone) if forces_alone else []
    return Borrowing(borrowed, Record(len(borrowed), 0.0, monotonic() - began))


def _blank(frame: Frame) -> Frame:
    """The labels of a baseline that knows nothing."""
    return replace(frame, labels={name: 0 * values for name, values in frame.labels.items()})
