"""A model's weights in the layout of the CPU's kernels, and their gradient on its way back."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from symmforce.backends.cpu.compiler.kernel import Call, aligned_zeros, compiled
from symmforce.backends.cpu.kernels.invariants import Matrices
from symmforce.backends.cpu.kernels.packing import PackingForm, pack, packed_shapes, parameter_names, unpack
from symmforce.backends.cpu.team import team
from symmforce.backends.weights import pack_constants
from symmforce.model.definition import Model


class PackedNetwork:
    """The network at one depth. `arrays` has the kernels' arguments by name.

    It reads the parameters where they lie in memory.
    """

    def __init__(self, model: Model, depth: int, threads: int) -> None:
        self.threads = threads
        self.elements = len(model.numbers)
        self.dtype = _view(model.isolated).dtype
        network, sends = model.networks[depth], depth < model.sizes.messages
        sizes = replace(model.sizes, cutoff=0.0, zbl=True, charges=model.sizes.charges and not depth)
        self._form = PackingForm(sizes, self.elements, sends)
        self._names = parameter_names(model.sizes, depth)
        self._sources = {alias: _view(model.get_parameter(name)) for alias, name in self._names.items()} | {
            "trust": _view(model.mixing.trust),
            "radial_start": _view(network.radial.start),
            "radial_scale": _view(network.radial.scale),
            "output_scale": _view(network.mlp.scale),
        }
        counts = dict.fromkeys(Matrices._fields, self._form.sets) | {"radial": self.elements**2}
        self._shapes = {
            name: (counts.get(name, self.elements), *shape)
            for name, shape in packed_shapes(sizes, sends)._asdict().items()
        }
        self.arrays: dict[str, Any] = {
            "cutoff": np.array([model.cutoff], self.dtype),
            "elements": self.elements,
            "own_matrices": int(self._form.sets > 1),
            **{name: _view(tensor) for name, tensor in pack_constants(model, depth)._asdict().items()},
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

    def add_gradient_arrays(self, gradients: dict[str, np.ndarray]) -> None:
        """Add the `_bar` arrays, each with a row for each thread's task. `gradients` are the parameters'."""
        lengths = [-(-math.prod(shape) // 16) * 16 for shape in self._shapes.values()]
        rows = aligned_zeros((self.threads, sum(lengths)), self.dtype)
        pieces = np.split(rows, np.cumsum(lengths)[:-1], axis=1)
        self.arrays |= {f"{name}_bar": piece[0] for name, piece in zip(self._shapes, pieces, strict=True)}
        self.arrays["gradient_row"] = rows.shape[1]
        self.lone_bar = pieces[list(self._shapes).index("lone")][:, : self.elements]
        bars = {f"{alias}_bar": gradients[name] for alias, name in self._names.items()}
        self._unpack = self.call(unpack, self._form, **self._sources, **bars)

    def unpack_gradient(self, tasks: int) -> None:
        """Add what the tasks have found to the gradients of the parameters."""
        assert self._unpack is not None
        self._unpack.set(gradient_rows=tasks)
        self._unpack(0, self.elements)


def _view(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()
