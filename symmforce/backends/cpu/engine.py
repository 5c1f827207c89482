"""The CPU engine: its workspaces, and the calls into its kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from numba import typeof

from symmforce.backends.cpu.batches import FusedModel
from symmforce.backends.cpu.compiler.kernel import Call
from symmforce.backends.cpu.loops import dynamics
from symmforce.backends.cpu.loops.dynamics import AWAITS_FORCES, STEP, Geometry, Integration
from symmforce.backends.cpu.loops.tiles import STOP, TILE, SharedState, TileBuffers, tile_buffers
from symmforce.backends.cpu.passes import Passes
from symmforce.backends.cpu.verlet_list import CpuVerletList
from symmforce.backends.integrator import MAX_MOVE, Motion
from symmforce.backends.interface import Engine
from symmforce.backends.totals import Totals
from symmforce.compute import Compute
from symmforce.data.neighbors import coincident
from symmforce.limits import MIN_DISTANCE
from symmforce.model.definition import Model
from symmforce.model.outputs import Outputs
from symmforce.model.uncertainty import UncertaintyFormula
from symmforce.threads import in_parallel

BUFFERS_PER_THREAD = 4  # tiles that a thread may finish before the main thread has added them up


class _Setup(NamedTuple):
    """All that is made anew with a Verlet list."""

    verlet: CpuVerletList
    shared: SharedState
    threads: int
    calls: list[Call]  # They keep alive what `shared.tables` points to.


class CpuEngine(Engine):
    """`builds` counts the Verlet lists made so far.

    To profile one thread, set `clock` to zeros for `kernels.profile.lap`, before the first call.
    """

    def __init__(self, model: Model, compute: Compute) -> None:
        self.numbers = model.numbers
        self.cutoff = model.cutoff
        self.threads = compute.threads
        self.builds = 0
        self.clock: np.ndarray | None = None
        self._fused = FusedModel(model.frozen(compute), threads=1)
        self._passes: Passes | None = None
        self._formula = (
            model.uncertainty.formula() if model.uncertainty else UncertaintyFormula(np.zeros(0), 0.0)
        )
        self._setup: _Setup | None = None
        self._loop: Callable | None = None
        nothing = np.zeros((0, 3))
        self._at_rest = Integration(nothing, nothing, nothing, np.zeros(2, np.int64), 0, 0.0, 1.0, 0.0, 0)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, perhaps in another process, finds the kernel and makes its list anew."""
        return vars(self) | {"_setup": None, "_loop": None, "_passes": None}

    def __call__(
        self, atoms: Atoms, location: str = "the structure", stresses: bool = False
    ) -> Outputs[np.ndarray]:
        self._at_rest.progress[AWAITS_FORCES] = 1
        return self._run(atoms, location, _totals(np.empty((len(atoms), 3)), stresses), self._at_rest)

    def advance(self, motion: Motion, steps: int) -> None:
        motion.velocities = _for_kernel(motion.velocities)
        integration = Integration(
            velocities=motion.velocities,
            inverse_mass=_for_kernel(motion.inverse_mass),
            noise=_for_kernel(motion.noise),
            progress=np.array([motion.step, 0], np.int64),
            last_step=motion.step + steps,
            timestep=float(motion.timestep),
            damping=float(motion.damping),
            max_move=MAX_MOVE,
            seed=motion.seed,
        )
        totals = _totals(_for_kernel(motion.outputs.forces).copy(), stresses=False)
        outputs = self._run(motion.atoms, "the structure", totals, integration)
        if integration.progress[STEP] > motion.step:
            motion.step = int(integration.progress[STEP])
            motion.outputs = outputs

    def _run(self, atoms: Atoms, location: str, totals: Totals, integration: Integration) -> Outputs:
        """Call the kernel, and call it again with a new list whenever the atoms have outrun the old one."""
        positions = atoms.arrays["positions"] = _for_kernel(atoms.positions)
        uncertainty = np.zeros(len(positions) if len(self._formula.sparsest) else 0)
        while True:
            if (setup := self._setup) and setup.verlet.is_for(atoms):
                geometry = Geometry(
                    positions, _for_kernel(atoms.cell.array), *setup.verlet.allowed_motion(atoms)
                )
                closest = self._call_loop(
                    setup, totals, setup.shared, geometry, integration, self._formula, uncertainty
                )
                if not integration.progress[AWAITS_FORCES]:
                    break
            setup = self._setup = None  # The new list may need the old one's memory.
            self._setup = self._build(atoms, location)
        if closest < MIN_DISTANCE**2:
            raise coincident(location, *setup.verlet.closest_atoms())
        return Outputs(*totals[:3], uncertainty if len(self._formula.sparsest) else None)

    def _call_loop(self, setup: _Setup, *arguments: Any) -> float:
        """Run `dynamics.run` on every thread, and return the square of the shortest distance that it met."""
        if self._loop is None:  # numba would work out the types on every call, in the time of ten atoms.
            types = tuple(map(typeof, (*arguments, 0)))
            self._loop = dynamics.run.compile(types)  # type: ignore[attr-defined]
        counters = setup.shared.buffers.counters
        counters.fill(0)
        if setup.threads == 1:
            return self._loop(*arguments, 0)
        work = partial(self._loop, *arguments)
        return in_parallel(work, range(setup.threads), cancel=lambda: counters.put(STOP, 1))[0]

    def _build(self, atoms: Atoms, location: str) -> _Setup:
        verlet = CpuVerletList(atoms, self.numbers, self.cutoff, location)
        threads = max(1, min(self.threads, len(atoms) // (2 * TILE)))
        count = BUFFERS_PER_THREAD * threads if threads > 1 else 1
        buffers = tile_buffers(count, verlet.most_candidates, self._fused.dtype)
        calls = self._calls_on(buffers, len(atoms), verlet.most_candidates, threads)
        shared = SharedState(
            points=verlet.points,
            candidates=verlet.candidates,
            buffers=buffers,
            offsets=self._fused.offsets,
            cutoff=float(self.cutoff),
            calls=np.array([(call.kernel.address, call.table_address) for call in calls], np.int64),
        )
        self.builds += 1
        return _Setup(verlet, shared, threads, calls)

    def _calls_on(self, buffers: TileBuffers, atoms: int, most_edges: int, threads: int) -> list[Call]:
        """`SharedState.calls`, on the tiles' buffers."""
        if self._passes is None:
            fused = self._fused
            self._passes = Passes(fused.networks, fused.model.sizes, parts=1, is_timed=self.clock is not None)
        self._passes.make_room(atoms, most_edges, threads)
        own = buffers._asdict() | {"atoms": np.arange(len(buffers.first), dtype=np.int64)}
        if self.clock is not None:
            own["clock"] = self.clock

        def on_buffers(call: Call, wants_novelty: int) -> Call:
            taken = {name: array for name, array in own.items() if name in call.kernel.declared}
            return Call(call.kernel, **call.arguments | taken, wants_novelty=wants_novelty)

        return [on_buffers(call, 0) for call in self._passes.calls] + [on_buffers(self._passes.calls[-1], 1)]


def _for_kernel(array: np.ndarray) -> np.ndarray:
    """The one type of array that the kernel is compiled for. It does not check the type itself."""
    plain = np.ascontiguousarray(array, float)
    return plain if plain.flags.writeable else plain.copy()


def _totals(forces: np.ndarray, stresses: bool) -> Totals[np.ndarray]:
    atoms = len(forces)
    return Totals(np.zeros(atoms), forces, np.zeros((atoms if stresses else 1, 6)), np.zeros((atoms, 4)))
