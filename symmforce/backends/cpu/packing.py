"""A model's weights in the layout of the CPU's kernels, and their gradient on its way back."""

import math
from dataclasses import replace
from itertools import pairwise
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from symmforce.backends.cpu.compiler.kernel import Call, aligned_zeros, compiled
from symmforce.backends.cpu.kernels.invariants import Matrices
from symmforce.backends.cpu.kernels.packing import PARAMETERS, PackingForm, pack, packed_shapes, unpack
from symmforce.backends.cpu.team import team
from symmforce.backends.weights import pack_constants
from symmforce.model.definition import Model


class PackedModel:
    """`arrays` has the kernels' arguments by name. It reads the parameters where they lie in memory."""

    def __init__(self, model: Model, threads: int) -> None:
        self.threads = threads
        self.elements = len(model.numbers)
        self.dtype = _view(model.isolated).dtype
        self._form = PackingForm(replace(model.sizes, cutoff=0.0, zbl=True), self.elements)
        self._sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
        self._sources = {alias: _view(attrgetter(name)(model)) for name, alias in PARAMETERS.items()} | {
            "trust": _view(model.mixing.trust),
            "radial_start": _view(model.radial.start),
            "radial_scale": _view(model.radial.scale),
            "output_scale": _view(model.mlp.scale),
        }
        counts = dict.fromkeys(Matrices._fields, self._form.sets) | {"radial": self.elements**2}
        self._shapes = {
            name: (counts.get(name, self.elements), *shape)
            for name, shape in packed_shapes(model.sizes)._asdict().items()
        }
        self.arrays: dict[str, Any] = {
            "cutoff": np.array([model.cutoff], self.dtype),
            "own_matrices": int(self._form.sets > 1),
            **{name: _view(tensor) for name, tensor in pack_constants(model)._asdict().items()},
            **{name: aligned_zeros(shape, self.dtype) for name, shape in self._shapes.items()},
        }
        for name in Matrices._fields:
            self.arrays[f"{name}_transposed"] = aligned_zeros(self._shapes[name], self.dtype)
        self._pack = self.call(pack, self._form, **self._sources)
        self._unpack: Call | None = None

    def call(self, function: Any, form: Any, **more: Any) -> Call:
        """A kernel with those of the `arrays` that it takes."""
        kernel = compiled(function, form, self.dtype)
        taken = {name: value for name, value in self.arrays.items() if name in kernel.declared}
        return Call(kernel, **taken, **more)

    def refresh(self) -> None:
        """Pack the parameters as they are now."""
        tasks = min(self.elements, 2 * self.threads)
        bounds = [self.elements * task // tasks for task in range(tasks + 1)]
        team(self.threads).run([(self._pack, start, stop) for start, stop in pairwise(bounds)])

    def add_gradient_arrays(self) -> None:
        """Add the `_bar` arrays, each with a row for each thread's task."""
        lengths = [-(-math.prod(shape) // 16) * 16 for shape in self._shapes.values()]
        rows = aligned_zeros((self.threads, sum(lengths)), self.dtype)
        pieces = np.split(rows, np.cumsum(lengths)[:-1], axis=1)
        self.arrays |= {f"{name}_bar": piece[0] for name, piece in zip(self._shapes, pieces, strict=True)}
        self.arrays["gradient_row"] = rows.shape[1]
        self.lone_bar = pieces[list(self._shapes).index("lone")][:, : self.elements]
        ends = np.cumsum(list(self._sizes.values()))
        self._gradient = np.zeros(ends[-1], self.dtype)
        by_name = dict(zip(self._sizes, np.split(self._gradient, ends[:-1]), strict=True))
        bars = {f"{alias}_bar": by_name[name] for name, alias in PARAMETERS.items()}
        self._unpack = self.call(unpack, self._form, **self._sources, **bars)

    def take_gradient(self, tasks: int) -> np.ndarray:
        """The gradient in all parameters, end to end. The next call overwrites it."""
        assert self._unpack is not None
        self._gradient.fill(0)
        self._unpack.set(gradient_rows=tasks)
        self._unpack(0, self.elements)
        return self._gradient


def _view(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()
