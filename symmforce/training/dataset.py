"""Loading the data of a run: reading it, splitting it, and finding its neighbours once."""

import hashlib
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from ase.stress import voigt_6_to_full_3x3_stress

from symmforce.backends.select import get_backend
from symmforce.data.batch import Neighborhoods
from symmforce.data.checks.bad_frames import bad_frames_warning, find_bad_frames
from symmforce.data.checks.unused import has_labels_of_charges, refuse_mixed_states, unused_labels
from symmforce.data.cutoff import choose_cutoff
from symmforce.data.electrons import check_electrostatics, state_of
from symmforce.data.frame import Frame, is_from_md
from symmforce.data.reading import Source, describe_keys, load_frames
from symmforce.errors import DataWarning, InputError
from symmforce.labels import BORN_CHARGES, STRESS, labels_for
from symmforce.model.architecture import Architecture, choose_architecture, widen_architecture
from symmforce.model.definition import checked_shapes
from symmforce.threads import torch_threads
from symmforce.training.charges import without_undefined_dipoles
from symmforce.training.examples import ExampleSet
from symmforce.training.plan import Plan
from symmforce.training.rehearsal import StoredStructure, structures_to_rehearse
from symmforce.training.split import CrossSplit, Split, split
from symmforce.training.statistics import Statistics

logger = logging.getLogger(__name__)

HEAD_START_ATOMS = 1000  # The model's sizes are guessed from the elements of these first atoms.
# A set's frames and its edges each stay in memory up to these sizes, in all processes together.
FRAME_BYTES = 1e8
EDGE_BYTES = 3e8
MAX_VALIDATION_ATOMS = 50_000  # More would take longer than the steps between. The final errors use all.
STAND_IN_FRAMES = 50  # training frames that serve for validation if none is held out


@dataclass(frozen=True)
class Dataset:
    training: ExampleSet
    validation: ExampleSet  # It may be empty.
    statistics: Statistics  # of the training set
    numbers: list[int]  # the atomic numbers of the model that the neighbour lists were made for,
    sizes: Architecture  # and its sizes
    digest: str  # `fingerprint`
    rehearsed: list[StoredStructure]  # structures with the elements that a fine-tuning's frames lack
    cross_split: CrossSplit | None = None  # if the validation set tells too little

    def named_sets(self) -> dict[str, ExampleSet]:
        sets = {"train": self.training, "valid": self.validation}
        return {name: examples for name, examples in sets.items() if examples.size}

    def shard_alone(self) -> "Dataset":
        return replace(self, training=self.training.shard_alone(), validation=self.validation.shard_alone())


def load_dataset(data: Source, valid: Source, plan: Plan) -> Dataset:
    """Every process reads all frames, and keeps only its shard."""
    processes = plan.processes
    training = processes.run_on_each(lambda: _read(data, plan, _HeadStart(plan)))
    validation = processes.run_on_each(lambda: _read(valid, plan) if valid else [])
    digest = fingerprint(training, validation, with_states=plan.has_charges)
    if len(set(processes.gather(digest))) > 1:
        raise InputError("the processes have read different data; every node needs the same files")
    if plan.resumed and digest != plan.resumed.digest:
        checkpoint = plan.files.checkpoint if plan.files else "the checkpoint"
        raise InputError(
            f"{checkpoint}: was trained on other data; give the same, or start anew with --overwrite"
        )
    training, validation = processes.run_on_each(lambda: _screen(training, validation, plan))
    return dataset_of(training, validation, plan, digest)


def dataset_of(training: list[Frame], validation: list[Frame], plan: Plan, digest: str = "") -> Dataset:
    """Without validation frames, some of the training frames are held out."""
    numbers, sizes = _elements_and_sizes(training, plan)
    frames, cross_split = (
        (Split(training, validation), None) if validation else split(training, plan.fit, sizes.cutoff)
    )
    examples, held_out = (examples_of(part, numbers, sizes, plan) for part in frames)
    statistics = Statistics.of(examples, len(numbers))
    return Dataset(
        examples, held_out, statistics, numbers, sizes, digest, _rehearsed(examples, plan), cross_split
    )


def with_training_frames(dataset: Dataset, frames: Sequence[Frame], plan: Plan) -> Dataset:
    """The set with other frames to fit. It is still validated on its own."""
    examples = examples_of(frames, dataset.numbers, dataset.sizes, plan)
    statistics = Statistics.of(examples, len(dataset.numbers))
    return replace(dataset, training=examples, statistics=statistics, validation=validation_set(dataset))


def validation_set(dataset: Dataset) -> ExampleSet:
    """What a fit is validated on while it runs."""
    if dataset.validation.size:
        return dataset.validation.thinned(MAX_VALIDATION_ATOMS)
    return dataset.training.every(math.ceil(dataset.training.size / STAND_IN_FRAMES))


def examples_of(frames: Sequence[Frame], numbers: list[int], sizes: Architecture, plan: Plan) -> ExampleSet:
    """The frames with their neighbour lists, for a model of these atomic numbers and sizes."""

    def search(frame: Frame) -> Neighborhoods:
        if sizes.charges:
            check_electrostatics(frame.atoms, frame.location)
        found = Neighborhoods.around(frame.atoms, numbers, sizes.cutoff, plan.compute, frame.location)
        return replace(found, wants_born_charges=BORN_CHARGES.name in frame.keys)

    return ExampleSet.distribute(frames, search, plan.processes, EDGE_BYTES / plan.processes.count)


