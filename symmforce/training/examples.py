"""Labelled frames with their neighbour lists, and the set that spreads them over the processes."""

import math
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from symmforce.data.batch import Neighborhoods
from symmforce.data.frame import Frame
from symmforce.data.spool import Spool, Spoolable
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.metrics import Evaluated
from symmforce.labels import LABELS
from symmforce.model.outputs import Outputs
from symmforce.training.processes import SINGLE_PROCESS, Processes

Value = TypeVar("Value")
EXAMPLE_BYTES, EDGE_BYTES = 2000, 22  # about what an example takes in memory, and each of its edges


@dataclass(frozen=True)
class Example(Spoolable):
    """A frame as the loss takes it."""

    id: int  # its index in the whole set
    size: int  # its atoms
    frame: Frame
    neighborhoods: Neighborhoods
    targets: dict[str, np.ndarray]  # for each label that it has, what the output or its sum should be

    @classmethod
    def of(cls, id: int, frame: Frame, neighborhoods: Neighborhoods) -> "Example":
        targets = {
            name: value * frame.atoms.cell.volume if LABELS[name].per_volume else value
            for name, value in frame.labels.items()
        }
        return cls(id, len(neighborhoods.element), frame, neighborhoods, targets)

    def composition(self, elements: int) -> np.ndarray:
        """(elements,) the number of its atoms of each."""
        return np.bincount(self.neighborhoods.element, minlength=elements)


@dataclass(frozen=True)
class ExampleSet:
    """A training or validation set. Each process holds a shard of it, but the methods answer for the whole.

    So the code that uses a set is the same for any number of processes.
    """

    shard: list[Example]
    size: int  # of the whole set
    processes: Processes = SINGLE_PROCESS
    is_whole: bool = True  # False after `shard_alone` has left the other processes' examples out

    @classmethod
    def distribute(
        cls,
        frames: Sequence[Frame],
        search: Callable[[Frame], Neighborhoods],
        processes: Processes = SINGLE_PROCESS,
        max_bytes: float = math.inf,
    ) -> "ExampleSet":
        """Sort the frames by their number of edges, and deal them out in rounds of one to each process.

        A batch is a choice of rounds, so the processes have about the same work in every batch. Once
        a shard's edges take `max_bytes` bytes, the rest of them stay on disk.
        """
        ids = list(range(len(frames)))
        if processes.count > 1:
            counted = processes.run_on_each(
                lambda: {id: len(search(frames[id]).pair) for id in processes.shard(ids)}
            )
            edges = {id: count for part in processes.gather(counted) for id, count in part.items()}
            ids.sort(key=lambda id: -edges[id])
            round_number, turn = np.divmod(np.arange(len(ids)), processes.count)
            # Every second round runs backwards, so that the totals match too.
            owner = np.where(round_number % 2, processes.count - 1 - turn, turn)
            ids = np.compress(owner == processes.rank, ids).tolist()
        spool, shard = Spool(("neighborhoods", "targets"), max_bytes), []
        for id in ids:
            shard.append(example := Example.of(id, frames[id], search(frames[id])))
            spool.add(example, EXAMPLE_BYTES + EDGE_BYTES * len(example.neighborhoods.pair))
        return cls(shard, len(frames), processes)

    @property
    def rounds(self) -> int:
        """The length of the longest shard. Only the last round may lack an example for some process."""
        return math.ceil(self.size / self.processes.count)

    def batch(self, rounds: np.ndarray) -> tuple[list[Example], int]:
        """This process's examples in the given rounds, and how many all processes have in them."""
        count = len(rounds) * self.processes.count
        if self.rounds - 1 in rounds:
            count -= self.rounds * self.processes.count - self.size
        return [self.shard[index] for index in rounds if index < len(self.shard)], count

    def every(self, stride: int) -> "ExampleSet":
        """A smaller set, which keeps one example in each `stride`."""
        return self.with_ids(range(0, sys.maxsize, stride))

    def with_ids(self, ids: Container[int]) -> "ExampleSet":
        kept = [example for example in self.shard if example.id in ids]
        return replace(self, shard=kept, size=sum(self.processes.gather(len(kept))))

    def thinned(self, atoms: int) -> "ExampleSet":
        """Evenly spaced examples, with at most about `atoms` atoms in all."""
        total = sum(self.processes.gather(sum(example.size for example in self.shard)))
        return self.every(math.ceil(total / atoms)) if total > atoms else self

    def shard_alone(self) -> "ExampleSet":
        """The shard as a set of its own, for when the other processes no longer answer."""
        return ExampleSet(self.shard, len(self.shard), is_whole=self.processes.count == 1)

    def map(self, function: Callable[[Example], Value]) -> list[Value]:
        """The function's value for every example, in the order of the set."""
        return self._in_order(map(function, self.shard), self.processes.gather)

    def map_outputs(
        self, evaluator: Evaluator, function: Callable[[Example, Outputs[np.ndarray]], Value]
    ) -> list[Value]:
        """The same for a function of an example and of what a model gives for it."""
        return self._in_order(map(function, self.shard, self._outputs(evaluator)), self.processes.gather)

    def evaluated(self, evaluator: Evaluator) -> list[Evaluated]:
        """Every frame with its outputs. These are large, so the main process alone gets them."""
        pairs = zip((example.frame for example in self.shard), self._outputs(evaluator), strict=True)
        return self._in_order(pairs, self.processes.gather_on_main)

    def sum(self, partial_sum: Callable[[list[Example]], np.ndarray]) -> np.ndarray:
        """The total over the set, given a function that adds up any list of examples."""
        return np.sum(self.processes.gather(partial_sum(self.shard)), 0)

    def minimum(self, partial_minimum: Callable[[list[Example]], np.ndarray]) -> np.ndarray:
        """The minimum over the set, given a function that finds it in any list of examples."""
        return np.min(self.processes.gather(partial_minimum(self.shard)), 0)

    def _outputs(self, evaluator: Evaluator) -> Iterator[Outputs[np.ndarray]]:
        return evaluator(example.neighborhoods for example in self.shard)

    def _in_order(self, values: Iterable[Value], gather: Callable[[dict], list[dict]]) -> list[Value]:
        own = {example.id: value for example, value in zip(self.shard, values, strict=True)}
        merged = {id: value for part in gather(own) for id, value in part.items()}
        return [merged[id] for id in sorted(merged)]
