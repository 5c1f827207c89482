"""Monte Carlo exchanges of two atoms of unlike elements, between steps of dynamics.

The two trade places, and each keeps its index, its mass and its velocity. An attempt recomputes only the
sites whose energies it changes, so its cost does not grow with the structure.
"""

import math
from collections.abc import Callable

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers

from symmforce.backends.cpu.batches import FusedModel
from symmforce.backends.cpu.passes import SiteInputs
from symmforce.backends.integrator import Motion
from symmforce.backends.interface import Engine
from symmforce.backends.weights import is_fused
from symmforce.compute import Compute
from symmforce.dynamics.start import free_directions
from symmforce.errors import InputError
from symmforce.potential import Potential

INTERVAL = 20  # steps between rounds
ATTEMPTS = 0.25  # in a round, for each atom that may be exchanged

Attempt = Callable[[int, int, float], bool]  # It exchanges two atoms if that costs less than an energy in eV.


def exchangeable(atoms: Atoms, names: str) -> np.ndarray:
    """The indices of the atoms that may trade places. `names` are their elements, with commas between."""
    symbols = names.replace(",", " ").split()
    is_free = free_directions(atoms).all(1)
    for symbol in symbols:
        if not (is_free & (atoms.numbers == atomic_numbers.get(symbol))).any():
            raise InputError(f"swap names {symbol}, and the structure has no such atom that is free")
    if len(set(symbols)) < 2:
        raise InputError("swap needs two different elements, as in --swap Cu Au")
    return np.flatnonzero(is_free & np.isin(atoms.symbols, symbols))


def mixed(source: Atoms, names: str, share: float, rng: np.random.Generator) -> Atoms:
    """A copy in which this share of the exchangeable atoms have drawn lots for their places."""
    atoms, members = source.copy(), exchangeable(source, names)
    chosen = rng.choice(members, max(2, round(share * len(members))), replace=False)
    atoms.positions[chosen] = atoms.positions[rng.permutation(chosen)]
    return atoms


class Swaps:
    """A `Move`. It notes the share that was accepted in the atoms' `info`."""

    interval = INTERVAL

    def __init__(self, model: Potential, engine: Engine, compute: Compute, atoms: Atoms, names: str) -> None:
        self._members = exchangeable(atoms, names)
        self._engine, self._compute = engine, compute.on_cpu()
        has_local_energy = is_fused(model) and not model.charges
        self._fused = FusedModel(model.frozen(self._compute), threads=1) if has_local_energy else None
        self.attempted = self.accepted = 0
        atoms.info["swap_acceptance"] = 0.0

    def __call__(self, motion: Motion) -> None:
        """One round.

        Its random numbers follow from the seed and the step, so a run can go on from any step.
        """
        atoms, rng = motion.atoms, np.random.default_rng([motion.bath.seed, motion.step])
        count = math.ceil(ATTEMPTS * len(self._members))
        if self._fused:
            attempt: Attempt = _Sites(self._fused, atoms, self._compute).attempt
        else:  # Charges reach every atom, so each attempt takes a whole force call.
            attempt = _WholeStructure(self._engine, motion).attempt
            count = min(count, INTERVAL)
        while count:
            first, second = self._members[rng.integers(len(self._members), size=2)]
            if atoms.numbers[first] != atoms.numbers[second]:
                self.accepted += attempt(first, second, motion.thermal_energy * rng.exponential())
                self.attempted += 1
                count -= 1
        atoms.info["swap_acceptance"] = self.accepted / self.attempted
        motion.outputs = motion.add_forces(motion.step, self._engine(atoms))


def _exchange(values: np.ndarray, first: int, second: int) -> None:
    values[[first, second]] = values[[second, first]]


class _WholeStructure:
    def __init__(self, engine: Engine, motion: Motion) -> None:
        self._engine, self._atoms, self._energy = engine, motion.atoms, motion.outputs.energy

    def attempt(self, first: int, second: int, allowed: float) -> bool:
        _exchange(self._atoms.positions, first, second)
        energy = self._engine(self._atoms).energy
        if is_accepted := energy - self._energy < allowed:
            self._energy = energy
        else:
            _exchange(self._atoms.positions, first, second)
        return is_accepted


class _Sites:
    """The places that the atoms have during one round, with the element and the energy at each."""

    def __init__(self, fused: FusedModel, atoms: Atoms, compute: Compute) -> None:
        self._fused, self._atoms = fused, atoms
        self._structure = structure = fused.model.neighborhoods(atoms, compute, "the structure")
        self._first = structure.counts.cumsum() - structure.counts
        self._element = structure.element.copy()
        self._site_of = np.arange(len(atoms))
        self._energies = self._energies_of(np.arange(len(atoms)))

    def attempt(self, first: int, second: int, allowed: float) -> bool:
        pair = self._site_of[[first, second]]
        touched = self._around(pair, 1 + self._fused.model.sizes.messages)
        _exchange(self._element, *pair)
        energies = self._energies_of(touched)
        if is_accepted := bool((energies - self._energies[touched]).sum(dtype=float) < allowed):
            self._energies[touched] = energies
            _exchange(self._site_of, first, second)
            _exchange(self._atoms.positions, first, second)
        else:
            _exchange(self._element, *pair)
        return is_accepted

    def _edges_of(self, sites: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The indices of their edges, and where each site's begin among those."""
        counts = self._structure.counts[sites]
        first = np.append(0, counts.cumsum())
        return (self._first[sites] - first[:-1]).repeat(counts) + np.arange(first[-1]), first

    def _around(self, sites: np.ndarray, hops: int) -> np.ndarray:
        """The sites within this many edges, in rising order."""
        for _ in range(hops):
            sites = np.union1d(sites, self._structure.neighbor[self._edges_of(sites)[0]])
        return sites

    def _energies_of(self, wanted: np.ndarray) -> np.ndarray:
        """Leave out the offsets, whose sum no exchange changes. Further sites are run for their messages."""
        sites = self._around(wanted, self._fused.model.sizes.messages)
        edges, first = self._edges_of(sites)
        neighbor, element = self._structure.neighbor[edges], self._element[sites]
        pair = (element * len(self._fused.offsets)).repeat(np.diff(first)) + self._element[neighbor]
        if self._fused.model.sizes.messages:
            neighbor = sites.searchsorted(neighbor).clip(max=len(sites) - 1).astype(np.int32)
        inputs = SiteInputs(
            self._structure.vectors.take(edges, 0), first, pair.astype(np.int32), element, neighbor
        )
        return self._fused.evaluate_sites(inputs, np.empty_like(inputs.vectors))[0][
            sites.searchsorted(wanted)
        ]