class _HeadStart:
    """It watches the first frames, and then has the kernels compiled while the rest are read."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._numbers: list[int] = []

    def __call__(self, frame: Frame) -> None:
        if len(self._numbers) >= HEAD_START_ATOMS:
            return
        self._numbers += frame.atoms.numbers.tolist()
        if len(self._numbers) >= HEAD_START_ATOMS:
            plan = self._plan
            compute = plan.compute.on_cpu() if plan.compute.is_auto else plan.compute
            earlier = plan.resumed.model if plan.resumed else plan.parent
            numbers = sorted(set(self._numbers))
            sizes = earlier.sizes if earlier else choose_architecture(plan.model, len(numbers), cutoff=1.0)
            sizes = replace(sizes, charges=plan.has_charges)
            checked_shapes(sizes, numbers, "the options")
            get_backend(compute.backend, compute.device).prepare(sizes, compute)


def _rehearsed(examples: ExampleSet, plan: Plan) -> list[StoredStructure]:
    if plan.resumed:
        return plan.resumed.rehearsed
    if not plan.parent:
        return []
    with torch_threads(plan.compute.torch_threads):
        structures = structures_to_rehearse(plan.parent, examples, plan.compute)
    return plan.processes.gather(structures)[0]  # Unlike machines would make up different ones.


def _read(source: Source, plan: Plan, watch: Callable[[Frame], None] = lambda frame: None) -> list[Frame]:
    """The frames that have a label with any weight in the loss."""
    labels = labels_for(plan.has_charges)
    max_bytes = FRAME_BYTES / plan.processes.count
    frames = load_frames(
        source, plan.reading, max_bytes, watch, plan.has_charges, refuses_wrong_units=not plan.resumed
    )
    frames = without_undefined_dipoles(frames)
    for line in describe_keys(frames):
        logger.info("%s", line)
    for file in dict.fromkeys(frame.file for frame in frames if is_from_md(frame.atoms, frame.energy)):
        message = (
            f"{file}: has frames from `symmforce md` or `relax`, whose energies and forces are a model's own"
        )
        warnings.warn(message, DataWarning, stacklevel=2)
    kept = [
        frame for frame in frames if any(frame.weight_of(name) * plan.fit.weight_of(name) for name in labels)
    ]
    if not kept:
        files = ", ".join(dict.fromkeys(frame.file for frame in frames))
        raise InputError(f"{files}: no frame has an {' or '.join(labels)} with a weight above 0")
    if left_out := len(frames) - len(kept):
        logger.info("%d of %d frames have no label or no weight, and are left out.", left_out, len(frames))
    return kept


def _screen(training: list[Frame], validation: list[Frame], plan: Plan) -> tuple[list[Frame], list[Frame]]:
    """Warn of what cannot be learned, leave the bad frames out, and hold out those marked for testing."""
    frames = training + validation
    if plan.model.charges is None:
        refuse_mixed_states(frames)
    if bad := find_bad_frames(frames):
        warnings.warn(bad_frames_warning(frames, bad, plan.fit.keep_bad_frames), DataWarning, stacklevel=2)
    if unused := unused_labels(frames, plan.fit):
        logger.info("Labels that the fit does not use: %s.", ", ".join(unused))
    if not plan.has_charges and has_labels_of_charges(frames):
        logger.info("With --charges, dipoles and Born charges are fitted too.")
    if not plan.fit.keep_bad_frames:
        left_out = {frames[index] for index in bad}
        training = [frame for frame in training if frame not in left_out]
        validation = [frame for frame in validation if frame not in left_out]
    if not training:
        raise InputError(
            f"{frames[0].file}: every frame is bad; --keep-bad-frames trains on them all the same"
        )
    # n2p2's `begin set=test` marks a frame that must not be trained on.
    marked = {frame for frame in training if str(frame.atoms.info.get("set")).lower() == "test"}
    if 0 < len(marked) < len(training):
        logger.info("%d frames are marked set=test, and are used for validation.", len(marked))
        validation = validation + [frame for frame in training if frame in marked]
        training = [frame for frame in training if frame not in marked]
    return training, validation


def _elements_and_sizes(frames: list[Frame], plan: Plan) -> tuple[list[int], Architecture]:
    numbers = sorted({number for frame in frames for number in frame.composition})
    if earlier := plan.resumed.model if plan.resumed else plan.parent:
        numbers = sorted({*numbers, *earlier.numbers})
        sizes = widen_architecture(earlier.sizes, len(earlier.numbers), len(numbers))
        sizes = replace(sizes, charges=plan.has_charges)
    else:
        cutoff = plan.model.cutoff or choose_cutoff(frames, plan.model.preset)
        sizes = choose_architecture(plan.model, len(numbers), cutoff)
    checked_shapes(sizes, numbers, "the options")
    return numbers, sizes


def fingerprint(*sets: Sequence[Frame], with_states: bool = False) -> str:
    """A digest of everything in the data that training depends on. File names are no part of it.

    Checkpoints hold it, so the same data must give the same digest in every release.
    """
    digest = hashlib.sha256()
    for frames in sets:
        digest.update(b"set")
        for frame in frames:
            atoms = frame.atoms
            stress = (
                voigt_6_to_full_3x3_stress(frame.labels[STRESS.name]) if STRESS.name in frame.labels else None
            )
            weights = [frame.weight_of(name) for name in ("energy", "forces", "stress")]
            parts = [atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc]
            parts += [frame.energy, frame.forces, stress, weights]
            for name in sorted(frame.labels.keys() - {"energy", "forces", "stress"}):
                parts += [frame.labels[name], frame.weight_of(name)]
            if with_states:
                parts.append(state_of(atoms))
            for part in parts:
                digest.update(np.asarray(part, float).tobytes())
    return digest.hexdigest()
