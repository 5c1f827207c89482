"""What a run is asked to do: its arguments, its config file and its checkpoint, merged and checked."""

import logging
import zlib
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields
from functools import partial
from typing import Any

from ase import Atoms

from symmforce.compute import Compute
from symmforce.data.reading import Source, listed
from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.options import (
    TRAINING_GROUPS,
    DataOptions,
    FitOptions,
    ModelOptions,
    OutputOptions,
    choose,
    read_config,
    refuse_unknown,
)
from symmforce.potential import Potential, as_potential
from symmforce.training.checkpoint import Checkpoint
from symmforce.training.processes import Processes
from symmforce.training.run_files import RunFiles

logger = logging.getLogger(__name__)

FINE_TUNING_LEARNING_RATE = 0.003  # Longer steps would undo what the parent knows.
# With no budget given, this is the first leg of a run that goes on until it has converged.
DEFAULT_SCHEDULE = {"epochs": 1000, "time": 240.0}


@dataclass(frozen=True)
class Plan:
    training: list[FilePath | Atoms]
    validation: list[FilePath | Atoms]
    reading: DataOptions
    model: ModelOptions
    fit: FitOptions
    compute: Compute
    processes: Processes
    files: RunFiles | None  # Only the main process has them.
    has_report: bool  # Every process helps with it.
    resumed: Checkpoint | None
    parent: Potential | None  # the model to fine-tune, unless the run is resumed
    is_open_ended: bool  # It has no budget, and an output for the models that it finishes on the way.
    is_fine_tuning: bool
    parent_digest: int | None  # It is unknown for a checkpoint of format version 2 or older.
    parent_states: list[list[float]]  # the charges and multiplicities that the parent was trained on
    parent_has_charges: bool  # Their sign is then settled.

    def options(self) -> dict[str, Any]:
        """All options but the hardware, as a model's metadata keeps them."""
        options = asdict(self.reading) | asdict(self.model) | asdict(self.fit)
        options["dtype"] = self.compute.numpy_dtype
        if self.is_open_ended:
            options["open_ended"] = True
        if self.is_fine_tuning:
            options |= {"fine_tuning": True, "parent_digest": self.parent_digest}
            options |= {"parent_states": self.parent_states, "parent_has_charges": self.parent_has_charges}
        return options


def make_plan(
    data: Source,
    valid: Source | None,
    output: FilePath | None,
    config: FilePath | None,
    init: Potential | FilePath | None,
    resume: bool,
    overwrite: bool,
    options: dict[str, Any],
    locks: ExitStack,
) -> Plan:
    """Whatever can be refused without reading the data is refused here.

    Arguments win over the config file. The outputs stay locked until `locks` is closed.
    """
    refuse_unknown(options, TRAINING_GROUPS)
    processes = Processes.join()
    given = processes.run_on_main(lambda: read_config(config) if config else {})
    given |= _without_none(options | {"valid": valid, "output": output, "init": init})
    training, validation = listed(data), listed(given.get("valid", []))

    files = RunFiles(given["output"], choose(OutputOptions, given).report) if given.get("output") else None
    if resume and not files:
        raise InputError("resume needs the output of the run to go on with")
    inputs = [*training, *validation, config, given.get("init")]
    resumed = None
    if files:
        resumed = processes.run_on_main(partial(files.prepare, inputs, resume, overwrite, locks))
    parent = processes.run_on_each(partial(as_potential, given["init"])) if "init" in given else None
    if files and resumed:
        _check_parent(parent, resumed, files)
        given = _options_to_resume(given, resumed, files)
    elif parent:
        given = _options_to_fine_tune(given, parent)
    if resume and not resumed:
        logger.info("There is no checkpoint yet, so the run starts from the beginning.")
    if not given.keys() & DEFAULT_SCHEDULE:
        given |= DEFAULT_SCHEDULE | {"open_ended": files is not None}

    plan = Plan(
        training=training,
        validation=validation,
        reading=choose(DataOptions, given),
        model=choose(ModelOptions, given),
        fit=choose(FitOptions, given),
        compute=processes.run_on_each(partial(processes.choose_compute, given)),
        processes=processes,
        files=files if processes.is_main else None,
        has_report=bool(files and files.report),
        resumed=resumed,
        parent=None if resumed else parent,
        is_open_ended=given.get("open_ended", False),
        is_fine_tuning=given.get("fine_tuning", False),
        parent_digest=given.get("parent_digest"),
        parent_states=given.get("parent_states", []),
        parent_has_charges=given.get("parent_has_charges", False),
    )
    if plan.fit.dimer_prior and not plan.model.zbl:
        raise InputError("dimer_prior trains the hand-over to the ZBL repulsion, so it needs zbl")
    if not plan.model.charges:
        plan.reading.refuse_keys_of_charges()
        if plan.fit.dielectric_constant:
            raise InputError("dielectric_constant is for a model with charges, which --charges gives")
    return plan


def _options_to_fine_tune(given: dict[str, Any], parent: Potential) -> dict[str, Any]:
    fixed = asdict(parent.sizes) | {"preset": parent.metadata.get("options", {}).get("preset", "balanced")}
    if not parent.charges:  # This stage alone may be added.
        del fixed["charges"]
    for name in sorted(fixed.keys() & given.keys()):
        if given[name] != fixed[name]:
            raise InputError(f"the model to go on from has {name} = {fixed[name]!r}, which cannot be changed")
    origin = {"fine_tuning": True, "parent_digest": _digest(parent)}
    origin |= {"parent_states": parent.metadata.get("states", []), "parent_has_charges": bool(parent.charges)}
    return {"learning_rate": FINE_TUNING_LEARNING_RATE} | given | fixed | origin


def _digest(model: Potential) -> int:
    """Of its weights, whatever their device and precision."""
    weights = [parameter.detach().float().cpu().numpy().tobytes() for parameter in model.parameters()]
    return zlib.crc32(b"".join(weights))


def _check_parent(parent: Potential | None, resumed: Checkpoint, files: RunFiles) -> None:
    """A fine-tuning can go on without its parent, but not with another."""
    stored = resumed.model.metadata["options"]
    if parent and "fine_tuning" not in stored:
        raise InputError(f"{files.checkpoint}: is no fine-tuning; give --init another output")
    if parent and stored.get("parent_digest") not in (None, _digest(parent)):
        advice = "give that one or none, or start anew with --overwrite"
        raise InputError(f"{files.checkpoint}: is the fine-tuning of another model; {advice}")


def _options_to_resume(given: dict[str, Any], resumed: Checkpoint, files: RunFiles) -> dict[str, Any]:
    """The checkpoint's options. The run's length and the hardware may change; the data has its own check."""
    stored = dict(resumed.model.metadata["options"])
    if given.keys() & DEFAULT_SCHEDULE:
        stored |= dict.fromkeys([*DEFAULT_SCHEDULE, "open_ended"])
    may_change = {*DEFAULT_SCHEDULE, *(entry.name for entry in fields(DataOptions))}
    for name in sorted(stored.keys() & given.keys() - may_change):
        if given[name] != stored[name]:
            was = f"the default {name}" if stored[name] is None else f"{name} = {stored[name]!r}"
            raise InputError(
                f"{files.checkpoint}: was trained with {was}, and cannot go on with {given[name]!r}"
            )
    logger.info("Resuming from step %d of %s.", resumed.snapshot.history[-1].step, files.checkpoint)
    return _without_none(stored) | given


def _without_none(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
