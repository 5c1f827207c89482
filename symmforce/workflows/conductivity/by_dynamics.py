"""The conductivity from driven dynamics: a force that is weak enough, and a cell that is large enough.

The error of a run goes as 1 / (f·√(atoms·time)). So a force f of twice the strength costs a quarter, and a
larger cell costs nothing more. Each check is therefore made at twice the answer's force.
"""

import logging
import math
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import cast

import numpy as np
from ase import Atoms, units
from scipy import fft

from symmforce.data.geometry import counts_for
from symmforce.dynamics.drive import SEGMENT
from symmforce.dynamics.modes import HBAR, TERAHERTZ
from symmforce.dynamics.thermo import density_of
from symmforce.errors import SimulationError
from symmforce.inference.committee import OF_DERIVATIVES, Committee
from symmforce.options.declaring import CellFreedom
from symmforce.options.dynamics import GuardOptions
from symmforce.potential import Potential
from symmforce.results import Estimate
from symmforce.workflows.conductivity.matter import Kind, Matter, mass_variances
from symmforce.workflows.conductivity.results import Shares, ThermalConductivity, Trial
from symmforce.workflows.conductivity.sample import WATTS, Conditions, Measured, Sample
from symmforce.workflows.melt.order import Order, State

logger = logging.getLogger(__name__)

# The first cell has at least these atoms. A crystal needs more, since its phonons go farther.
LEAST_ATOMS = {Kind.AMORPHOUS: 180, Kind.LATTICE: 400, Kind.CRYSTAL: 400}
LARGER = 3  # A cell is checked against one of at least this many times the atoms.
MOST_ATOMS = 20_000  # A cell of more is not checked.
STRONGEST = 0.064  # 1/Å. The force is halved from this on.
WEAKEST = 1e-6
# The response is not linear if the flux of heat is over this many times n·kT·√(kT/m).
FASTEST_FLUX = 1.0
# These shares of the precision are for the answer's noise, for a check's, and for a force that is too strong.
OF_ANSWER = 0.8
OF_CHECK = 0.6
OF_STRENGTH = 0.6
MEMBERS = 3
UNGUARDED = GuardOptions(max_uncertainty=1e9)  # A member is meant to stray a little from the data.


