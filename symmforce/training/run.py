"""`train`: from data and options to a finished model, and its files."""

import logging
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from time import monotonic
from typing import Any

import numpy as np
import torch
from ase import Atoms

from symmforce.data.cutoff import choose_cutoff
from symmforce.data.frames import Frame, Source, describe_keys, load_frames
from symmforce.errors import DataWarning, InputError
from symmforce.files import FilePath
from symmforce.nn.architecture import choose_architecture
from symmforce.nn.evaluator import Evaluator, Result
from symmforce.nn.potential import Potential, outline
from symmforce.ops.backends import Compute
from symmforce.options import (
    TRAINING_GROUPS,
    DataOptions,
    FitOptions,
    ModelOptions,
    choose,
    read_config,
    refuse_unknown,
)
from symmforce.threads import torch_threads
from symmforce.training.checkpoint import Checkpoint, RunFiles
from symmforce.training.close_range import raise_walls
from symmforce.training.conventions import convention_doubts
from symmforce.training.dataset import Example, fingerprint, split, usable
from symmforce.training.history import Progress
from symmforce.training.loop import Loop
from symmforce.training.metrics import errors
from symmforce.training.offsets import refit_offsets
from symmforce.training.start import start_model
from symmforce.training.trainer import Trainer

logger = logging.getLogger(__name__)

DEFAULT_SCHEDULE = {"epochs": 1000, "time": 240.0}
CHECKPOINT_SECONDS = 2.0  # at least this long between checkpoints, and 50 times what one takes to write


