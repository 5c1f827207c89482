"""A simulation, written to a trajectory that it can go on from."""

import logging
from collections.abc import Callable
from typing import Any

from ase import Atoms

from symmforce.dynamics.observers import recorders
from symmforce.dynamics.simulate import DynamicsProgress, Observer, Origin, Simulation
from symmforce.dynamics.trajectory import Trajectory, ensemble_of
from symmforce.errors import SimulationError, UncertaintyError
from symmforce.options.compute import ComputeOptions
from symmforce.options.declaring import choose
from symmforce.options.dynamics import BiasOptions, DynamicsOptions, FieldOptions, GuardOptions
from symmforce.potential import Potential
from symmforce.runs.resuming import Values, kept_options, resumed_options

logger = logging.getLogger(__name__)

# Frames keep these, as `md_<name>`.
GROUPS = DynamicsOptions, BiasOptions, FieldOptions, GuardOptions, ComputeOptions


def record(
    simulation: Simulation,
    model: Potential,
    trajectory: Trajectory | None,
    watch: Observer,
    progress: Callable[[DynamicsProgress], None] | None = None,
) -> None:
    """Run a simulation into a trajectory. `watch` sees each step first, and may end the run."""
    motion = simulation.motion
    used = {"dtype": simulation.compute.numpy_dtype, "electric_field": simulation.engine.electric_field}
    kept = kept_options(vars(simulation.options) | used, GROUPS)
    motion.atoms.info |= {f"md_{name}": value for name, value in kept.items()}
    if trajectory is None:
        simulation.run([watch], progress)
        return
    writers = recorders(simulation, model, trajectory)
    with trajectory.open():
        try:
            simulation.run([watch, *writers], progress)
        except SimulationError as error:
            if isinstance(error, UncertaintyError):  # This frame is the one to look at, and to label.
                for writer in writers:
                    if writer.sees_last_step:
                        writer.see(motion, simulation.thermo())
            raise type(error)(f"{error} The frames up to then are in {trajectory.path}.") from error


def going_on_from(last: Atoms, given: Values, file: str) -> tuple[dict[str, Any], Origin]:
    """Return the given options, and those of the last frame that they neither replace nor contradict."""
    stored = {key.removeprefix("md_"): value for key, value in last.info.items() if key.startswith("md_")}
    stored.setdefault("repeat", (1, 1, 1))
    stored["ensemble"] = ensemble_of(last)
    new = choose(DynamicsOptions, given)
    outdated = []
    if new.temperature not in (None, stored.get("temperature")):
        outdated += ["final_temperature", "present_temperature"]
    if new.ensemble == "nve":
        outdated += ["final_temperature", "pressure", "cell", "swap"]
    if new.timestep not in (None, stored.get("timestep")):
        outdated += ["sample_interval"]
    stored = {name: value for name, value in stored.items() if name not in outdated}
    options = resumed_options(given, stored, GROUPS, file)
    step = int(last.info["step"])
    steps = choose(DynamicsOptions, options, f"{file}: ").steps
    logger.info("Resuming from step %d of %s, up to step %d.", step, file, max(step, steps))
    return options, Origin(step, float(last.info["time_fs"]), stored.get("present_temperature"))
