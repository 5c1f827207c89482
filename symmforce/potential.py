"""The public `Potential`: the model's definition, together with its fast evaluation and its file."""

import json
import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from symmforce import storage
from symmforce.backends.reference import AutogradModel
from symmforce.backends.select import get_backend
from symmforce.compute import Compute
from symmforce.data.batch import Batch
from symmforce.data.outline import outline_of
from symmforce.errors import DataWarning, InputError
from symmforce.files import FilePath
from symmforce.inference.evaluator import Evaluator, ase_results
from symmforce.inference.guard import largest_uncertainty
from symmforce.inference.screening import with_dielectric
from symmforce.inference.states import StateWatch
from symmforce.model.architecture import Architecture
from symmforce.model.definition import Model
from symmforce.model.density import Density
from symmforce.model.outputs import Outputs
from symmforce.options.compute import ComputeOptions
from symmforce.options.declaring import choose, refuse_unknown
from symmforce.options.dynamics import DielectricOptions
from symmforce.options.reading import ReadOptions
from symmforce.storage.models import describe, restore
from symmforce.storage.outcome import shortcomings

if TYPE_CHECKING:
    from symmforce.data.reading import Source

PRIVATE_KEYS = "positions", "smiles"  # The page and the conformers' file have these.


class Potential(Model):
    """A force field. `metadata` holds the training options, the learning curve and the errors reached.

    Wherever a method takes a `backend`, "auto" means the fused kernels of the model's device.
    """

    def __init__(self, sizes: Architecture, numbers: Sequence[int]) -> None:
        super().__init__(sizes, numbers)
        self.metadata: dict[str, Any] = {}

    def batch(self, structures: Sequence[Atoms]) -> Batch:
        """The input of `forward` and `site_energies`, on the model's device and in its precision."""
        if isinstance(structures, Atoms) or not structures:
            raise InputError("a batch needs a list of structures, as in model.batch([atoms])")
        compute = Compute.choose(device=self.offsets.device, dtype=self.isolated.dtype)
        parts = [
            self.neighborhoods(atoms, compute, f"structure {number}")
            for number, atoms in enumerate(structures, 1)
        ]
        return Batch.join(parts, compute.device)

    def forward(self, batch: Batch, backend: str = "auto") -> Outputs[Tensor]:
        """Energies, forces and strain gradients. With gradients enabled, a loss on them trains the model."""
        if batch.vectors.requires_grad:  # Only autograd gives the outputs' derivatives in the vectors.
            return AutogradModel(self, self._density(backend))(batch)
        return self.bound(backend)(batch)

    def bound(self, backend: str, threads: int | None = None) -> Callable[[Batch], Outputs[Tensor]]:
        """`forward` for many calls in a row, with whatever a back end prepares made only once."""
        return get_backend(backend, self.offsets.device).bind(self, threads)

    def site_energies(self, batch: Batch, backend: str = "auto") -> Tensor:
        """(atoms,) eV in float64, differentiable to any order in the batch's vectors and in the weights."""
        return self.run_stages(batch, self._density(backend))

    def standard_features(self, batch: Batch, backend: str = "auto") -> Tensor:
        return self.local_stage(self._density(backend)).standard_features(batch)

    def descriptors(self, atoms: Atoms, **options: Any) -> np.ndarray:
        """(atoms, features) what the MLP sees of each atom: invariant, and standardised for each element.

        The options are the calculator's `device`, `dtype`, `threads`, `backend` and `neighbor_list`.
        """
        evaluator = self._evaluator(options)
        features = evaluator.standard_features(evaluator.prepare(atoms, "the structure"))
        return features[:, self.sizes.live_features()]

    def predict(self, frames: "Source", **options: Any) -> list[dict[str, Any]]:
        """Return the results of each structure, of `Atoms` or files, as the calculator names them.

        The options are those of `descriptors`, `dielectric_constant`, and the units and `elements` of files.
        """
        from symmforce.data.reading import structures_of  # It brings ase.io, which is slow to import.

        model = with_dielectric(self, choose(DielectricOptions, options).dielectric_constant)
        evaluator = model._evaluator(options, ReadOptions, DielectricOptions)
        structures = structures_of(frames, choose(ReadOptions, options))
        self.check_states(structures)
        prepared = (evaluator.prepare(atoms, location) for location, atoms in structures)
        results = evaluator(replace(structure, wants_born_charges=True) for structure in prepared)
        return [
            ase_results(outputs, atoms, model)
            for (_, atoms), outputs in zip(structures, results, strict=True)
        ]

    def digest(self) -> int:
        """A checksum of its weights, whatever their device and precision."""
        weights = [parameter.detach().float().cpu().numpy().tobytes() for parameter in self.parameters()]
        return zlib.crc32(b"".join(weights))

    def state_watch(self) -> StateWatch:
        return StateWatch(self.metadata, self.sizes.charges)

    def check_states(self, structures: Iterable[tuple[str, Atoms]]) -> None:
        """Warn of charges and spins that it was not trained on. Each structure comes after its location."""
        watch = self.state_watch()
        for location, atoms in structures:
            watch.check(atoms, location)

    def keep_sample(self, structures: Sequence[Atoms], compute: Compute) -> None:
        """Note in the metadata what fine-tuning and the guard need to know of some training structures."""
        outlines = {json.dumps(outline): outline for outline in map(outline_of, structures)}
        self.metadata["sample"] = list(outlines.values())
        if self.uncertainty is not None and structures:
            evaluator = Evaluator(self, compute)
            outputs = list(evaluator(evaluator.prepare(atoms, "the sample") for atoms in structures))
            self.metadata["largest_uncertainty"] = max(map(largest_uncertainty, outputs))
            self.metadata["largest_rms_force"] = max(
                float(np.sqrt(np.mean(each.forces**2))) for each in outputs
            )

    def description(self) -> dict[str, Any]:
        """What a file holds besides the tensors. It has no coordinates, and no folder of the user's."""
        description = self.metadata | describe(self)
        if learning := description.get("learning"):
            description["learning"] = learning = _without_structures(learning)
            if "files" in learning:
                # A Windows path splits at both slashes.
                learning["files"] = [PureWindowsPath(file).name for file in learning["files"]]
        return description

    def summary(self) -> dict[str, Any]:
        """What `symmforce inspect` shows."""
        shown = {
            name: value for name, value in self.description().items() if name not in ("history", "sample")
        }
        return shown | {
            "parameters": sum(parameter.numel() for parameter in self.parameters()),
            "mflop_per_atom": self.sizes.flops() / 1e6,
        }

    def save(self, path: FilePath) -> None:
        """Write one safetensors file. An existing one is replaced in a single step."""
        if not all(tensor.isfinite().all() for tensor in self.state_dict().values()):
            raise InputError(f"{path}: not written, because the model holds NaN or infinite weights")
        storage.write(path, "model", self.state_dict(), self.description())

    def _density(self, backend: str) -> Density:
        return get_backend(backend, self.offsets.device).density

    def _evaluator(self, options: dict[str, Any], *other_groups: type) -> Evaluator:
        refuse_unknown(options, [ComputeOptions, *other_groups])
        own = {"device": self.offsets.device, "dtype": self.isolated.dtype}
        return Evaluator(self, Compute.choose(**own | options))


