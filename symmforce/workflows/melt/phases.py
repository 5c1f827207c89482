"""The solid and the liquid at constant pressure: their enthalpies, their cells and some of their frames."""

import logging
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from threading import Lock
from typing import Any

import numpy as np
from ase import Atoms, units

from symmforce.backends.integrator import Motion
from symmforce.backends.select import Work, choose_hardware, make_engine
from symmforce.compute import Compute
from symmforce.dynamics.defaults import vibrations_of
from symmforce.dynamics.simulate import Observer, Simulation, Watch
from symmforce.dynamics.thermo import Thermo
from symmforce.errors import SimulationError
from symmforce.options.declaring import CellFreedom
from symmforce.options.dynamics import DynamicsOptions
from symmforce.options.melting import MeltOptions
from symmforce.potential import Potential
from symmforce.runs.journal import Journal
from symmforce.threads import side_by_side
from symmforce.training.twin_file import Twin
from symmforce.workflows.analyze.series import mean_of
from symmforce.workflows.melt.order import Order, State, has_flowed, spacing_of
from symmforce.workflows.structures import moved_to

logger = logging.getLogger(__name__)

# Lengths are in steps, since the timestep follows the atoms' own pace.
HEATING_STEPS, SETTLING_STEPS, SAMPLE_INTERVAL = 600, 400, 10
FRAMES = 12  # that a run keeps
# At the first temperature, atoms on their own springs swing by this share of their spacing.
FIRST_AMPLITUDE = 0.075
HEATING, MAX_HEATINGS = 1.12, 25  # the factor from one temperature to the next, and their number
SUPERHEATING = 1.4  # A perfect crystal melts within such a run at about this many times its melting point.

MAX_TRIES = 6  # A phase that does not last is tried at up to this many temperatures.
RETREAT = 1.07  # Each lies this factor further into the range in which that phase is stable.
HOP = 0.9  # An atom whose mean place lies this share of the atoms' spacing from its site has hopped.

# Only the configurations count here, and they stay right at longer steps than md's: the radians of the
# stiffest vibration in one, and the Å that the lightest atom moves at its thermal speed.
STEP_PHASE, STEP_MOVE = 0.45, 0.05


@dataclass(frozen=True)
class Phase:
    """What one run has shown. Its figures are for one atom."""

    temperature: float  # K
    state: State
    frames: list[Atoms]
    enthalpy: float  # eV, with the kinetic energy
    enthalpy_error: float
    volume: float  # Å³
    volume_error: float

    @property
    def mean_cell(self) -> np.ndarray:
        cell = np.mean([frame.cell.array for frame in self.frames], 0)
        return cell * (self.volume * len(self.frames[0]) / abs(np.linalg.det(cell))) ** (1 / 3)

    def displacements(self, origin: Atoms) -> np.ndarray:
        """(frames, atoms, 3) Å from the places in another frame, less any drift of the whole."""
        moves = [
            frame.get_scaled_positions(False) - origin.get_scaled_positions(False) for frame in self.frames
        ]
        return (moves - np.mean(moves, 1, keepdims=True)) @ self.mean_cell


