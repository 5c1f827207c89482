"""A model's weights in the layout of the CPU's kernels, and their gradient on its way back."""

import math
from dataclasses import replace
from itertools import pairwise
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
        self._parameters = {PARAMETERS[name]: _view(tensor) for name, tensor in model.named_parameters()}
        self.dtype = self._parameters["change"].dtype
        self._form = PackingForm(replace(model.sizes, cutoff=0.0, zbl=True), self.elements)
        sets = self.elements if model.sizes.element_rank > 1 else 1
        counts = dict.fromkeys(Matrices._fields, sets) | {"radial": self.elements**2}
        self._shapes = {
            name: (counts.get(name, self.elements), *shape)
            for name, shape in packed_shapes(model.sizes)._asdict().items()
        }
        self.arrays: dict[str, Any] = {
            name: aligned_zeros(shape, self.dtype) for name, shape in self._shapes.items()
        }
        self.arrays |= {
            f"{name}_transposed": aligned_zeros(self._shapes[name], self.dtype) for name in Matrices._fields
        }
        self.arrays |= {
            name: _view(tensor.contiguous()) for name, tensor in pack_constants(model)._asdict().items()
        }
        self.arrays |= {"cutoff": np.array([model.cutoff], self.dtype), "own_matrices": int(sets > 1)}
        self._mixing = {
            "trust": _view(model.mixing.trust),
            "radial_start": _view(model.radial.start),
            "radial_scale": _view(model.radial.scale),
            "output_scale": _view(model.mlp.scale),
        }
        self._pack = self.call(pack, self._form, **self._parameters, **self._mixing)
        self._unpack: Call | None = None

    def call(self, function: Any, form: Any, **more: Any) -> Call:
        """A kernel with those of the `arrays` that it takes."""
        kernel = compiled(function, form, self.dtype)
        return Call(
            kernel, **{name: value for name, value in self.arrays.items() if name in kernel.declared}, **more
        )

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
        lengths = [array.size for array in self._parameters.values()]
        self._gradient = np.zeros(sum(lengths), self.dtype)
        bars = zip(self._parameters, np.split(self._gradient, np.cumsum(lengths)[:-1]), strict=True)
        self._unpack = self.call(
            unpack,
            self._form,
            **self._parameters,
            **self._mixing,
            **{f"{name}_bar": bar for name, bar in bars},
        )

    def take_gradient(self, tasks: int) -> np.ndarray:
        """The gradient in all parameters, end to end. The next call overwrites it."""
        assert self._unpack is not None
        self._gradient.fill(0)
        self._unpack.set(gradient_rows=tasks)
        self._unpack(0, self.elements)
        return self._gradient


def _view(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().numpy()
