"""The arrays that the CPU engine's loop works on."""

import math
from itertools import repeat

import numpy as np
from ase import Atoms

from symmforce.backends.cpu.batches import FusedModel
from symmforce.backends.cpu.charged_engine import EngineCharges
from symmforce.backends.cpu.compiler.kernel import Call, aligned_zeros, compiled
from symmforce.backends.cpu.kernels.sites import SiteForm, born_passes, passes
from symmforce.backends.cpu.passes import Passes
from symmforce.backends.cpu.stepping.arguments import (
    BATCH,
    BORN_PASS,
    FIRST_PULLBACK,
    KIND,
    LATER_PULLBACK,
    ROWS,
    SENDING,
    SUMS,
    TILE,
    EngineForm,
    Progress,
)
from symmforce.backends.cpu.stepping.conductor import conduct, do_job
from symmforce.backends.cpu.team import team
from symmforce.backends.cpu.verlet_list import FIRST_CAPACITY, CpuVerletList
from symmforce.backends.integrator import Motion
from symmforce.backends.restraint import Restraint
from symmforce.model.outputs import Outputs

# An enum would slow a molecule's force call.
STEP, AWAITS_FORCES, NEXT_PASS, _, COINCIDE, AWAITS_ADDED, ASTRAY = map(int, Progress)
FORCE_CALL = dict.fromkeys(
    ("is_moving", "added_interval", "last_step", "wants_stresses", "inner_steps", "terms"), 0
)


def _kind_of(form: SiteForm, rounds: int) -> int:
    if form.only_sends:
        return SENDING
    if not form.has_energy:
        return BORN_PASS
    return FIRST_PULLBACK if form.depth == rounds else LATER_PULLBACK