def train(
    data: Source,
    valid: Source | None = None,
    *,
    output: FilePath | None = None,
    config: FilePath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Potential:
    """Fit a potential to files or `ase.Atoms`. The options are the flags of `symmforce train`, with _ for -.

    Without `valid`, a seeded share of the frames is held out. With `output`, the model is written there, with
    a checkpoint and a history beside it, also when a KeyboardInterrupt ends the run.
    """
    refuse_unknown(options, TRAINING_GROUPS)
    given = (read_config(config) if config else {}) | {
        name: x for name, x in options.items() if x is not None
    }
    sources = [_listed(source) for source in (data, given.get("valid", []) if valid is None else valid)]
    files = RunFiles(output) if (output := output or given.get("output")) else None
    if resume and not files:
        raise InputError("resume needs the output of the run to go on with")
    inputs = [item for item in (*sources[0], *sources[1], config) if isinstance(item, str | os.PathLike)]
    resumed = files.claim(inputs, resume, overwrite) if files else None
    if files and resumed:
        given = _options_to_resume(given, resumed, files)
    elif resume:
        logger.info("There is no checkpoint yet, so the run starts from the beginning.")
    if not given.keys() & DEFAULT_SCHEDULE:
        given |= DEFAULT_SCHEDULE
    reading, wanted, fit = choose(DataOptions, given), choose(ModelOptions, given), choose(FitOptions, given)
    compute = Compute.choose(**given)

    frames, held_out = (_load(source, reading, fit) for source in sources)
    if not frames:
        raise InputError("no frames were given")
    digest = fingerprint(frames, held_out)
    if files and resumed and digest != resumed.data:
        raise InputError(
            f"{files.checkpoint}: was trained on other data; give the same, or start anew with --overwrite"
        )
    numbers = np.unique(np.concatenate([frame.atoms.numbers for frame in frames])).tolist()
    sizes = choose_architecture(wanted, len(numbers), wanted.cutoff or choose_cutoff(frames))
    outline(sizes, numbers, "the options")
    if not held_out:
        frames, held_out = split(frames, fit.valid_fraction, fit.seed, sizes.cutoff)
    examples, checks = (
        [Example.of(frame, numbers, sizes.cutoff, compute) for frame in part] for part in (frames, held_out)
    )

    with torch_threads(compute.torch_threads), torch.enable_grad():
        if resumed:
            model = resumed.model.to(compute.device, compute.dtype)
        else:
            model = start_model(sizes, numbers, examples, compute, fit.seed)
            refit_offsets(model, examples, _predict(model, examples, compute))
        model.metadata = {
            "options": asdict(reading) | asdict(wanted) | asdict(fit) | {"dtype": compute.numpy_dtype}
        }
        logger.info(
            "Training on %d frames and validating on %d: %s, preset %s, cutoff %g Å, %s kernels on %s.",
            *(len(examples), len(checks), " ".join(model.elements), wanted.preset, sizes.cutoff),
            *(compute.backend, compute.device),
        )
        loop = Loop(Trainer(model, examples, fit, compute), checks, resumed.snapshot if resumed else None)
        _fit(loop, checks, files, Checkpoint(model, digest, loop.snapshot), progress or (lambda _: None))
    return model


def _fit(
    loop: Loop,
    checks: Sequence[Example],
    files: RunFiles | None,
    run: Checkpoint,
    report: Callable[[Progress], None],
) -> None:
    def save(finished: bool = False) -> float:
        """Write the checkpoint, and return when the next is due."""
        started = monotonic()
        if files:
            files.save(replace(run, snapshot=loop.snapshot, finished=finished))
        return monotonic() + max(CHECKPOINT_SECONDS, 50 * (monotonic() - started))

    try:
        due = save()
        for _ in loop.rounds(report):
            if monotonic() >= due:
                due = save()
        save()
        doubts = _finish(loop, checks, files)
        save(finished=True)
    except KeyboardInterrupt:
        if files:
            save()
            _finish(loop, checks, files)
            logger.warning("Stopped. The best model so far is in %s; --resume goes on.", files.model)
        raise
    for doubt in doubts:
        warnings.warn(doubt, DataWarning, stacklevel=3)


def _finish(loop: Loop, checks: Sequence[Example], files: RunFiles | None) -> list[str]:
    """Complete and write the best model, and return what its errors say about the labels."""
    model, examples, compute = loop.trainer.model, loop.trainer.examples, loop.trainer.compute
    loop.load_best()
    refit_offsets(model, examples, _predict(model, examples, compute))
    if model.sizes.zbl:
        raise_walls(model, compute)
    frames, results = (
        [example.frame for example in (*examples, *checks)],
        _predict(model, [*examples, *checks], compute),
    )
    parts = {"train": slice(len(examples)), "valid": slice(len(examples), None)}
    model.metadata = model.metadata | {
        "errors": {name: errors(frames[part], results[part]) for name, part in parts.items() if frames[part]},
        "training": {"epochs": loop.step / loop.trainer.steps_per_epoch, "seconds": loop.seconds},
    }
    if files:
        model.save(files.model)
    return convention_doubts(frames, results)


def _predict(model: Potential, examples: Sequence[Example], compute: Compute) -> list[Result]:
    return list(Evaluator(model, compute)(example.neighborhoods for example in examples))


def _listed(source: Any) -> list:
    return (
        [source] if isinstance(source, str | os.PathLike | Atoms) or not np.iterable(source) else list(source)
    )


def _load(source: list, reading: DataOptions, fit: FitOptions) -> list[Frame]:
    if not source:
        return []
    frames = load_frames(source, reading)
    for line in describe_keys(frames):
        logger.info("%s", line)
    return usable(frames, fit)


def _options_to_resume(given: dict[str, Any], resumed: Checkpoint, files: RunFiles) -> dict[str, Any]:
    """The checkpoint's options. Only the length of the run and the hardware may change."""
    stored = {
        name: value for name, value in resumed.model.metadata.get("options", {}).items() if value is not None
    }
    if given.keys() & DEFAULT_SCHEDULE:
        stored = {name: value for name, value in stored.items() if name not in DEFAULT_SCHEDULE}
    fixed = resumed.model.metadata.get("options", {}).keys() - DEFAULT_SCHEDULE - asdict(DataOptions()).keys()
    for name in sorted(fixed & given.keys()):
        if given[name] != stored.get(name):
            was = f"{name} = {stored[name]!r}" if name in stored else f"the default {name}"
            raise InputError(
                f"{files.checkpoint}: was trained with {was}, and cannot go on with {given[name]!r}"
            )
    logger.info("Resuming from step %d of %s.", resumed.snapshot.history[-1].step, files.checkpoint)
    return stored | given
