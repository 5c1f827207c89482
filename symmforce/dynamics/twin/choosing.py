"""Which twin and how many inner steps are quickest, and whether a run is long enough to repay them.

Costs come from the sizes and not from a clock, so that a seed repeats a run on a busy machine too.
"""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms

from symmforce.backends.cpu.engine import CpuEngine
from symmforce.backends.cpu.twin_engine import TwinEngine
from symmforce.backends.integrator import Motion
from symmforce.compute import Compute
from symmforce.data.neighbors import find_neighbors
from symmforce.dynamics.defaults import vibrations_of
from symmforce.dynamics.twin.making import (
    MOST_ATOMS,
    SETTLING_STEPS,
    TRIAL_SAMPLES,
    energy_noise,
    hot_pairs,
    side_run,
    thermal_energy_of,
)
from symmforce.model.architecture import MAX_OWN_MATRICES, Architecture
from symmforce.potential import Potential
from symmforce.training.twin_file import Trial, Twin

logger = logging.getLogger(__name__)


class Rung(NamedTuple):
    """One of the twins that are tried."""

    neighbors: int  # within its cutoff
    radial: int
    shifts: int


LADDER = Rung(14, 8, 2), Rung(22, 16, 3)  # The cheaper one comes first.
FIT_STEPS = 1500
POOL_STEPS = 1000  # The hot run has this many steps, or more if it then takes under half the time of a fit.
PROBED_FRAMES = 4
# An outer step may advance the stiffest vibration by these radians. At 2π/3 the two resonate.
OUTER_PHASE = 1.9
# With a twin, the total energy may vary NOISE times as much as with plain steps. Those may be far shorter
# than they need to be, so it may always vary by THERMAL_NOISE times kT·√atoms.
NOISE = 2.0
THERMAL_NOISE = 0.004
LEAST_GAIN = 1.15  # A twin, or a larger one, must promise to make the run this many times as fast.
REPAYMENT = 2.0  # It must also save this many times what it costs to make.

# One core takes these seconds for an operation, for an atom's step beside those, and for a step of a fit.
OPERATION_SECONDS = 6e-12
ATOM_SECONDS = 3e-7
FIT_STEP_SECONDS = 1e-3
BATCH_ATOMS = 128  # A step of a fit takes longer for frames of more atoms than this.
CHARGES = 1.5  # Their sums make a step this many times as long.


