"""The CPU engine's loop: a force call, or steps of dynamics for as long as the Verlet list holds.

A step is `integrator.take_step`. All its work on atoms is in jobs that the threads share. The conductor posts
them, and between them does only what takes a few numbers from each batch.

The loop of a twin takes the inner steps of r-RESPA (Tuckerman, Berne and Martyna 1992). At every n-th step it
calls the model's loop, and gives the atoms what the twin has missed in n steps as one impulse:

    F = F_twin + n · (F_model − F_twin)

The stress that the twin misses is kept from one outer step to the next, since the barostat has no inertia.
"""

from collections.abc import Callable
from typing import Any

from symmforce.backends.cpu.compiler.grids import Span
from symmforce.backends.cpu.compiler.kernel import Work
from symmforce.backends.cpu.compiler.lanes import Lanes, zeros
from symmforce.backends.cpu.compiler.tracing import (
    Index,
    Variable,
    call,
    constant,
    flag,
    leave_if,
    loop,
    when,
    while_loop,
)
from symmforce.backends.cpu.kernels.mlp import BLOCK
from symmforce.backends.cpu.stepping import integrator, restraint, tiles, verlet
from symmforce.backends.cpu.stepping.arguments import (
    BATCH,
    PAUSES,
    SUMS,
    EngineForm,
    Job,
    Progress,
    is_multiple,
)
from symmforce.backends.cpu.team import FINISH, MAX_TASKS, POST

TASKS_PER_THREAD = 24  # in a job, at most. Small ones even out the threads.
LEAST_BATCHES = 4  # A job on fewer is done sooner than it is shared out.


def conduct(form: EngineForm, given: Any, work: Work) -> None:
    """Run the loop. It returns with AWAITS_FORCES set at a pause, or if atoms outrun the list or coincide."""
    progress = given.progress
    for _ in while_loop(lambda: constant(1) > 0):
        with when(progress[Progress.AWAITS_FORCES] > 0):
            _finish_step(given)
            progress[Progress.AWAITS_FORCES] = constant(0)
        leave_if(progress[Progress.ASTRAY] > 0)
        leave_if(given.is_moving * flag(progress[Progress.STEP] < given.last_step) < 1)
        integrator.plan_move(given, _in_batches(given, Job.PREPARE, given.atoms))
        _in_batches(given, Job.MOVE, given.atoms)
        progress[Progress.STEP] += 1
        progress[Progress.AWAITS_FORCES] = constant(1)
        with when(integrator.is_outer_step(given) > 0):
            given.model_progress[Progress.STEP] = progress[Progress.STEP]
            given.model_progress[Progress.AWAITS_FORCES] = constant(1)


def do_job(form: EngineForm, given: Any, work: Work) -> None:
    """`work.task` is the job."""
    jobs: dict[Job, Callable[[EngineForm, Any, Work], None]] = {
        Job.PLACE_POINTS: verlet.place_points,
        Job.RUN_TILES: tiles.run_tiles,
        Job.COLLECT: integrator.collect,
        Job.KICK: integrator.kick,
        Job.PREPARE: integrator.prepare,
        Job.MOVE: integrator.move,
    }
    for job, function in jobs.items():
        with when(work.task.equals(job)):
            function(form, given, work)


def _finish_step(given: Any) -> None:
    """Find the forces and give the second kick. Where forces are added, the loop pauses between the two."""
    progress, sums = given.progress, Variable(zeros(SUMS))
    has_paused = progress[Progress.AWAITS_ADDED]
    with when(has_paused.equals(0)):
        with when(integrator.is_outer_step(given) > 0):
            call(given.model_kernel, given.model_table, 0, 0, 0, 0)  # It does nothing once it has the forces.
            leave_if(given.model_progress[Progress.AWAITS_FORCES] > 0)
        _find_forces(given)
        with when(given.terms > 0):
            restraint.restrain(given)
        progress[Progress.AWAITS_ADDED] = is_multiple(progress[Progress.STEP], given.added_interval)
        sums.value = _in_batches(given, Job.COLLECT, given.atoms)
        integrator.write_strain_gradient(given, sums.value)
        leave_if(progress[Progress.AWAITS_ADDED] > 0)
    with when(has_paused > 0):
        progress[Progress.AWAITS_ADDED] = constant(0)
        sums.value = _in_batches(given, Job.KICK, given.atoms)
    integrator.record(given, sums.value)


def _find_forces(given: Any) -> None:
    progress = given.progress
    with when(progress[Progress.NEXT_PASS].equals(0)):
        verlet.plan_check(given)
        leave_if(zeros() < verlet.strays_in(_in_batches(given, Job.PLACE_POINTS, given.points)))
    is_wanted = given.has_uncertainty * flag(progress[Progress.STEP] + 1 > given.last_step)
    for index in loop(given.passes, progress[Progress.NEXT_PASS]):
        progress[Progress.WANTS_NOVELTY] = is_wanted * flag(given.passes.equals(index + 1))
        _share_out(given, Job.RUN_TILES, (given.atoms + (BLOCK - 1)) // BLOCK, least=2)
        leave_if(progress[Progress.COINCIDE] > 0)
        progress[Progress.NEXT_PASS] = following = (progress[Progress.NEXT_PASS] + 1) % given.passes
        leave_if(given.calls[following, PAUSES] > 0)


def _in_batches(given: Any, job: Job, members: Index) -> Lanes:
    """Do a job on this many atoms or points, and return what its batches have summed."""
    count, everything = (members + (BATCH - 1)) // BATCH, Span(0, SUMS)
    _share_out(given, job, count, LEAST_BATCHES)
    total = Variable(zeros(SUMS))
    for batch in loop(count):
        total.value += given.sums[batch, everything]
    return total.value


def _share_out(given: Any, job: Job, count: Index, least: int) -> None:
    is_shared = flag(given.threads > 1) * flag(count + 1 > least)
    with when(is_shared.equals(0)):
        call(given.do_job, given.table, 0, count, job, 0)
    with when(is_shared > 0):
        tasks = count.at_most(given.threads * TASKS_PER_THREAD).at_most(MAX_TASKS)
        for task in loop(tasks):
            row = (
                given.do_job,
                given.table,
                count * task // tasks,
                count * (task + 1) // tasks,
                constant(job.value),
            )
            for column, value in enumerate(row):
                given.tasks[task, column] = value
        for request in (POST, FINISH):
            call(given.serve, given.serve_table, 0, tasks, request, 0)