class EngineLoop:
    """The kernel `conduct`, with the arrays of a structure of one size."""

    def __init__(self, fused: FusedModel, atoms: int, threads: int, clock: np.ndarray | None) -> None:
        self._fused, self._threads, self._clock, model = fused, threads, clock, fused.model
        self.verlet: CpuVerletList | None = None
        self.positions, self.forces = np.zeros((2, atoms, 3))
        self.cell = np.zeros((3, 3))
        self.strain_gradient = np.zeros(6)
        self.energies = np.zeros(atoms)
        self.progress = np.zeros(len(Progress), np.int64)
        self.uncertainty = None if model.uncertainty is None else np.zeros(atoms)
        form = EngineForm(fused.dtype.name)
        self.call = Call(compiled(conduct, form, float))
        self.call.set(
            positions=self.positions,
            cell=self.cell,
            progress=self.progress,
            energies=self.energies,
            forces=self.forces,
            strain_gradient=self.strain_gradient,
            atoms=atoms,
            elements=len(model.numbers),
            cutoff=model.cutoff,
            offsets=fused.offsets,
            do_job=compiled(do_job, form, float).address,
            table=self.call.table_address,
            threads=threads,
            force_sums=aligned_zeros((threads, atoms, 4), float),
            stress_sums=np.zeros((threads, atoms, 6)),  # Pages that are never written cost nothing.
            moment_sums=np.zeros((threads, atoms, 4, 3)),
            virials=np.zeros((atoms, 3, 3)),
            noise=np.zeros(3 * atoms + 1),
            orders=np.zeros((4, 3, 3)),
            charge_strain_gradient=np.zeros(6),
            missed_strain_gradient=np.zeros(6),
        )
        if model.uncertainty is not None:
            sparsest, slope = model.uncertainty.formula()
            self.call.set(has_uncertainty=1, uncertainty=self.uncertainty, novelty_sums=np.zeros((atoms, 4)))
            self.call.set(sparsest=sparsest, deficit_slope=slope)
        self._restraint: Restraint | None = None
        self._mode: dict[str, int] | None = None
        self._tiles: dict[str, np.ndarray] = {}
        self._most_candidates = -1  # that the tiles have room for
        self._of_charges: dict[str, np.ndarray] = {}
        self._has_born_pass = False
        self._tables: dict[bool, tuple[np.ndarray, list[Call]]] = {}  # `calls` without and with that pass

    def set_mode(self, **given: int) -> None:
        """What is not given is that of a lone force call."""
        if given != self._mode:
            self._mode = given
            self.call.set(**FORCE_CALL | given)

    def take_motion(self, motion: Motion, steps: int, inner_steps: int = 0) -> None:
        bath, tape = motion.bath, motion.tape
        motion.velocities = np.require(motion.velocities, float, ["C", "W"])
        restraint = motion.added[0].restraint if len(motion.added) == 1 else None
        if restraint and restraint is not self._restraint:
            self._take_restraint(restraint)
        self.set_mode(
            is_moving=1,
            terms=len(restraint.coordinate.kinds) if restraint else 0,
            added_interval=0 if restraint else math.gcd(*(force.interval for force in motion.added)),
            last_step=motion.step + steps,
            inner_steps=inner_steps,
        )
        self.call.set(
            **bath._asdict()
            | {"modes": np.ascontiguousarray(bath.modes, float), "mode_count": len(bath.modes)},
            timestep=motion.timestep,
            velocities=motion.velocities,
            masses=np.ascontiguousarray(motion.masses, float),
            inverse_mass=np.ascontiguousarray(motion.inverse_mass, float),
            **{f"tape_{name}": value for name, value in tape._asdict().items()},
            followed=len(tape.atoms),
        )
        self.progress[STEP] = motion.step

    def _take_restraint(self, restraint: Restraint) -> None:
        self._restraint, coordinate = restraint, restraint.coordinate
        self.call.set(
            term_kinds=coordinate.kinds.astype(np.int64),
            term_ends=coordinate.ends.astype(np.int64).ravel(),
            term_offsets=np.array(coordinate.offsets, float, order="C"),
            term_directions=np.array(coordinate.directions, float, order="C"),
            term_weights=np.array(coordinate.weights, float),
            term_references=np.array(coordinate.references, float),
            term_gradients=np.zeros(coordinate.offsets.shape),
            restraint_forces=np.zeros_like(self.forces),
            stiffness=restraint.stiffness,
            restraint_center=restraint.center,
            trace_interval=restraint.interval,
            trace=restraint.trace,
        )

    def take_forces(self, outputs: Outputs[np.ndarray]) -> None:
        """Give the first step of a motion its forces."""
        self.forces[:] = outputs.forces
        self.strain_gradient[:] = outputs.strain_gradients.sum(0)
        self.call.arguments["charge_strain_gradient"].fill(0)  # Those outputs have the charges' part.
        self.call.arguments["missed_strain_gradient"].fill(0)

    def take_charges(self, charges: EngineCharges) -> None:
        if not self._of_charges or charges.readouts is not self._of_charges["readouts"]:
            self._of_charges = {"readouts": charges.readouts, "readouts_bar": charges.readouts_bar}
            self._tables = {}
            self.call.set(
                has_charges=1, charge_forces=charges.forces, charge_strain_gradient=charges.strain_gradient
            )
        self._has_born_pass = charges.has_born_pass

    def build(self, atoms: Atoms, location: str, is_moving: bool) -> None:
        model, before = self._fused.model, self.verlet
        capacity = before.most_candidates * 9 // 8 + 2 if before else FIRST_CAPACITY
        self.verlet = before = None
        self.call.set(candidates=np.zeros(0, np.int32))  # The new list may need the old one's memory.
        self.verlet = verlet = CpuVerletList(
            atoms, model.numbers, model.cutoff, location, self._threads, capacity, is_moving
        )
        self.call.set(**verlet.arguments, sums=np.zeros((verlet.arguments["points"] // BATCH + 1, SUMS)))
        if verlet.most_candidates > self._most_candidates:
            self._allocate_tiles(verlet.most_candidates * 9 // 8)

    def follow(self, model: "EngineLoop") -> None:
        """Make this a twin's loop, which moves the atoms of the model's loop and calls that for forces."""
        self.positions, self.cell = model.positions, model.cell
        self.call.set(
            positions=model.positions,
            cell=model.cell,
            model_kernel=model.call.kernel.address,
            model_table=model.call.table_address,
            model_progress=model.progress,
            model_forces=model.forces,
            model_strain_gradient=model.strain_gradient,
            model_charge_strain_gradient=model.call.arguments["charge_strain_gradient"],
        )

    def make_ready(self) -> None:
        """Give the kernel its present passes and this thread's team."""
        if self._has_born_pass not in self._tables:
            self._tables[self._has_born_pass] = self._table_of_calls()
        calls, _ = self._tables[self._has_born_pass]
        if calls is not self.call.arguments.get("calls"):
            self.call.set(calls=calls, passes=len(calls) - 1)
        if self._threads > 1 and (crew := team(self._threads)).tasks is not self.call.arguments.get("tasks"):
            self.call.set(
                tasks=crew.tasks, serve=crew.serve.kernel.address, serve_table=crew.serve.table_address
            )

    def run(self) -> None:
        self.make_ready()
        if self._threads == 1:
            self.call(0, 0)
        else:
            team(self._threads).run_posting(self.call)

    def kind_of_next_pass(self) -> int:
        return self.call.arguments["calls"][self.progress[NEXT_PASS], KIND]

    def take_sums(self, name: str) -> np.ndarray:
        """Return the sums of all threads together, and clear them."""
        sums = self.call.arguments[name].sum(0)
        self.call.arguments[name].fill(0)
        return sums

    def _allocate_tiles(self, most_candidates: int) -> None:
        room, dtype = TILE * most_candidates + 32, self._fused.dtype
        rows, edges = self._threads * ROWS, self._threads * room
        self._most_candidates, self._tables = most_candidates, {}
        self._tiles = {
            **{name: np.zeros(rows, np.int64) for name in ("first", "element")},
            **{name: np.zeros(rows, dtype) for name in ("energy", "novelty")},
            **{name: np.zeros(edges, np.int32) for name in ("far_site", "pair")},
            **{name: np.zeros((edges, 3), dtype) for name in ("vectors", "vectors_bar")},
            "site": np.zeros(rows, np.int32),
        }
        self.call.set(**self._tiles, edge_room=room)

    def _table_of_calls(self) -> tuple[np.ndarray, list[Call]]:
        """The argument `calls`, and the objects that keep alive what it points to."""
        sizes = self._fused.model.sizes
        forms = passes(sizes, parts=1, is_timed=self._clock is not None)
        if self._has_born_pass:
            forms.insert(sum(form.only_sends for form in forms), *born_passes(sizes, parts=1))
        chosen = Passes(self._fused.networks, forms)
        chosen.allocate(len(self.positions), self._most_candidates, self._threads)
        own = self._tiles | self._of_charges | {"atoms": np.arange(self._threads * ROWS, dtype=np.int64)}
        own["reply_row"] = own["site"]
        own |= {"clock": self._clock} if self._clock is not None else {}
        rows, calls = [], []
        for form, call, wants_novelty in [
            *zip(forms, chosen.calls, repeat(0)),
            (forms[-1], chosen.calls[-1], 1),
        ]:
            taken = {name: array for name, array in own.items() if name in call.kernel.declared}
            calls.append(Call(call.kernel, **call.arguments | taken, wants_novelty=wants_novelty))
            kind = _kind_of(form, sizes.messages)
            pauses = sizes.charges and kind in (BORN_PASS, FIRST_PULLBACK)
            rows.append((call.kernel.address, calls[-1].table_address, kind, pauses))
        return np.array(rows, np.int64), calls
