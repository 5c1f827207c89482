"""The runs that a melting point takes, each chosen from what those before it have shown."""

import logging
import math
from dataclasses import replace

import numpy as np
from ase import units

from symmforce.errors import SimulationError
from symmforce.threads import side_by_side
from symmforce.workflows.melt.curves import Curve, crossing
from symmforce.workflows.melt.phases import SUPERHEATING, Phase, Phases
from symmforce.workflows.melt.switching import Switch, einstein_crystal, simple_fluid

logger = logging.getLogger(__name__)

PHASE_STEPS = 2400
SHORTEST_SWITCH, FIRST_SWITCH, LONGEST_SWITCH = 600, 1500, 24_000  # steps each way
STEPS_BY_PRECISION = 130  # Over the precision, this is about the number of steps in all runs together.
LATER_TRIES = 2  # Near the melting point both phases must last, but a small cell may change once by chance.
WIDEST_GAP = 1.2  # The liquid's reference may be this many times as hot as the solid's.
NEAR = 0.025  # A run must lie within this share of the melting point.
LONGEST_STRIDE = 0.1  # of a run's temperature, to that of the next
FAR = 0.08  # If the first guess is off by more than this share, the search begins again.
MAX_ROUNDS = 24
SIZE_ERROR = 2.0  # kT for the whole cell, that the corrections to an infinite one may miss
IRREVERSIBLE = 0.5  # kT for an atom, dissipated in a switch


class Search:
    """Once it is made, `solid` and `liquid` give the melting point to the precision, or the best so far."""

    def __init__(self, phases: Phases, melt: Phase) -> None:
        self._phases, self._threads, self._melt = phases, phases.stepwise.threads_for_runs, melt
        self.crystal = phases.crystal
        guess = melt.temperature / SUPERHEATING
        phases.plan_twin(melt, guess, round(STEPS_BY_PRECISION / phases.options.precision))
        self._begin(guess)
        if abs(self.melting_point / guess - 1) > FAR:  # The references are best near the melting point.
            self._begin(self.melting_point)
        cold, hot = self.solid.reference.temperature, self.liquid.reference.temperature
        if hot > WIDEST_GAP * cold:
            raise SimulationError(
                f"from {cold:.0f} to {hot:.0f} K, there is no temperature at which the liquid flows and the "
                "solid's atoms keep their sites, as the free energies need; it "
                "may be a glass former or a superionic solid"
            )
        for _ in range(MAX_ROUNDS):
            if not self._improve():
                break

    @property
    def melting_point(self) -> float:
        return crossing(self.solid, self.liquid)

    @property
    def latent_heat(self) -> float:
        """eV for an atom"""
        return float((self.liquid.enthalpy() - self.solid.enthalpy())(self.melting_point))

    def errors(self) -> tuple[float, float, float]:
        """Return the relative errors that the switches, the enthalpies and the cell's size cause."""
        temperature, curves = self.melting_point, (self.solid, self.liquid)
        switching = math.hypot(*(curve.switching_error(temperature) for curve in curves))
        enthalpies = math.hypot(*(curve.enthalpy_error(temperature) for curve in curves))
        size = SIZE_ERROR * units.kB * temperature / len(self.crystal)
        return switching / self.latent_heat, enthalpies / self.latent_heat, size / self.latent_heat

    def _begin(self, temperature: float) -> None:
        solid, liquid = self._phases.lasting(self._melt, temperature, PHASE_STEPS, on_sites=True)
        pressure = self._phases.options.pressure
        self._tried = [temperature]  # Both phases have been run at or near each of these.
        self.solid = Curve(einstein_crystal(self.crystal, solid), pressure, [solid])
        self.liquid = Curve(simple_fluid(liquid), pressure, [liquid])
        self._switch(FIRST_SWITCH)

    def _improve(self) -> bool:
        """Do what the result lacks most, and say whether it lacked anything."""
        temperature, precision = self.melting_point, self._phases.options.precision
        switching, enthalpies, size = self.errors()
        logger.info("So far: %.0f ± %.0f K.", temperature, temperature * math.hypot(*self.errors()))
        nearest = min(self._tried, key=lambda each: abs(each - temperature))
        wanted = math.sqrt(max(precision**2 - size**2, precision**2 / 4))
        if abs(temperature / nearest - 1) > NEAR + switching:
            self._add_phases(
                float(np.clip(temperature, nearest / (1 + LONGEST_STRIDE), nearest * (1 + LONGEST_STRIDE)))
            )
        elif math.hypot(switching, enthalpies) <= wanted:
            return False
        elif enthalpies > wanted / 2:
            self._add_phases(
                (temperature + self.solid.reference.temperature) / 2, PHASE_STEPS * len(self.solid.phases)
            )
        else:
            done = sum(each.steps for each in self.solid.switches)
            lacking = done * (1.1 * switching**2 / (wanted**2 - enthalpies**2) - 1) / self._copies
            self._switch(int(np.clip(round(lacking, -2), SHORTEST_SWITCH, min(LONGEST_SWITCH, 4 * done))))
        return True

    def _add_phases(self, temperature: float, steps: int = PHASE_STEPS) -> None:
        solid, liquid = self._phases.lasting(self._melt, temperature, steps, LATER_TRIES)
        self._tried.append(temperature)
        self.solid.phases.append(solid)
        self.liquid.phases.append(liquid)

    @property
    def _copies(self) -> int:
        """Of each phase's switch, that run side by side."""
        return max(1, self._threads // 2)

    def _switch(self, steps: int) -> None:
        logger.info("Switching both to their references and back, in %d steps each way.", steps)
        phases = self._phases
        curves = {"solid": self.solid, "liquid": self.liquid}
        done = len(self.solid.switches)

        def run(task: tuple[str, int], threads: int) -> Switch:
            reference = curves[task[0]].reference
            name = f"switch {task[1]} of the {task[0]} at {reference.temperature:.0f} K in {steps} steps"
            timestep = phases.timestep(reference.temperature)
            seed = phases.seed_for(name)
            arguments = (
                phases.model,
                replace(phases.stepwise, threads=threads),
                steps,
                timestep,
                seed,
                phases.watch,
            )
            return Switch(
                *phases.journal.remember(
                    name + phases.of_cell, lambda: reference.switch(*arguments, phases.twin)
                )
            )

        tasks = [(name, done + copy) for copy in range(self._copies) for name in curves]
        for (name, _), switch in zip(tasks, side_by_side(run, tasks, self._threads), strict=True):
            curves[name].switches.append(switch)
            thermal_energy = units.kB * curves[name].reference.temperature
            if switch.dissipation > IRREVERSIBLE * thermal_energy * len(phases.crystal):
                raise SimulationError(
                    f"the {name} does not switch reversibly to its reference; it may hold molecules"
                )