class Phases:
    """Runs of one supercell.

    `watch` gives each an observer, which may end it, and so does `watch_heating`.
    """

    def __init__(
        self,
        model: Potential,
        crystal: Atoms,
        options: MeltOptions,
        compute: Compute,
        journal: Journal,
        watch: Watch,
        watch_heating: Watch | None = None,
    ) -> None:
        self.model = model
        self.crystal = crystal
        self.options = options
        # A switch returns to Python in each step, which a GPU would wait for. So it takes only a named one.
        self.stepwise = compute.on_cpu() if compute.is_auto else compute
        self.compute = compute = choose_hardware(compute, model.sizes, model.numbers, Work(len(crystal)))
        self.journal = journal
        self.watch, self._watch_heating, self._order = watch, watch_heating, Order(crystal)
        self._fixed_cells: dict[str, np.ndarray] = {}  # by the kind of run
        self._make_twin: Callable[[], Twin | None] = lambda: None
        self._twin_lock = Lock()
        self._vibrations = vibrations_of(make_engine(model, compute), crystal)

    def timestep(self, temperature: float) -> float:
        """fs"""
        speed = math.sqrt(3 * units.kB * temperature / self.crystal.get_masses().min()) * units.fs
        return min(STEP_PHASE / self._vibrations.highest, STEP_MOVE / speed)

    @property
    def of_cell(self) -> str:
        """This ending tells the parts of this cell from those of the journal's first, which have none."""
        heating = f"heating of {len(self.crystal)} atoms"
        first = next((name for name in list(self.journal.parts) if name.startswith("heating")), heating)
        return "" if first.startswith(heating) else f" of {len(self.crystal)} atoms"

    def fix_cells(self, large: Atoms, solid: Phase, liquid: Phase) -> None:
        """Hold both phases at the mean cells that they have in the runs of a `large` crystal.

        The liquid's cell is a cube, which few crystals fit, so that it does not freeze.
        """
        self._fixed_cells = {
            "solid": self.crystal.cell.array @ np.linalg.solve(large.cell.array, solid.mean_cell),
            "liquid": np.eye(3) * (liquid.volume * len(self.crystal)) ** (1 / 3),
        }

    def plan_twin(self, melt: Phase, temperature: float, steps: int) -> None:
        """Fit one to the liquid, whose atoms meet in more ways than the solid's, if these steps repay it."""
        timestep, seed = self.timestep(temperature), self.seed_for("twin")
        options = DynamicsOptions(steps, timestep, temperature, pressure=self.options.pressure, seed=seed)
        self._make_twin = cache(
            lambda: Simulation(self.model, melt.frames[-1].copy(), options, self.compute).twin
        )

    @property
    def twin(self) -> Twin | None:
        """All runs share it, since few would repay one of their own. The first that needs it makes it."""
        with self._twin_lock:
            return self._make_twin()

    def seed_for(self, name: str) -> int:
        return zlib.crc32(f"{self.options.seed} {name}".encode())

    def melt(self) -> Phase:
        """The liquid, from the crystal at ever higher temperatures.

        They start well below its melting point.
        """
        temperature = self._first_temperature()
        for _ in range(MAX_HEATINGS):
            phase = self._run(
                "heating", self.crystal, temperature, HEATING_STEPS, "isotropic", self.compute.threads
            )
            if phase.state is State.LIQUID:
                return phase
            temperature *= HEATING
        raise SimulationError(f"the crystal has not melted at {phase.temperature:.0f} K")

    def solid(self, temperature: float, steps: int, threads: int) -> Phase:
        return self._run("solid", self.crystal, temperature, steps, "full", threads)

    def liquid(self, melt: Phase, temperature: float, steps: int, threads: int) -> Phase:
        return self._run("liquid", melt.frames[-1], temperature, steps, "isotropic", threads)

    def lasting(
        self, melt: Phase, temperature: float, steps: int, tries: int = MAX_TRIES, on_sites: bool = False
    ) -> list[Phase]:
        """Return the solid and the liquid. One that changes is run again, cooler or hotter as suits it.

        With `on_sites`, no atom of the solid may hop either.
        """
        logger.info("Running the solid and the liquid at %.0f K.", temperature)

        def run(is_solid: bool, threads: int) -> Phase:
            for retreat in RETREAT ** np.arange(tries):
                if is_solid:
                    phase = self.solid(round(temperature / retreat), steps, threads)
                    fault = self._fault_of_solid(phase, on_sites)
                else:
                    phase = self.liquid(melt, round(temperature * retreat), steps, threads)
                    fault = None if _flows(phase) else "the liquid froze"
                if not fault:
                    return phase
                logger.info("At %.0f K, %s.", phase.temperature, fault)
            span = f"at {temperature:.0f} K and still at {phase.temperature:.0f} K"
            raise SimulationError(f"{fault} {span}; give the crystal that is stable where it melts")

        return side_by_side(run, [True, False], self.compute.threads_for_runs)

    def _fault_of_solid(self, solid: Phase, on_sites: bool) -> str | None:
        if solid.state is not State.CRYSTAL:
            return "the solid melted" if solid.state is State.LIQUID else "the solid changed its phase"
        places = solid.displacements(self.crystal)[len(solid.frames) // 2 :].mean(0)
        has_hopped = np.linalg.norm(places, axis=1).max() > HOP * spacing_of(solid.frames[0])
        return "the solid's atoms left their sites" if on_sites and has_hopped else None

    def _first_temperature(self) -> float:
        """A spring of frequency ω gives ⟨u²⟩ = 3·kT / (m·ω²)."""
        frequency = self._vibrations.rms / units.fs
        mass = 1 / np.mean(1 / self.crystal.get_masses())
        return mass * (frequency * FIRST_AMPLITUDE * spacing_of(self.crystal)) ** 2 / (3 * units.kB)

    def _run(
        self, kind: str, start: Atoms, temperature: float, steps: int, cell: CellFreedom, threads: int
    ) -> Phase:
        name = f"{kind} of {len(start)} atoms at {temperature:.0f} K for {steps} steps"
        options = DynamicsOptions(
            SETTLING_STEPS + steps,
            timestep=self.timestep(temperature),
            temperature=temperature,
            pressure=self.options.pressure,
            cell=cell,
            seed=self.seed_for(name),
        )
        if kind == "heating":  # Its last frames tell.
            options = replace(options, steps=steps)
        if kind in self._fixed_cells:
            name += " in a fixed cell"
            options = replace(options, pressure=None, cell=None)
            start = start.copy()
            start.set_cell(self._fixed_cells[kind], scale_atoms=True)
        watch = self._watch_heating if kind == "heating" else self.watch
        found = self.journal.remember(name, lambda: self._simulate(start, options, watch, threads))
        frames = [moved_to(self.crystal, *frame) for frame in found["frames"]]
        state = self._order.state_of(frames[-FRAMES // 3 :])
        return Phase(found["temperature"], state, frames, *found["means"])

    def _simulate(
        self, start: Atoms, options: DynamicsOptions, watch: Watch | None, threads: int
    ) -> dict[str, Any]:
        assert options.temperature
        compute = replace(self.compute, threads=threads)
        simulation = Simulation(self.model, start.copy(), options, compute, twin=self.twin)
        samples, frames = [], []
        interval = (options.steps - SETTLING_STEPS) // FRAMES

        def measure(motion: Motion, thermo: Thermo) -> None:
            if motion.step > SETTLING_STEPS:
                samples.append((thermo.potential_eV, thermo.volume_A3))

        def keep(motion: Motion, _: Thermo) -> None:
            frames.append((motion.atoms.positions.round(5), motion.atoms.cell.array.copy()))

        observers = [simulation.about_every(SAMPLE_INTERVAL, measure), Observer.every(interval, keep)]
        simulation.run([watch(simulation), *observers] if watch else observers)
        energies, volumes = np.array(samples).T / len(start)
        heat = 1.5 * units.kB * options.temperature
        enthalpy = mean_of(energies + self.options.pressure * units.GPa * volumes + heat)
        volume = mean_of(volumes)
        means = enthalpy.value, enthalpy.error, volume.value, volume.error
        return {"temperature": options.temperature, "means": means, "frames": frames[-FRAMES:]}


def _flows(liquid: Phase) -> bool:
    moved = np.square(liquid.displacements(liquid.frames[0])[-1]).sum(1).mean()
    return liquid.state is State.LIQUID and has_flowed(liquid.frames[0], moved)
