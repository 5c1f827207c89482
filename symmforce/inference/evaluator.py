"""Evaluating a trained model on many structures."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from ase import Atoms

from symmforce.backends.select import Work, choose_hardware, get_backend, make_engine
from symmforce.compute import Compute
from symmforce.data.batch import Batch, Neighborhoods, batches_of, in_chunks
from symmforce.data.frame import Frame
from symmforce.data.geometry import span
from symmforce.inference.screening import is_screened
from symmforce.model.definition import Model
from symmforce.model.outputs import Outputs
from symmforce.threads import torch_threads

BATCHED_ATOMS = 1000  # A larger frame fills a GPU on its own, and its engine finds the neighbours there.
CHUNK_EDGES = {"cpu": 100_000, "cuda": 2_000_000}  # in a batch


class Evaluator:
    """It holds its own copy of the weights, so the model may go on training or move to another device."""

    def __init__(self, model: Model, compute: Compute) -> None:
        # The host finds the neighbours, which leaves a GPU too little to gain. So `auto` takes the CPU here.
        self.compute = compute = choose_hardware(compute, model.sizes, model.numbers, Work())
        self.model = model.frozen(compute)
        self._backend = get_backend(compute.backend, compute.device)
        self._bound = self._backend.bind(self.model, compute.threads)

    def prepare(self, atoms: Atoms, location: str) -> Neighborhoods:
        return self.model.neighborhoods(atoms, self.compute, location)

    def __call__(self, structures: Iterable[Neighborhoods]) -> Iterator[Outputs[np.ndarray]]:
        """Each structure's outputs. They are computed for a few thousand atoms at a time."""
        for chunk in in_chunks(structures, CHUNK_EDGES[self.compute.device.type]):
            outputs = self.of_batch(Batch.join(chunk, self.compute.device))
            start = 0
            for structure in chunk:
                stop = start + len(structure.element)
                yield outputs.map(itemgetter(slice(start, stop)))
                start = stop

    def of(self, atoms: Atoms, wants_born_charges: bool = False) -> Outputs[np.ndarray]:
        """The outputs of one structure."""
        return next(
            self([replace(self.prepare(atoms, "the structure"), wants_born_charges=wants_born_charges)])
        )

    def of_batch(self, batch: Batch) -> Outputs[np.ndarray]:
        with torch_threads(self.compute.torch_threads):
            return self._bound.predict(batch)

    def standard_features(self, *structures: Neighborhoods) -> np.ndarray:
        """(atoms, features) what the local stage's MLP sees, with the structures end to end."""
        local = self.model.local_stage(self._backend.density)
        with torch.no_grad(), torch_threads(self.compute.torch_threads):
            batches = batches_of(
                (part for each in structures for part in each.in_parts()), self.compute.device, 50_000
            )
            return np.concatenate([local.standard_features(batch).cpu() for batch in batches])


def evaluate_frames(
    model: Model, compute: Compute, frames: Sequence[Frame], wants_born: Callable[[Frame], bool]
) -> Iterator[Outputs[np.ndarray]]:
    """On a GPU in batches, and on a CPU with the engine, which needs less memory for a large frame."""
    largest = max(frame.size for frame in frames)
    total = sum(frame.size for frame in frames)
    compute = choose_hardware(compute, model.sizes, model.numbers, Work(largest, total / max(1, largest)))
    if compute.device.type == "cpu" or largest > BATCHED_ATOMS:
        engine = make_engine(model, compute)
        return (engine(frame.atoms, frame.location, born=wants_born(frame)) for frame in frames)
    evaluator = Evaluator(model, compute)
    return evaluator(
        replace(evaluator.prepare(frame.atoms, frame.location), wants_born_charges=wants_born(frame))
        for frame in frames
    )


def ase_results(outputs: Outputs[np.ndarray], atoms: Atoms, model: Model) -> dict[str, Any]:
    """One structure's outputs under the names of an ASE calculator. Stresses need a cell with a volume."""
    prefix = "screened_" if outputs.charges is not None and is_screened(model, atoms) else ""
    energy = outputs.energy
    results = {
        "energy": energy,
        "free_energy": energy,
        "energies": outputs.energies,
        "forces": outputs.forces,
    }
    if outputs.uncertainty is not None:
        results["uncertainty"] = outputs.uncertainty
    if outputs.charges is not None and outputs.dipoles is not None:
        results |= {"charges": outputs.charges, f"{prefix}dipole": outputs.dipoles.sum(0)}
    if outputs.born_charges is not None:
        results[f"{prefix}born_effective_charges"] = outputs.born_charges
    if (volume := span(atoms.cell.array.tolist())) > 0:
        results["stress"] = outputs.strain_gradients.sum(0) / volume
        if len(outputs.strain_gradients) == len(atoms):
            results["stresses"] = outputs.strain_gradients / volume
    return results
