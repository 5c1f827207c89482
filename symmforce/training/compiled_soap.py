"""SOAP's usual step on the CPU's kernels, with all matrices shared out among the threads."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from symmforce.backends.cpu.compiler.kernel import Call, aligned_zeros, compiled
from symmforce.backends.cpu.kernels.soap import SoapForm, StepSettings, soap_step
from symmforce.backends.cpu.team import team
from symmforce.training.soap import FLOOR, MEMORY, MOMENTUM, Soap, covariance_memory, step_size

MIN_TASK_WORK = 1_000_000  # multiply-adds


class CompiledSoap:
    """It works on the tensors of the given optimisers, so any step may be taken by those instead."""

    def __init__(self, soaps: Sequence[Soap], threads: int) -> None:
        self._threads = threads
        self._settings = np.zeros(len(StepSettings._fields), soaps[0].weights.numpy().dtype)
        tasks = []
        for soap in soaps:
            call, matrices = self._call(soap), len(soap.weights)
            count = -(-MIN_TASK_WORK * matrices // soap.work)
            for start in range(0, matrices, count):
                stop = min(start + count, matrices)
                tasks.append((soap.work * (stop - start) / matrices, (call, start, stop)))
        self._tasks = [task for _, task in sorted(tasks, key=lambda pair: -pair[0])]

    def step(self, gradient_scale: float, penalty: float, steps_taken: int, learning_rate: float) -> None:
        size = step_size(steps_taken, learning_rate)
        self._settings[:] = StepSettings(
            gradient_scale, penalty, covariance_memory(steps_taken), MOMENTUM, MEMORY, FLOOR, size
        )
        team(self._threads).run(self._tasks)

    def _call(self, soap: Soap) -> Call:
        _, rows, columns = soap.weights.shape
        form = SoapForm(rows, columns, soap.weights.stride()[:2])
        return Call(
            compiled(soap_step, form, self._settings.dtype),
            weights=_from_first_entry(soap.weights),
            gradient=_from_first_entry(soap.gradient),
            penalty_factor=np.array([soap.penalty_factor], self._settings.dtype),
            is_anchored=soap.anchor is not None,
            row_bases=soap.row_bases,
            settings=self._settings,
            workspace=aligned_zeros((self._threads, form.workspace_row), self._settings.dtype),
            **{name: tensor.numpy() for name, tensor in soap.state().items()},
        )


def _from_first_entry(matrices: Tensor) -> np.ndarray:
    """A block of a larger matrix is not contiguous, so the kernel gets its start and its strides."""
    return matrices[0, 0].numpy()
