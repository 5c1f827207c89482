"""What runs the exports of format versions 1 to 4, which are pickles for LAMMPS's `mliap unified`.

Nothing that runs inside LAMMPS may use torch's batched matrix products: `lmp` brings its own BLAS, whose
routine of the same name takes their place and crashes.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from traceback import format_exc
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from symmforce import storage
from symmforce.backends.cpu.batches import FusedModel
from symmforce.backends.cpu.passes import SiteInputs
from symmforce.compute import Compute
from symmforce.data.batch import unknown_elements
from symmforce.errors import InputError
from symmforce.potential import Potential, restore_potential
from symmforce.threads import torch_threads

ATOM_VIRIAL = 4  # the bit of `data.vflag` that is set on steps with a per-atom stress


def pair_style(model: bytes, settings: dict[str, Any]) -> "PairStyle":
    """From the bytes of a model's file, and its dtype and threads."""
    if threads := os.environ.get("SYMMFORCE_THREADS"):
        settings = settings | {"threads": int(threads) if threads.isdecimal() else threads}
    with _ending_the_job_on_error(), torch_threads(1), tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "the exported model"
        file.write_bytes(model)
        potential = restore_potential(*storage.read(file, "model"), file.name)
        return PairStyle(potential, Compute.choose(**settings, device="cpu"))


class PairStyle:
    """The fused kernel on LAMMPS's own pairs. The attributes and methods are those that LAMMPS asks for."""

    ndescriptors = nparams = 1

    def __init__(self, model: Potential, compute: Compute) -> None:
        # LAMMPS refuses a name that is not listed without saying why, so all are listed, and we refuse.
        self.element_types = model.elements + [
            name for name in chemical_symbols[1:] if name not in model.elements
        ]
        self.rcutfac = (1 + model.sizes.messages) * model.cutoff / 2
        model = model.frozen(compute)
        model.uncertainty = None  # LAMMPS has no use for it.
        self._fused = FusedModel(model, compute.threads)
        self._domain = None
        if model.sizes.messages:
            from symmforce.interfaces.lammps.mliap_messages import Domain  # It brings numba.

            self._domain = Domain(self._fused)
        self._known = model.elements
        self._vectors = np.empty((0, 3), compute.numpy_dtype)
        self._gradient = np.empty_like(self._vectors)
        self._forces = np.empty((0, 3))

    def compute_descriptors(self, data: Any) -> None:
        """`compute_forces` does everything."""

    compute_gradients = compute_descriptors

    def compute_forces(self, data: Any) -> None:
        with _ending_the_job_on_error():
            if data.nlistatoms:
                self._compute(data, data.nlistatoms, data.npairs)
            else:
                data.energy = 0.0

    def _compute(self, data: Any, atoms: int, pairs: int) -> None:
        element = data.ielems[:atoms]
        other = data.jelems[:pairs] if pairs else np.zeros(0, np.int32)
        if max(element.max(), other.max(initial=0)) >= len(self._known):
            present = [self.element_types[k] for k in np.union1d(element, other)]
            raise unknown_elements("the simulation", present, self._known)
        if self._domain is None:
            energies = self._add_local_forces(data, element, other)
        else:
            outputs = self._domain.add_forces(data)
            energies = outputs.energies[:atoms]
            _refuse_overflow(energies, outputs.forces)
        data.eatoms = energies
        data.energy = energies.sum()

    def _add_local_forces(self, data: Any, element: np.ndarray, other: np.ndarray) -> np.ndarray:
        """Give LAMMPS the forces of a model without messages, and return the site energies."""
        counts = data.numneighs[: len(element)]
        pairs = len(other)
        dtype = self._vectors.dtype
        if pairs > len(self._vectors):  # The arrays are kept, because new pages are slow to touch.
            self._vectors, self._gradient = np.empty((2, pairs * 9 // 8, 3), dtype)
            self._forces = np.empty(self._vectors.shape)
        vectors = self._vectors[:pairs]
        if pairs:
            vectors[:] = data.rij[:pairs]
        pair = (element * len(self._known)).repeat(counts)
        pair += other
        first = np.concatenate([[0], counts.cumsum(dtype=np.int64)])
        gradient = self._gradient[:pairs]
        inputs = SiteInputs(vectors, first, pair, element.astype(np.int64), neighbor=np.zeros(0, np.int32))
        energies = self._fused.evaluate_sites(inputs, gradient)[0] + self._fused.offsets[element]
        _refuse_overflow(energies, gradient)
        if pairs:
            self._forces[:pairs] = gradient
            if data.vflag & ATOM_VIRIAL:
                _add_with_symmetric_stress(data, self._forces[:pairs])
            else:
                data.update_pair_forces(self._forces[:pairs])
        return energies


def _refuse_overflow(energies: np.ndarray, forces: np.ndarray) -> None:
    if not np.isfinite(energies.sum() + forces.sum()):
        raise InputError("an energy or a force is not finite: atoms coincide, or the simulation blew up")


def _add_with_symmetric_stress(data: Any, gradient: np.ndarray) -> None:
    """LAMMPS keeps the upper triangle of r ⊗ g, which for one atom is not symmetric.

    So g goes in two parts, each with a lever of its own: r/2 ⊗ (g - r) + (g + r)/2 ⊗ r = (r ⊗ g + g ⊗ r)/2.
    """
    levers = data.rij[: len(gradient)]
    vectors = levers.copy()
    for lever, part in ((vectors / 2, gradient - vectors), ((gradient + vectors) / 2, vectors)):
        levers[:] = lever
        data.update_pair_forces(part)
    levers[:] = vectors


@contextmanager
def _ending_the_job_on_error() -> Iterator[None]:
    """Given an exception on one rank, LAMMPS would wait for ever for the others to have it too."""
    try:
        yield
    except BaseException as error:
        print(
            f"SymmForce: {error if isinstance(error, InputError) else format_exc()}",
            file=sys.stderr,
            flush=True,
        )
        with suppress(Exception):  # mpirun ends a job when one rank exits, but srun by default does not
            import mpi4py

            mpi4py.rc.initialize = False
            from mpi4py import MPI

            if MPI.Is_initialized():
                MPI.COMM_WORLD.Abort(1)
        os._exit(1)
