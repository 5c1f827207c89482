"""A baseline in `learn`: it labels a growing pool, and the teacher's labels correct it."""

import logging
from dataclasses import replace

from symmforce.data.cutoff import choose_cutoff
from symmforce.data.frame import Frame
from symmforce.potential import Potential
from symmforce.training.plan import Plan
from symmforce.workflows.borrow.baseline import Baseline
from symmforce.workflows.borrow.correction import Pair, best_scale, fit_correction, with_real_frames
from symmforce.workflows.borrow.run import PoolSize, fill_pool
from symmforce.workflows.borrow.trial import try_baseline

logger = logging.getLogger(__name__)

STEPS = 500  # of each fit of the trial and of the correction
MEMBERS, LONG_MEMBERS = 2, 6  # of the correction, in a usual round and before a final test
POOL_PER_LABEL, MAX_POOL_ATOMS = 30, 60_000  # frames for each real one, and atoms in all
POOL_SECONDS = 300.0  # at most, that the baseline takes over the whole pool
HELD_OUT = 3  # One real frame in this many tests the baseline.
RETRIAL = 3  # The baseline is tried again once there are this many times the real frames.


class Borrower:
    def __init__(self, baseline: Baseline, plan: Plan) -> None:
        self._baseline, self._plan = baseline, plan
        self._share, self._tried_on = 0.0, 0  # the baseline's in a trial, or 0; and the frames then
        self._explorer: Potential | None = None

    def frames_for(self, real: list[Frame], model: Potential | None, is_long: bool) -> list[Frame]:
        """Real and borrowed frames for a fit, or none while the baseline does not help."""
        cutoff = self._plan.model.cutoff or choose_cutoff(real, self._plan.model.preset)
        plan = replace(self._plan, model=replace(self._plan.model, cutoff=cutoff))
        cheap = self._baseline.labels_of(real)
        pairs = [Pair(frame, labels) for frame, labels in zip(real, cheap, strict=True) if labels]
        scale = best_scale(pairs)
        if len(pairs) >= max(2, RETRIAL * self._tried_on):
            self._try(pairs, scale, plan)
        if not (self._share and scale and (explorer := model or self._explorer)):
            return []
        size = PoolSize(POOL_SECONDS, min(MAX_POOL_ATOMS, POOL_PER_LABEL * sum(frame.size for frame in real)))
        starts = [frame.atoms for frame in real]
        fill_pool(self._baseline, explorer, starts, None, plan, size, stays_near=not self._baseline.pool)
        if not (pool := self._baseline.pool):
            return []
        correction = fit_correction(
            pairs, self._share * scale, plan, STEPS, LONG_MEMBERS if is_long else MEMBERS
        )
        borrowed = correction.applied_to(pool)
        self._baseline.keep_borrowed(borrowed)
        return with_real_frames(borrowed, real)

    def _try(self, pairs: list[Pair], scale: float, plan: Plan) -> None:
        self._share, self._tried_on = 0.0, len(pairs)
        training = [pair for index, pair in enumerate(pairs) if index % HELD_OUT != 1]
        elements = {number for pair in training for number in pair.real.composition}
        held_out = [pair for pair in pairs[1::HELD_OUT] if elements.issuperset(pair.real.composition)]
        if scale and held_out:
            trial = try_baseline(training, held_out, scale, plan, STEPS, None)
            self._share, self._explorer = trial.blend.share if trial.helps else 0.0, trial.plain
        if not self._share:
            logger.warning(
                "The baseline does not help on these %d labels, so none is borrowed for now.", len(pairs)
            )
