"""The processes of a run under `torchrun`. This is the only module that talks to `torch.distributed`."""

import atexit
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, distributed

from symmforce.compute import Compute
from symmforce.errors import InputError, LostProcessError

Value = TypeVar("Value")

# gloo and NCCL raise the same classes for a lost peer as for any other fault, so only their words tell.
_LOST_PEER = re.compile(
    r"connection (closed|reset)|broken pipe|timed out|remote process exited", re.IGNORECASE
)


@dataclass(frozen=True)
class Processes:
    """Every process must call the methods in the same order. With a single process they send nothing.

    The main process is the one of rank 0. It alone prints, writes files and runs the optimiser.
    """

    rank: int = 0
    count: int = 1

    @classmethod
    def join(cls) -> "Processes":
        """The processes that `torchrun` started, if there are several."""
        if int(os.environ.get("WORLD_SIZE", 1)) < 2 or "RANK" not in os.environ:
            return cls()
        if not distributed.is_initialized():
            distributed.init_process_group("gloo")
            atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
        return cls(distributed.get_rank(), distributed.get_world_size())

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def choose_compute(self, options: dict[str, Any]) -> Compute:
        """Of several processes, each takes the GPU of its own number on its node.

        NCCL lets no two share one. So with too few GPUs, `auto` takes the CPU.
        """
        compute = Compute.choose(**options)
        if self.count > 1 and compute.device.type == "cuda":
            if compute.is_auto and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count():
                return compute.on_cpu()
            if compute.device.index is None:
                own = Compute.choose(**options | {"device": f"cuda:{os.environ.get('LOCAL_RANK', 0)}"})
                compute = replace(own, is_auto=compute.is_auto)
            torch.cuda.set_device(compute.device)  # NCCL works on the current device.
        return compute

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, by rank."""
        values = [value] * self.count
        if self.count > 1:
            with _communicating():
                distributed.all_gather_object(values, value, group=_own_group())
        return values

    def gather_on_main(self, value: Value) -> list[Value]:
        """The same, for values too large to send to all. The other processes get an empty list."""
        values = [value] * self.count if self.is_main else []
        if self.count > 1:
            with _communicating():
                distributed.gather_object(value, values or None, group=_own_group())
        return values

    def run_on_each(self, work: Callable[[], Value]) -> Value:
        """Each process does its own work. If one refuses its input, all do, so that none is left waiting."""
        try:
            value = work()
        except InputError as error:
            self.gather(str(error))
            raise
        for rank, message in enumerate(self.gather(None)):
            if message:
                raise InputError(f"on rank {rank}: {message}")
        return value

    def run_on_main(self, work: Callable[[], Value]) -> Value:
        """The main process alone does the work, and all get its result."""
        value: Any = self.run_on_each(lambda: work() if self.is_main else None)
        return self.gather(value)[0]

    def shard(self, items: Sequence[Value]) -> Sequence[Value]:
        """This process's part of a list that all processes have."""
        return items[self.rank :: self.count]

    def sum(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each tensor's sum over the processes."""
        if self.count == 1:
            return tensors
        return _in_one_message(tensors, partial(distributed.all_reduce, group=_own_group()))

    def copy_from_main(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite the tensors with those of the main process."""
        if self.count > 1:
            received = _in_one_message(tensors, partial(distributed.broadcast, src=0, group=_own_group()))
            for tensor, value in zip(tensors, received, strict=True):
                tensor.detach().copy_(value)

    def number_from_main(self, number: float) -> float:
        if self.count == 1:
            return number
        tensor = torch.tensor([number], dtype=torch.float64)
        self.copy_from_main([tensor])
        return tensor.item()


SINGLE_PROCESS = Processes()


# The reference is weak, because a group that outlives `destroy_process_group` can abort the process at exit.
_groups: WeakValueDictionary[str, Any] = WeakValueDictionary()


def _own_group() -> Any:
    """A group for tensors of both devices. The user's own may be NCCL's, which takes no CPU tensors."""
    group = _groups.get("own")
    if group is None:
        has_gpus = torch.cuda.is_available() and distributed.is_nccl_available()
        group = _groups["own"] = distributed.new_group(backend="cpu:gloo,cuda:nccl" if has_gpus else "gloo")
    return group


def _in_one_message(tensors: Sequence[Tensor], exchange: Callable[[Tensor], Any]) -> list[Tensor]:
    flat = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
    with _communicating():
        exchange(flat)
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


@contextmanager
def _communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _LOST_PEER.search(str(error)):
            raise
        raise LostProcessError(f"another process of the run is gone; --resume goes on ({error})") from error
