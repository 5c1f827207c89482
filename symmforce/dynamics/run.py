"""A simulation, written to a trajectory that it can go on from."""

import logging
from collections.abc import Callable
from typing import Any

from ase import Atoms

from symmforce.backends.select import make_engine
from symmforce.compute import Compute
from symmforce.dynamics.observers import recorders, watcher
from symmforce.dynamics.simulate import DynamicsProgress, Observer, Origin, Simulation
from symmforce.dynamics.start import as_ase_atoms, read_start, repeated, starting_atoms
from symmforce.dynamics.trajectory import Trajectory, ensemble_of
from symmforce.errors import InputError, SimulationError, UncertaintyError
from symmforce.files import FilePath
from symmforce.inference.guard import Guard
from symmforce.inference.screening import electric_field_for, refuse_screened, with_dielectric
from symmforce.options.compute import ComputeOptions
from symmforce.options.declaring import choose, refuse_unknown
from symmforce.options.dynamics import DynamicsOptions, FieldOptions, GuardOptions
from symmforce.options.reading import ReadOptions
from symmforce.potential import Potential, as_potential
from symmforce.runs.outputs import claim
from symmforce.runs.resuming import Values, kept_options, resumed_options

logger = logging.getLogger(__name__)

GROUPS = DynamicsOptions, FieldOptions, GuardOptions, ComputeOptions  # Frames keep these, as `md_<name>`.
THERMOSTATS = {"csvr": "CSVR", "mixed": "Mixed CSVR and Langevin", "langevin": "Langevin"}
# One model repeats a frame's forces (eV/Å) and energy (eV/atom) this well, in any precision and back end.
FORCE_TOLERANCE, ENERGY_TOLERANCE = 1e-3, 1e-4


def run_one(
    model: Potential | FilePath,
    start: Atoms | FilePath,
    output: FilePath | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    progress: Callable[[DynamicsProgress], None] | None = None,
    **options: Any,
) -> Atoms:
    """`md` at one temperature and for a given number of steps."""
    refuse_unknown(options, (*GROUPS, ReadOptions))
    location, atoms = read_start(start, choose(ReadOptions, options))
    trajectory = None if output is None else Trajectory(output, resume)
    files = trajectory.files if trajectory else []
    with claim(files, [model, start], overwrite, resume, files[:1]) as is_resumed:
        potential = as_potential(model)
        origin, last = None, trajectory.last_frame(atoms) if trajectory and is_resumed else None
        if last:
            options, origin = going_on_from(last, options, str(output))
            atoms = starting_atoms(last, str(output))
            _refuse_another_model(potential, last, Compute.choose(**options), str(output))
        else:
            atoms = repeated(atoms, choose(DynamicsOptions, options).repeat, location)
        potential.check_states([(location, atoms)])
        field = choose(FieldOptions, options)
        potential = with_dielectric(potential, field.dielectric_constant)
        if any(field.electric_field or ()) and not (last and "md_electric_field" in last.info):
            refuse_screened(potential, atoms, "the response to an electric field")
        guard = Guard(potential, choose(GuardOptions, options))
        simulation = Simulation(
            potential,
            atoms,
            choose(DynamicsOptions, options),
            Compute.choose(**options),
            electric_field=electric_field_for(potential, field.electric_field),
            origin=origin,
            records=trajectory is not None,
            location=location,
        )
        logger.info(
            "%s, of %d atoms, in steps of %g fs.",
            _description(simulation.options),
            len(atoms),
            simulation.timestep,
        )
        atoms.info |= {
            f"md_{name}": value
            for name, value in kept_options(vars(guard.options) | vars(field), GROUPS).items()
        }
        record(simulation, potential, trajectory, watcher(simulation, guard), progress)
    atoms.set_velocities(simulation.motion.velocities)
    return as_ase_atoms(atoms)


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
    """The given options, and those of the last frame that they leave out and do not contradict."""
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


def _refuse_another_model(model: Potential, last: Atoms, compute: Compute, file: str) -> None:
    """The model that wrote the last frame gives the same energy and forces for it again."""
    engine = make_engine(with_dielectric(model, last.info.get("md_dielectric_constant")), compute)
    engine.electric_field = last.info.get("md_electric_field") if model.charges else None
    outputs = engine(last, file)
    forces = last.arrays.get("forces", outputs.forces)
    scale = max(1.0, abs(forces).max() / 10)
    force_difference = abs(outputs.forces - forces).max()
    energy_difference = abs(outputs.energy - last.info["energy"]) / len(last)
    if force_difference > scale * FORCE_TOLERANCE or energy_difference > scale * ENERGY_TOLERANCE:
        advice = "to go on with this one, give the trajectory as the start, with a new output"
        raise InputError(f"{file}: was simulated with another model; {advice}")


def _description(options: DynamicsOptions) -> str:
    if not options.thermostat:
        return "NVE"
    text = f"{THERMOSTATS[str(options.ensemble)]} dynamics at {options.temperature:g} K"
    if options.final_temperature is not None:
        text += f" to {options.final_temperature:g} K"
    if options.pressure is not None:
        text += f" and {options.pressure:g} GPa"
    return f"{text} with swaps" if options.swap else text
