"""`md`: one simulation or one for each temperature, for a number of steps or until it is precise enough."""

import logging
import math
import tempfile
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.backends.select import Work, choose_hardware
from symmforce.compute import Compute
from symmforce.data.geometry import counts_for, filled_directions
from symmforce.dynamics.recording import GROUPS
from symmforce.dynamics.simulate import DynamicsProgress
from symmforce.dynamics.start import read_start
from symmforce.dynamics.trajectory import LOST_KEY, Trajectory
from symmforce.errors import DataWarning, InputError, SimulationError
from symmforce.files import FilePath
from symmforce.options.declaring import choose, refuse_unknown, without_none
from symmforce.options.dynamics import DynamicsOptions, PrecisionOptions
from symmforce.options.reading import ReadOptions
from symmforce.potential import Potential, as_potential
from symmforce.runs.outputs import claim
from symmforce.threads import side_by_side
from symmforce.workflows.md.single import run_one

logger = logging.getLogger(__name__)

DIFFUSION_PRECISION = 0.1  # By default, a diffusion coefficient's error must fall to this share of it.
ORDER_PRECISION = 0.005
UNIT_CELL = 100  # A start with fewer atoms than this is repeated up to LEAST_ATOMS.
LEAST_ATOMS = 250
FIRST_STEPS = 20_000
FIRST_STEPS_WITH_SWAPS = 4000
MOST_STEPS = 1_000_000
BOUND_STEPS = 160_000  # If no atom has begun to diffuse by then, the run ends.
GROWTH = 1.25, 3.0  # A run is lengthened by a factor between these.

Progress = Callable[[DynamicsProgress], None] | None


def md(
    model: Potential | FilePath,
    start: Atoms | FilePath,
    output: FilePath | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress = None,
    **options: Any,
) -> Any:
    """Run dynamics from a structure, or from a file's last frame, and return the last state as new `Atoms`.

    The options are the flags of `symmforce md`. A list of temperatures gives a list of states. If the system
    blows up or leaves the model's data, this raises a `SimulationError`.
    """
    refuse_unknown(options, (*GROUPS, PrecisionOptions, ReadOptions))
    precision = choose(PrecisionOptions, options).precision
    options = without_none(options | {"precision": None})
    temperatures = options.get("temperature")
    is_series = isinstance(temperatures, Iterable) and not isinstance(temperatures, str)
    if "plumed" in options and (is_series or precision):
        raise InputError("plumed takes one temperature and a number of steps, since it has one set of files")
    if (
        precision is None
        and "plumed" not in options
        and (is_series or "swap" in options)
        and "steps" not in options
    ):
        precision = _default_precision(read_start(start, choose(ReadOptions, options))[1], options)

    def run(model: Potential | FilePath, output: FilePath | None, progress: Progress, **own: Any) -> Atoms:
        arguments: dict[str, Any] = (
            options | own | {"resume": resume, "overwrite": overwrite, "progress": progress}
        )
        if precision is None:
            return run_one(model, start, output, **arguments)
        return _until_precise(model, start, output, precision, arguments)

    if not is_series:
        return run(model, output, progress)
    settings = [choose(DynamicsOptions, options | {"temperature": each}) for each in options["temperature"]]
    outputs = [output and output_at(output, each.temperature or 0) for each in settings]
    if not settings or len({f"{each.temperature:g}" for each in settings}) < len(settings):
        raise InputError("the temperatures must differ from each other")
    for path in filter(None, outputs):  # No run begins unless all can.
        files = Trajectory(path, resume).files
        with claim(files, [model, start], overwrite, resume, files[:1]):
            pass
    potential = as_potential(model)
    fractions = np.zeros(len(settings))
    if (compute := Compute.choose(**options)).is_auto:  # All runs take the GPU in turn, or share the CPU.
        work = Work(
            len(read_start(start, choose(ReadOptions, options))[1]), len(settings) * settings[0].steps
        )
        compute = choose_hardware(compute, potential.sizes, potential.numbers, work)
        options |= {"device": str(compute.device), "backend": compute.backend}

    def run_at(index: int, threads: int) -> Atoms:
        def report(latest: DynamicsProgress) -> None:
            fractions[index] = latest.fraction
            if progress:
                progress(replace(latest, fraction=float(fractions.mean())))

        own = {"temperature": settings[index].temperature, "seed": (settings[index].seed + index) % 2**63}
        try:
            return run(potential, outputs[index], report, **own, threads=threads)
        except SimulationError as error:
            raise type(error)(f"at {own['temperature']:g} K, {error}") from error

    return side_by_side(run_at, range(len(settings)), compute.threads_for_runs)


def output_at(output: FilePath, temperature: float) -> Path:
    """Return run-600.xyz for run.xyz"""
    return Path(output).with_stem(f"{Path(output).stem}-{temperature:g}")


def _is_steady_bulk(atoms: Atoms, options: dict[str, Any]) -> bool:
    """Only such a run has a figure whose error falls as it goes on."""
    return bool(filled_directions(atoms).any()) and "final_temperature" not in options


def _default_precision(atoms: Atoms, options: dict[str, Any]) -> float | None:
    if not _is_steady_bulk(atoms, options):
        return None
    return ORDER_PRECISION if "swap" in options else DIFFUSION_PRECISION


def _until_precise(
    model: Potential | FilePath,
    start: Atoms | FilePath,
    output: FilePath | None,
    precision: float,
    options: dict[str, Any],
) -> Atoms:
    """Go on in legs, each as long as the error so far suggests. Any given `steps` are the most."""
    # The analysis brings scipy.signal, which is slow to import.
    from symmforce.workflows.analyze.precision import GrowingRun

    location, atoms = read_start(start, choose(ReadOptions, options))
    settings = choose(DynamicsOptions, options)
    if not _is_steady_bulk(atoms, options):
        raise InputError(f"{location}: precision is for bulk matter at a steady temperature; give --steps")
    if len(atoms) < UNIT_CELL:
        options.setdefault("repeat", counts_for(atoms, LEAST_ATOMS))
    most, steps = options.get("steps", MOST_STEPS), FIRST_STEPS_WITH_SWAPS if settings.swap else FIRST_STEPS
    with tempfile.TemporaryDirectory() as folder:
        path = Path(output or Path(folder, "run.xyz"))
        growing = GrowingRun(path)
        while True:
            steps = min(most, math.ceil(steps / settings.interval) * settings.interval)
            options |= {"steps": steps}
            last = run_one(model, start, path, likely_end=min(most, int(max(GROWTH) * steps)), **options)
            options |= {"resume": True}
            is_lost = LOST_KEY in last.info
            if not is_lost:
                steps, reached, is_bound, is_lost = growing.reached()
            if is_lost:
                message = (
                    f"{path.name}: ends here, since no frame counts once a run has left the model's data"
                )
                warnings.warn(message, DataWarning, stacklevel=2)
            if is_lost or reached <= precision:
                return last
            if steps >= most or (is_bound and steps >= BOUND_STEPS):
                break
            logger.info(
                "%s: after %d steps, the error is %.2g. It goes on to reach %g.",
                path.name,
                steps,
                reached,
                precision,
            )
            growth = 1.1 * (reached / precision) ** 2 if reached < math.inf else 2
            steps = int(steps * np.clip(growth, *GROWTH))
    cause = "no atom diffuses" if is_bound else f"its error is still {reached:.2g}"
    message = f"{path.name}: ends after {steps:,} steps, and {cause}; --resume with more --steps goes on"
    warnings.warn(message, DataWarning, stacklevel=2)
    return last