class Driven:
    def __init__(
        self, model: Potential, matter: Matter, committee: Committee, conditions: Conditions
    ) -> None:
        self._model = model
        self._committee = committee
        self._conditions = conditions
        self._temperature = conditions.options.temperature
        self._precision = conditions.options.precision
        self._trials: dict[tuple[int, float], Trial] = {}
        self.notes: list[str] = []
        start = self._supercell(matter)
        self._cell: CellFreedom = "isotropic" if matter.kind is Kind.AMORPHOUS else "full"
        logger.info("Letting %d atoms settle at %g K.", len(start), self._temperature)
        frames = conditions.settled(model, start, self._cell, "the start")
        if matter.kind is not Kind.AMORPHOUS and (state := Order(start).state_of(frames)) != State.CRYSTAL:
            raise SimulationError(
                f"at {self._temperature:g} K the crystal has turned into "
                f"{'a liquid' if state is State.LIQUID else state}; give the phase that is stable there"
            )
        self._settled = frames[-1]
        self._probes = matter.probes()
        self._pace = conditions.pace(model, self._settled)
        is_amorphous = matter.kind is Kind.AMORPHOUS
        self._is_liquid = is_amorphous and conditions.flows(model, self._settled, self._pace)
        self._is_glass = is_amorphous and not self._is_liquid

    def conductivity(self, reason: str) -> ThermalConductivity:
        sample = self._sample(self._settled)
        strength = self._weak_strength(sample, STRONGEST)
        smallest = sample, 2 * strength
        found = self._linear(sample, strength)
        while larger := self._larger_that_differs(sample, 2 * strength):
            try:
                weaker = self._weak_strength(larger, 2 * strength)
                before, found = found, self._linear(larger, weaker)
            except SimulationError:
                self._note_unchecked_size()
                break
            sample, strength = larger, weaker
            if _agree(found, before):  # It has differed only in bearing less force.
                break
        frequencies = 1000 * fft.rfftfreq(SEGMENT, self._pace.interval * self._pace.timestep)
        spectrum = found.spectrum * (_quantum_heats(frequencies, self._temperature) if self._is_glass else 1)
        factor = spectrum.sum() / found.value
        return ThermalConductivity(
            factor * found.value,
            factor * found.error,
            model_error=self._members_error(*smallest) * factor * found.value if self._committee else None,
            temperature=self._temperature,
            tensor=factor * found.tensor,
            tensor_error=factor * found.tensor_error,
            method="dynamics",
            reason=reason,
            density=density_of(sample.atoms),
            classical_value=Estimate(found.value, found.error) if self._is_glass else None,
            shares=Shares(frequencies + frequencies[1] / 2, spectrum.cumsum() / spectrum.sum()),
            trials=list(self._trials.values()),
        )

    def _weak_strength(self, sample: Sample, strength: float) -> float:
        """Return the first force below this one that gives what twice that force gives."""
        stronger, failures = None, 0
        while True:
            is_slow = None
            try:
                is_slow = self._flux(self._measure(sample, strength, math.inf), strength) < FASTEST_FLUX
                if is_slow and stronger:
                    weak = self._measure(sample, strength, OF_ANSWER)
                    excess = _excess(weak, self._measure(sample, stronger, OF_CHECK))
                    if abs(excess) <= OF_STRENGTH * self._precision or self._is_late():
                        return strength
                stronger = strength if is_slow else None
            except SimulationError:  # So strong a force can pile up heat in one wave.
                # If twice the force was borne for as long, then the force is not the cause.
                has_other_cause = stronger and is_slow is None
                stronger, failures = None, failures + 1
                if has_other_cause or failures > math.log2(STRONGEST / WEAKEST) / 2:
                    raise
            if (strength := strength / 2) < WEAKEST:
                raise SimulationError("the response is not linear under any force; give --method phonons")

    def _linear(self, sample: Sample, strength: float) -> Measured:
        """Return the conductivity under this force, less what the force itself adds to it."""
        weak = self._measure(sample, strength, OF_ANSWER)
        excess = _excess(weak, self._measure(sample, 2 * strength, OF_CHECK))
        return weak._replace(
            value=(1 - excess) * weak.value,
            error=math.hypot(weak.error, excess * weak.value),
            tensor=(1 - excess) * weak.tensor,
            tensor_error=np.hypot(weak.tensor_error, excess * weak.tensor),
            spectrum=(1 - excess) * weak.spectrum,
        )

    def _larger_that_differs(self, sample: Sample, strength: float) -> Sample | None:
        if len(sample.atoms) > MOST_ATOMS:
            return None
        if self._is_late():
            self.notes.append(f"At {self._temperature:g} K, no time was left to try a larger cell.")
            return None
        copies = sample.atoms.repeat(counts_for(sample.atoms, LARGER * len(sample.atoms)))
        copies.set_momenta(None)  # Copies with equal velocities would stay equal.
        fixed = replace(self._conditions, options=replace(self._conditions.options, keep_cell=True))
        name = f"a cell of {len(copies)} atoms"
        larger = self._sample(fixed.settled(self._model, copies, self._cell, name, self._pace.twin)[-1])
        own = self._measure(sample, strength, OF_CHECK)
        try:
            return None if _agree(self._measure(larger, strength, OF_ANSWER), own) else larger
        except SimulationError:
            # A solid's longer waves may not bear this force. A liquid has none that carry heat.
            if not self._is_liquid:
                return larger
            self._note_unchecked_size()
            return None

    def _note_unchecked_size(self) -> None:
        self.notes.append(
            f"At {self._temperature:g} K a larger cell did not last, so the error leaves out the cell's size."
        )

    def _members_error(self, sample: Sample, strength: float) -> float:
        """Return the model's error as a share. The runs' noise is taken out of it, but for a half."""
        conditions = replace(self._conditions, guard=UNGUARDED)
        own, others = self._measure(sample, strength, OF_CHECK), []
        for number, member in enumerate(self._committee.members()[:MEMBERS]):
            model, name, twin = cast(Potential, member.model), f"member {number + 1}", self._pace.twin
            logger.info("Asking %s of the committee.", name)
            if twin:
                twin = replace(twin, trial=replace(twin.trial, model_digest=model.digest()))
            with suppress(SimulationError):
                atoms = conditions.settled(model, self._settled, self._cell, name, twin)[-1]
                other = Sample(name, model, atoms, self._probes, self._pace._replace(twin=twin), conditions)
                others.append(other.measure(strength, self._precision))
        if len(others) < 2:
            self.notes.append("There is no model error, since the committee's runs have blown up.")
            return math.nan
        variance = np.mean([(each.value - own.value) ** 2 for each in others])
        noise = np.mean([each.error**2 + own.error**2 for each in others])
        spread = math.sqrt(max(variance - noise, noise / 4)) / own.value
        return OF_DERIVATIVES * self._committee.widening([self._settled]) * spread

    def _measure(self, sample: Sample, strength: float, share: float) -> Measured:
        """Measure to this share of the precision, and note the trial."""
        found, atoms = sample.measure(strength, share * self._precision), len(sample.atoms)
        trial = Trial(atoms, found.value, drive=strength, error=found.error, time_ps=found.time_ps)
        if self._trials.get((atoms, strength)) != trial:
            logger.info(
                "%d atoms under %.2g/Å give %.3g ± %.2g W/(m·K).", atoms, strength, found.value, found.error
            )
        self._trials[atoms, strength] = trial
        return found

    def _flux(self, found: Measured, strength: float) -> float:
        """Return the flux of heat in units of n·kT·√(kT/m)."""
        atoms, thermal_energy = self._settled, units.kB * self._temperature
        speed = math.sqrt(thermal_energy / atoms.get_masses().mean())
        flux = np.linalg.eigvalsh(found.tensor).max() / WATTS * self._temperature * strength
        return flux * atoms.cell.volume / (len(atoms) * thermal_energy * speed)

    def _sample(self, atoms: Atoms) -> Sample:
        return Sample("the model", self._model, atoms, self._probes, self._pace, self._conditions)

    def _supercell(self, matter: Matter) -> Atoms:
        """A crystal's masses are drawn with the variance of its isotopes."""
        atoms = matter.atoms.repeat(counts_for(matter.atoms, LEAST_ATOMS[matter.kind]))
        if self._conditions.options.isotopes and matter.kind is Kind.CRYSTAL:
            signs = np.random.default_rng(self._conditions.options.seed).choice([-1, 1], len(atoms))
            atoms.set_masses(atoms.get_masses() * (1 + signs * np.sqrt(mass_variances(atoms))))
        return atoms

    def _is_late(self) -> bool:
        return monotonic() > self._conditions.deadline


def _excess(weak: Measured, strong: Measured) -> float:
    """Return the share that a force adds to the value, from the value under twice that force.

    It is a third of their difference if it goes as the force's square, and less if it is steeper. So a sixth
    is taken, and counts as its own error too.
    """
    return (strong.value / weak.value - 1) / 6


def _agree(one: Measured, other: Measured) -> bool:
    return abs(one.value - other.value) <= 2 * math.hypot(one.error, other.error)


def _quantum_heats(frequencies: np.ndarray, temperature: float) -> np.ndarray:
    """Return the heat capacity of a mode at each of these THz, over the classical one."""
    halves = np.clip(HBAR * TERAHERTZ * frequencies / (2 * units.kB * temperature), 1e-9, 300)
    return (halves / np.sinh(halves)) ** 2
