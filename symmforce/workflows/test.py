"""Measuring a model's errors on labelled frames."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from symmforce.compute import Compute
from symmforce.data.frame import Frame
from symmforce.data.reading import Source, listed, load_frames
from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.inference.evaluator import evaluate_frames
from symmforce.inference.metrics import ErrorTable, errors
from symmforce.labels import BORN_CHARGES, labels_for
from symmforce.options.declaring import choose
from symmforce.options.reading import DataOptions
from symmforce.potential import load
from symmforce.runs.outputs import claim


def score(
    model: FilePath, data: Source, report: FilePath | None = None, overwrite: bool = False, **options: Any
) -> tuple[list[Frame], ErrorTable]:
    """The labelled frames, and the model's errors on them. `report` is an HTML file to write."""
    potential = load(model)
    compute = Compute.choose(**options)
    sources = listed(data)
    reading = choose(DataOptions, options)
    if options.get("free_energy") is None:  # The model is tested on the energy that it was fitted to.
        reading = replace(reading, free_energy=potential.metadata.get("options", {}).get("free_energy", True))
    if not potential.charges:
        reading.refuse_keys_of_charges()
    with claim([report], [model, *sources], overwrite):
        frames = load_frames(sources, reading, charges=potential.sizes.charges, refuses_wrong_units=True)
        if not any(frame.labels for frame in frames):
            raise InputError(
                f"{frames[0].file}: has no {' or '.join(labels_for(potential.sizes.charges))} to test against"
            )
        potential.check_states((frame.location, frame.atoms) for frame in frames)
        outputs = evaluate_frames(potential, compute, frames, lambda frame: BORN_CHARGES.name in frame.labels)
        evaluated = list(zip(frames, outputs, strict=True))
        if report:
            from symmforce.report.page import write_report  # It brings matplotlib, which is slow to import.

            write_report(report, Path(model).name, potential, {"test": evaluated}, compute)
    return frames, errors(evaluated)
