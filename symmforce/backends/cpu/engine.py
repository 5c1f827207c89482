"""The CPU engine: its workspaces, and the calls into its kernel."""

from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from numba import typeof

from symmforce.backends.cpu.batches import FusedModel
from symmforce.backends.cpu.charged_engine import EngineCharges
from symmforce.backends.cpu.compiler.kernel import Call
from symmforce.backends.cpu.coulomb import Meshes
from symmforce.backends.cpu.kernels.sites import SiteForm, born_passes, passes
from symmforce.backends.cpu.loops import dynamics
from symmforce.backends.cpu.loops.integrator import AWAITS_FORCES, NEXT_PASS, STEP, Integration
from symmforce.backends.cpu.loops.tiles import (
    BORN_PASS,
    FIRST_PULLBACK,
    KIND,
    LATER_PULLBACK,
    SENDING,
    STOP,
    TILE,
    ChargeBuffers,
    SharedState,
    TileBuffers,
    tile_buffers,
)
from symmforce.backends.cpu.passes import Passes
from symmforce.backends.cpu.verlet_list import CpuVerletList
from symmforce.backends.integrator import Motion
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
NO_CHARGES = ChargeBuffers(np.zeros((0, 3)), np.zeros(6), np.zeros((0, 4, 3)))


class _Setup(NamedTuple):
    """All that is made anew with a Verlet list."""

    verlet: CpuVerletList
    buffers: TileBuffers
    threads: int
    shared: dict[bool, SharedState]  # without and with a pass for the Born charges, each made on first use
    calls: list[Call]  # They keep alive what `SharedState.calls` points to.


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
        self._passes: dict[bool, Passes] = {}  # as `_Setup.shared`
        head = self._fused.model.charges
        self._charges = (
            EngineCharges(head, Meshes(head.smearing, self._fused.dtype, self.threads)) if head else None
        )
        self._formula = (
            model.uncertainty.formula() if model.uncertainty else UncertaintyFormula(np.zeros(0), 0.0)
        )
        self._setup: _Setup | None = None
        self._loop: Callable | None = None
        self._at_rest = Integration.at_rest()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, perhaps in another process, finds the kernel and makes its list anew."""
        return vars(self) | {"_setup": None, "_loop": None, "_passes": {}}

    def __call__(
        self, atoms: Atoms, location: str = "the structure", stresses: bool = False, born: bool = False
    ) -> Outputs[np.ndarray]:
        self._at_rest.progress[AWAITS_FORCES], self._at_rest.progress[NEXT_PASS] = 1, 0
        return self._run(atoms, location, _totals(np.empty((len(atoms), 3)), stresses), self._at_rest, born)

    def advance(self, motion: Motion, steps: int) -> None:
        motion.velocities = _for_kernel(motion.velocities)
        integration = Integration.of(motion, steps)
        totals = _totals(_for_kernel(motion.outputs.forces).copy(), stresses=False)
        outputs = self._run(motion.atoms, "the structure", totals, integration)
        if integration.progress[STEP] > motion.step:
            motion.step = int(integration.progress[STEP])
            motion.outputs = outputs

    def _run(
        self, atoms: Atoms, location: str, totals: Totals, integration: Integration, born: bool = False
    ) -> Outputs:
        """Call the kernel, and call it again with a new list whenever the atoms have outrun the old one."""
        positions = atoms.arrays["positions"] = _for_kernel(atoms.positions)
        cell = atoms.cell.array = _for_kernel(atoms.cell.array)
        uncertainty = np.zeros(len(positions) if len(self._formula.sparsest) else 0)
        progress = integration.progress
        if self._charges:
            if not self._charges.is_allocated_for(atoms):
                self._setup = None  # Its calls point to the charges' arrays.
            self._charges.begin(atoms, location, self.electric_field, born)
        while True:
            if (setup := self._setup) and setup.verlet.is_for(atoms):
                shared = self._shared_state(setup)
                arguments = totals, shared, positions, cell, integration, self._formula, uncertainty
                closest = self._call_loop(setup, *arguments)
                while self._charges and progress[NEXT_PASS] and closest >= MIN_DISTANCE**2:
                    self._charges.before(shared.calls[progress[NEXT_PASS], KIND], integration.needs_stress())
                    closest = self._call_loop(setup, *arguments)
                if not progress[AWAITS_FORCES] or progress[NEXT_PASS]:
                    break
            setup = self._setup = None  # The new list may need the old one's memory.
            self._setup = self._build(atoms, location)
        if closest < MIN_DISTANCE**2:
            raise coincident(location, *setup.verlet.closest_atoms())
        outputs = Outputs(*totals[:3], uncertainty if len(self._formula.sparsest) else None)
        return self._charges.complete(outputs) if self._charges else outputs

    def _call_loop(self, setup: _Setup, *arguments: Any) -> float:
        """Run `dynamics.run` on every thread, and return the square of the shortest distance that it met."""
        if self._loop is None:  # numba would work out the types on every call, in the time of ten atoms.
            types = tuple(map(typeof, (*arguments, 0)))
            self._loop = dynamics.run.compile(types)  # type: ignore[attr-defined]
        counters = setup.buffers.counters
        counters.fill(0)
        if setup.threads == 1:
            return self._loop(*arguments, 0)
        work = partial(self._loop, *arguments)
        return in_parallel(work, range(setup.threads), cancel=lambda: counters.put(STOP, 1))[0]

    def _build(self, atoms: Atoms, location: str) -> _Setup:
        verlet = CpuVerletList(atoms, self.numbers, self.cutoff, location)
        threads = max(1, min(self.threads, len(atoms) // (2 * TILE)))
        count = BUFFERS_PER_THREAD * threads if threads > 1 else 1
        self.builds += 1
        return _Setup(verlet, tile_buffers(count, verlet.most_candidates, self._fused.dtype), threads, {}, [])

    def _shared_state(self, setup: _Setup) -> SharedState:
        has_born_pass = bool(self._charges and self._charges.has_born_pass)
        if has_born_pass not in setup.shared:
            setup.shared[has_born_pass] = SharedState(
                points=setup.verlet.points,
                candidates=setup.verlet.candidates,
                buffers=setup.buffers,
                offsets=self._fused.offsets,
                cutoff=float(self.cutoff),
                calls=self._table_of_calls(setup, has_born_pass),
                charges=self._charges.buffers if self._charges else NO_CHARGES,
            )
        return setup.shared[has_born_pass]

    def _table_of_calls(self, setup: _Setup, has_born_pass: bool) -> np.ndarray:
        """`SharedState.calls`, on the tiles' buffers."""
        sizes, networks = self._fused.model.sizes, self._fused.networks
        if has_born_pass not in self._passes:
            forms = passes(sizes, parts=1, is_timed=self.clock is not None)
            if has_born_pass:
                forms.insert(sum(form.only_sends for form in forms), *born_passes(sizes, parts=1))
            self._passes[has_born_pass] = Passes(networks, forms)
        chosen = self._passes[has_born_pass]
        chosen.allocate(len(setup.verlet.element), setup.verlet.most_candidates, setup.threads)
        own = setup.buffers._asdict() | {"atoms": np.arange(len(setup.buffers.first), dtype=np.int64)}
        own |= {"clock": self.clock} if self.clock is not None else {}
        own |= self._charges.arguments() if self._charges else {}
        rows = []
        for form, call, wants_novelty in [
            *zip(chosen.forms, chosen.calls, repeat(0)),
            (chosen.forms[-1], chosen.calls[-1], 1),
        ]:
            taken = {name: array for name, array in own.items() if name in call.kernel.declared}
            setup.calls.append(Call(call.kernel, **call.arguments | taken, wants_novelty=wants_novelty))
            kind = _kind_of(form, sizes.messages)
            pauses = sizes.charges and kind in (BORN_PASS, FIRST_PULLBACK)
            rows.append((call.kernel.address, setup.calls[-1].table_address, kind, pauses))
        return np.array(rows, np.int64)


def _kind_of(form: SiteForm, rounds: int) -> int:
    if form.only_sends:
        return SENDING
    if not form.has_energy:
        return BORN_PASS
    return FIRST_PULLBACK if form.depth == rounds else LATER_PULLBACK


def _for_kernel(array: np.ndarray) -> np.ndarray:
    """The one type of array that the kernel is compiled for. It does not check the type itself."""
    plain = np.ascontiguousarray(array, float)
    return plain if plain.flags.writeable else plain.copy()


def _totals(forces: np.ndarray, stresses: bool) -> Totals[np.ndarray]:
    atoms = len(forces)
    return Totals(np.zeros(atoms), forces, np.zeros((atoms if stresses else 1, 6)), np.zeros((atoms, 4)))