def _without_structures(value: Any) -> Any:
    """Return a copy of a task's record without the keys that would give a molecule away."""
    if isinstance(value, dict):
        return {key: _without_structures(item) for key, item in value.items() if key not in PRIVATE_KEYS}
    return list(map(_without_structures, value)) if isinstance(value, list) else value


def load(path: FilePath, device: str | torch.device = "cpu") -> Potential:
    """The model in a file that `Potential.save` or `symmforce train` wrote. It warns of a poor fit."""
    target = Compute.choose(device=device).device
    tensors, description = storage.read(path, "model")
    structures = description.get("sample_structures")  # Format version 3 kept their coordinates.
    model = restore_potential(tensors, description, str(path))
    if structures is not None:
        model.keep_sample([Atoms(**stored) for stored in structures], Compute.choose(device="cpu"))
    if shortcoming := shortcomings(model.metadata):
        warnings.warn(f"{path}: the model {shortcoming}", DataWarning, stacklevel=2)
    return model.to(target)


def as_potential(model: Potential | FilePath) -> Potential:
    return model if isinstance(model, Potential) else load(model)


def restore_potential(state: dict[str, Tensor], description: dict[str, Any], file: str) -> Potential:
    model = restore(Potential, state, description, file)
    model.metadata = {name: value for name, value in description.items() if name != "sample_structures"}
    return model