class Chooser:
    """The run will need the model's outputs at the `intervals`."""

    def __init__(
        self,
        model: Potential,
        engine: CpuEngine,
        compute: Compute,
        motion: Motion,
        timestep: float,
        intervals: Sequence[int],
    ) -> None:
        self._model = model
        self._engine = engine
        self._compute = compute
        self._intervals = intervals
        self._timestep = timestep
        self._atoms = len(motion.atoms)
        self._distances = _distances(motion, model.cutoff)
        self._step_seconds = self._seconds(model.sizes) * (CHARGES if model.charges else 1)
        self.pairs: list = []  # Those of earlier twins stay, since the run may come back to their matter.

    @property
    def price(self) -> float:
        """The plain steps that take as long as the making of a twin does."""
        return SETTLING_STEPS + self._pool_steps + 12 * TRIAL_SAMPLES + len(LADDER) * self._fit_price

    @property
    def _fit_price(self) -> float:
        frames = max(1, min(self._atoms, MOST_ATOMS) / BATCH_ATOMS)
        return FIT_STEPS * FIT_STEP_SECONDS * math.sqrt(frames) / self._step_seconds

    @property
    def _pool_steps(self) -> int:
        return max(POOL_STEPS, round(self._fit_price / 2))

    def repays(self, motion: Motion, steps: int, counts: Sequence[int]) -> bool:
        """Say whether the cheapest twin would, with one of these `counts` of inner steps."""
        if steps < REPAYMENT * self.price:
            return False
        stable, sizes = self.most_stable([motion.atoms]), self._sizes(LADDER[0])
        cost = min((self._cost(sizes, count) for count in counts if count <= stable), default=1.0)
        return cost < 1 / LEAST_GAIN and steps * (1 - cost) > REPAYMENT * self.price

    def most_stable(self, structures: Sequence[Atoms]) -> int:
        """Return the most inner steps that stay clear of resonance with these structures' vibrations."""
        highest = np.median([vibrations_of(self._engine, atoms).highest for atoms in structures])
        return int(OUTER_PHASE / (highest * self._timestep))

    def choose(self, motion: Motion, counts: Sequence[int], is_forced: bool) -> Twin | None:
        """Return the quickest twin that passes its trial. With `is_forced`, the best is good enough."""
        from symmforce.training.twin import fit_twin  # A run with no twin need not import the training.

        pairs, hot = hot_pairs(self._engine, motion, self._sizes(LADDER[-1]).cutoff, self._pool_steps)
        if not hot or not pairs:
            return None
        self.pairs = [*self.pairs[::2], *pairs]
        self._distances = _distances(hot, self._model.cutoff)
        allowed = self._allowed_noise(hot)
        if not is_forced:
            # One frame may catch a bond at its stiffest. A piece of a large structure has loose atoms.
            whole = [pair.before.atoms for pair in pairs if len(pair.before.atoms) == self._atoms]
            stable = self.most_stable([hot.atoms, *whole[:: len(pairs) // PROBED_FRAMES + 1]])
            counts = [count for count in counts if count <= stable]
        best, lowest = None, math.inf if is_forced else 1.0
        for sizes in map(self._sizes, LADDER):
            costs = {count: self._cost(sizes, count) for count in counts}
            if not (worthwhile := [count for count in counts if LEAST_GAIN * costs[count] < lowest]):
                break
            model = fit_twin(self._model, self.pairs, sizes, FIT_STEPS, motion.bath.seed)
            most = math.inf
            for count in sorted(worthwhile, key=costs.__getitem__):
                if count > most:
                    continue
                twin = self._tried(model, count, hot)
                if twin.trial.noise <= allowed < math.inf:
                    best, lowest = twin, costs[count]
                    break
                if 0 < allowed < twin.trial.noise < math.inf:  # It grows as the count's cube at most.
                    most = count * (allowed / twin.trial.noise) ** (1 / 3)
                if is_forced and lowest == math.inf and twin.trial.noise < math.inf:
                    best = twin
        return best

    def tried_again(self, twin: Twin, motion: Motion) -> Twin | None:
        """Return the twin with a new trial, if it passes one from this motion too."""
        start = side_run(motion, motion.bath)
        start.outputs = self._engine(start.atoms)
        twin = self._tried(twin.model, twin.trial.inner_steps, start)
        return twin if twin.trial.noise <= self._allowed_noise(start) < math.inf else None

    def _allowed_noise(self, motion: Motion) -> float:
        noise = energy_noise(self._engine, motion, 3) / self._atoms
        logger.debug("With plain steps, the energy varies by %.3g eV for an atom.", noise)
        return max(NOISE * noise, THERMAL_NOISE * thermal_energy_of(motion) / math.sqrt(self._atoms))

    def _tried(self, model: Potential, count: int, motion: Motion) -> Twin:
        engine = TwinEngine(model, self._engine, count, self._compute)
        noise = energy_noise(engine, motion, count) / self._atoms
        logger.debug("With %d inner steps, the energy varies by %.3g eV for an atom.", count, noise)
        missed = float(engine.missed[0]) / TRIAL_SAMPLES / self._atoms
        return Twin(model, Trial(self._model.digest(), self._timestep, count, missed, noise))

    def _sizes(self, rung: Rung) -> Architecture:
        farthest = np.append(self._distances, self._model.cutoff)
        elements = len(self._model.numbers)
        return Architecture(
            cutoff=float(farthest[min(len(self._distances), rung.neighbors * self._atoms)]),
            radial=rung.radial,
            channels=8,
            l_max=2,
            shifts=rung.shifts,
            products=0,
            l_product=0,
            hidden=16,
            layers=1,
            element_rank=elements if elements <= MAX_OWN_MATRICES else 1,
            zbl=self._model.sizes.zbl,
        )

    def _seconds(self, sizes: Architecture) -> float:
        neighbors = np.searchsorted(self._distances, sizes.cutoff) / self._atoms
        return self._atoms * (ATOM_SECONDS + OPERATION_SECONDS * sizes.flops(neighbors))

    def _cost(self, twin: Architecture, count: int) -> float:
        """Return a step's time over a plain one's. An output between two outer steps takes plain ones."""
        plain = sum((count - math.gcd(count, each)) / 2 / each for each in set(self._intervals))
        return self._seconds(twin) / self._step_seconds + 1 / count + plain


def _distances(motion: Motion, cutoff: float) -> np.ndarray:
    """Return those of all edges, in rising order."""
    return np.sort(np.linalg.norm(find_neighbors(motion.atoms, cutoff)[2], axis=1))
