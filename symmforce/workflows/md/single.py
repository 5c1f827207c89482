"""`md` at one temperature and for a given number of steps."""

import logging
from collections.abc import Callable
from typing import Any

from ase import Atoms

from symmforce.backends.select import make_engine
from symmforce.compute import Compute
from symmforce.dynamics.observers import watcher
from symmforce.dynamics.plumed import Plumed, PlumedInput
from symmforce.dynamics.recording import GROUPS, going_on_from, record
from symmforce.dynamics.simulate import DynamicsProgress, Simulation
from symmforce.dynamics.start import as_ase_atoms, repeated, starting_atoms
from symmforce.dynamics.trajectory import Trajectory
from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.inference.guard import Guard
from symmforce.inference.screening import electric_field_for, refuse_screened, with_dielectric
from symmforce.options.declaring import choose
from symmforce.options.dynamics import BiasOptions, DynamicsOptions, FieldOptions, GuardOptions
from symmforce.options.reading import ReadOptions
from symmforce.potential import Potential
from symmforce.runs.journal import beside, refuse_another
from symmforce.runs.resuming import kept_options
from symmforce.workflows.opening import Files, Inputs, identity_of, open_run

logger = logging.getLogger(__name__)

THERMOSTATS = {"csvr": "CSVR", "mixed": "Mixed CSVR and Langevin", "langevin": "Langevin"}
# One model repeats a frame this well, in any precision and back end.
FORCE_TOLERANCE = 1e-3  # eV/Å
ENERGY_TOLERANCE = 1e-4  # eV/atom
START_KEY = "symmforce_start"  # Each frame has the checksum of its run's start under this key.


def run_one(
    model: Potential | FilePath,
    start: Atoms | FilePath,
    output: FilePath | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    progress: Callable[[DynamicsProgress], None] | None = None,
    likely_end: int | None = None,
    **options: Any,
) -> Atoms:
    """`likely_end` is the step that later calls will probably take the run to."""
    trajectory = None if output is None else Trajectory(output, resume)
    outputs = trajectory.files if trajectory else []
    files, inputs = Files(outputs, resumes_from=outputs[:1]), Inputs(model, [start])
    with open_run((*GROUPS, ReadOptions), options, inputs, files, resume, overwrite) as run:
        potential, ((_, given),) = run.model, run.structures
        location = "the structure" if isinstance(start, Atoms) else str(start)
        atoms = starting_atoms(given, location)
        checksum = identity_of(given)
        origin, last = None, trajectory.last_frame(atoms) if trajectory and run.is_resumed else None
        if last:
            began_with = last.info.get(START_KEY)  # An earlier release has not noted it.
            # A frame of the run stands for its start.
            if began_with not in (None, given.info.get(START_KEY)):
                refuse_another({"structure": checksum}, {"structure": began_with}, output)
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
        settings, bias = choose(DynamicsOptions, options), choose(BiasOptions, options)
        plumed_input = PlumedInput(bias.plumed) if bias.plumed else None
        simulation = Simulation(
            potential,
            atoms,
            plumed_input.suited(settings) if plumed_input else settings,
            Compute.choose(**options),
            electric_field=electric_field_for(potential, field.electric_field),
            origin=origin,
            records=trajectory is not None,
            twin=trajectory.twin() if trajectory and last else None,
            likely_end=likely_end,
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
            for name, value in kept_options(vars(guard.options) | vars(field) | vars(bias), GROUPS).items()
        }
        if not last or began_with is not None:
            atoms.info[START_KEY] = began_with if last else checksum
        if plumed_input:
            log = beside(output, "plumed.log")
            plumed = Plumed(plumed_input, simulation, log, restarts=bool(last and "md_plumed" in last.info))
            run.until_the_end.callback(plumed.close)
            plumed.act_on(simulation)
        record(simulation, potential, trajectory, watcher(simulation, guard), progress)
    atoms.set_velocities(simulation.motion.velocities)
    return as_ase_atoms(atoms)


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
