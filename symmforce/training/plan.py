"""What a run is asked to do: its arguments, its config file and its checkpoint, merged and checked."""

import logging
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from symmforce.compute import Compute
from symmforce.errors import InputError
from symmforce.options.declaring import choose, without_none
from symmforce.options.reading import DataOptions
from symmforce.options.training import TRAINING_GROUPS, FitOptions, ModelOptions
from symmforce.potential import Potential, as_potential
from symmforce.runs.resuming import resumed_options
from symmforce.training.checkpoint import Checkpoint
from symmforce.training.processes import SINGLE_PROCESS, Processes
from symmforce.training.run_files import RunFiles

logger = logging.getLogger(__name__)

FINE_TUNING_LEARNING_RATE = 0.003  # Longer steps would undo what the parent knows.
# With no budget given, this is the first leg of a run that goes on until it has converged.
DEFAULT_SCHEDULE = {"epochs": 1000, "time": 240.0}


@dataclass(frozen=True)
class Lineage:
    """What a fine-tuning keeps of its parent, so that it can go on without it."""

    parent_digest: int | None  # It is unknown for a checkpoint of format version 2 or older.
    parent_states: list[list[float]]  # the charges and multiplicities that the parent was trained on
    parent_has_charges: bool  # Their sign is then settled.

    @classmethod
    def of(cls, parent: Potential) -> "Lineage":
        return cls(parent.digest(), parent.metadata.get("states", []), bool(parent.charges))


@dataclass(frozen=True)
class Plan:
    """What a fit is to do. The fields after `lineage` belong to a run of `train`."""

    model: ModelOptions
    fit: FitOptions
    compute: Compute
    parent: Potential | None = None  # the model to go on from, unless the run is resumed
    lineage: Lineage | None = None  # of a fine-tuning, which is held to its parent's weights
    reading: DataOptions = field(default_factory=DataOptions)
    processes: Processes = SINGLE_PROCESS
    files: RunFiles | None = None  # Only the main process has them.
    has_report: bool = False  # Every process helps with it.
    resumed: Checkpoint | None = None
    is_open_ended: bool = False  # It has no budget, and an output for the models that it finishes on the way.
    borrowing: dict[str, Any] | None = None  # the record of a baseline
    penalty: float | None = None  # `Schedule.chosen_penalty`

    def __post_init__(self) -> None:
        if self.fit.dimer_prior and not self.model.zbl:
            raise InputError("dimer_prior trains the hand-over to the ZBL repulsion, so it needs zbl")
        if not self.has_charges:
            self.reading.refuse_keys_of_charges()
            if self.fit.dielectric_constant:
                raise InputError("dielectric_constant is for a model with charges, which --charges gives")

    @classmethod
    def of(cls, **options: Any) -> "Plan":
        """Plan a fit from a random start, in one process and with no file."""
        return cls(choose(ModelOptions, options), choose(FitOptions, options), Compute.choose(**options))

    @property
    def is_fine_tuning(self) -> bool:
        return self.lineage is not None

    @property
    def starts_from_baseline(self) -> bool:
        """Whether the start is a corrected fit of a baseline. That is good, and need not be beaten."""
        return bool(self.borrowing and self.borrowing["trial"]) and not self.is_fine_tuning

    @property
    def has_charges(self) -> bool:
        return bool(self.model.charges)

    def options(self) -> dict[str, Any]:
        """All options but the hardware, as a model's metadata keeps them."""
        options = asdict(self.reading) | asdict(self.model) | asdict(self.fit)
        options["dtype"] = self.compute.numpy_dtype
        if self.is_open_ended:
            options["open_ended"] = True
        if self.penalty:
            options["penalty"] = self.penalty
        if self.borrowing:
            options["borrowing"] = self.borrowing
        if self.lineage:
            options |= {"fine_tuning": True} | asdict(self.lineage)
        return options


def make_plan(
    given: dict[str, Any], processes: Processes, files: RunFiles | None, resumed: Checkpoint | None
) -> Plan:
    """Make it from the options by name, with `init` among them. What needs no data to be refused is."""
    parent = processes.run_on_each(partial(as_potential, given["init"])) if "init" in given else None
    lineage = None
    if files and resumed:
        _check_parent(parent, resumed, files)
        given = _options_to_resume(given, resumed, files)
        if given.get("fine_tuning"):
            lineage = Lineage(
                given.get("parent_digest"),
                given.get("parent_states", []),
                given.get("parent_has_charges", False),
            )
    elif parent:
        given = {"learning_rate": FINE_TUNING_LEARNING_RATE} | options_of_parent(given, parent)
        lineage = Lineage.of(parent)
    if not given.keys() & DEFAULT_SCHEDULE:
        given = given | DEFAULT_SCHEDULE | {"open_ended": files is not None}
    return Plan(
        model=choose(ModelOptions, given),
        fit=choose(FitOptions, given),
        compute=processes.run_on_each(partial(processes.choose_compute, given)),
        parent=None if resumed else parent,
        lineage=lineage,
        reading=choose(DataOptions, given),
        processes=processes,
        files=files if processes.is_main else None,
        has_report=bool(files and files.report),
        resumed=resumed,
        is_open_ended=given.get("open_ended", False),
        borrowing=given.get("borrowing"),
        penalty=given.get("penalty"),
    )


def options_of_parent(given: dict[str, Any], parent: Potential) -> dict[str, Any]:
    """Return the given options with the sizes of a model to go on from, which they must agree with."""
    fixed = asdict(parent.sizes) | {"preset": parent.metadata.get("options", {}).get("preset", "balanced")}
    if not parent.charges:  # This stage alone may be added.
        del fixed["charges"]
    for name in sorted(fixed.keys() & given.keys()):
        if given[name] != fixed[name]:
            raise InputError(f"the model to go on from has {name} = {fixed[name]!r}, which cannot be changed")
    return given | fixed


def _check_parent(parent: Potential | None, resumed: Checkpoint, files: RunFiles) -> None:
    """A fine-tuning can go on without its parent, but not with another."""
    stored = resumed.model.metadata["options"]
    if parent and "fine_tuning" not in stored:
        raise InputError(f"{files.checkpoint}: is no fine-tuning; give --init another output")
    if parent and stored.get("parent_digest") not in (None, parent.digest()):
        advice = "give that one or none, or start anew with --overwrite"
        raise InputError(f"{files.checkpoint}: is the fine-tuning of another model; {advice}")


def _options_to_resume(given: dict[str, Any], resumed: Checkpoint, files: RunFiles) -> dict[str, Any]:
    """Return the checkpoint's options. The run's length and the hardware may change."""
    stored = dict(resumed.model.metadata["options"])
    if given.keys() & DEFAULT_SCHEDULE:
        stored |= dict.fromkeys([*DEFAULT_SCHEDULE, "open_ended"])
    if given.get("charges") is False and stored.get("charges") is None:
        stored["charges"] = False  # That is what the default has meant for this run.
    options = resumed_options(given, stored, TRAINING_GROUPS, files.checkpoint)
    logger.info("Resuming from step %d of %s.", resumed.snapshot.history[-1].step, files.checkpoint)
    return without_none(stored) | options
