"""Everything that a run needs to go on as if it had never stopped."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from torch import Tensor

from symmforce import storage
from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.potential import Potential, restore_potential
from symmforce.training.history import Record
from symmforce.training.rehearsal import StoredStructure


class LossLimits(NamedTuple):
    """The losses past which a run has diverged."""

    step: float
    validation: float


@dataclass(frozen=True)
class Snapshot:
    """A run at one validation. Rolling back and resuming both return to one."""

    tensors: dict[str, Tensor]  # `Trainer.state`
    best: dict[str, Tensor]  # the state of the best model so far
    updates: int  # the steps that were not rolled back
    limits: LossLimits
    history: tuple[Record, ...]  # The last record is of this moment.


@dataclass(frozen=True)
class Checkpoint:
    model: Potential  # Its metadata has the run's options.
    digest: str  # of the data
    rehearsed: list[StoredStructure]  # `Dataset.rehearsed`
    snapshot: Snapshot
    finished: bool = False


def write_checkpoint(path: FilePath, checkpoint: Checkpoint) -> None:
    snapshot = checkpoint.snapshot
    run = {
        "data": checkpoint.digest,
        "rehearsed": checkpoint.rehearsed,
        "finished": checkpoint.finished,
        "updates": snapshot.updates,
        "limits": snapshot.limits,
        "history": [asdict(record) for record in snapshot.history],
    }
    tensors = snapshot.tensors | {f"best/{name}": tensor for name, tensor in snapshot.best.items()}
    storage.write(path, "checkpoint", tensors, {"model": checkpoint.model.description(), "run": run})


def read_checkpoint(path: FilePath) -> Checkpoint:
    """Its model has the best weights so far."""
    tensors, description = storage.read(path, "checkpoint")
    best = {
        name.removeprefix("best/"): tensors.pop(name) for name in list(tensors) if name.startswith("best/")
    }
    try:
        run: dict[str, Any] = description["run"]
        limits = LossLimits(*map(float, run["limits"]))
        history = tuple(Record(**record) for record in run["history"])
        snapshot = Snapshot(tensors, best, int(run["updates"]), limits, history)
        model = restore_potential(best, description["model"], str(path))
        return Checkpoint(model, run["data"], run["rehearsed"], snapshot, run["finished"])
    except (KeyError, TypeError) as error:
        raise InputError(f"{path}: is damaged: its description lacks or garbles {error}") from error
