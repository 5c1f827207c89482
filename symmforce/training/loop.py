"""The training loop: runs of steps, each of which ends in a validation and a snapshot."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import monotonic

import numpy as np
import torch
from torch import Tensor

from symmforce.backends.weights import is_local
from symmforce.errors import InputError
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.metrics import error_sums, tabulate
from symmforce.labels import LABELS, labels_for
from symmforce.model.outputs import Outputs
from symmforce.potential import Potential
from symmforce.storage.outcome import IMPROVEMENT, Outcome
from symmforce.training.checkpoint import Checkpoint, LossLimits, Snapshot
from symmforce.training.dataset import Dataset, validation_set
from symmforce.training.examples import Example, ExampleSet
from symmforce.training.history import Record, TrainingProgress
from symmforce.training.plan import DEFAULT_SCHEDULE, Plan
from symmforce.training.schedule import Schedule
from symmforce.training.trainer import Trainer

logger = logging.getLogger(__name__)

# Validations come after whole epochs, and ever more rarely as a run goes on, so that they cost little.
VALIDATIONS = 100  # A short run has up to this many, and a long one this many in each factor e of its steps.
USUAL_VALIDATION_STEPS = 150
MAX_VALIDATION_STEPS = 1000
# A later model has been trained more finely, and a small validation set is noisy. So it counts as the best
# unless its loss is more than this many times the lowest.
NEAR_TIE = 1.1

# A run has diverged when a loss is this many times what it was at the start.
STEP_DIVERGENCE = 20  # for a step, against the worst single frame
VALIDATION_DIVERGENCE = 5
FAILED_FIT = 2  # for the last validation of a run that never improved
NEGLIGIBLE_LOSS = 0.01  # A start may be exact, as for isolated atoms, and any step then makes it worse.
RATE_AFTER_ROLLBACK = 0.5  # Each rollback multiplies the learning rate by this.

# An open-ended run has converged when doubling its time leaves more than this share of the validation loss.
CONVERGED = 0.95

CHECKPOINT_SECONDS = 2.0  # at least, between checkpoints
CHECKPOINT_SHARE = 0.02  # at most, of the time, that is spent on writing them


class Loop:
    """It drives a `Trainer` to the end of its schedule. `snapshot` is complete at every moment."""

    def __init__(
        self, model: Potential, dataset: Dataset, plan: Plan, validations: int = VALIDATIONS
    ) -> None:
        self.model = model
        self.plan = plan
        self.parent_uncertainty = model.uncertainty  # of the model that is being fine-tuned, if any
        self.trainer = trainer_for(model, dataset, plan)
        self.schedule = Schedule(plan.fit, dataset.statistics, plan.is_fine_tuning, plan.penalty)
        self.step = 0
        self.rollbacks = 0
        self.seconds = 0.0
        self.learning_rate = 0.0
        self._dataset = dataset
        self._validations = validations
        self._validation = validation_set(dataset)
        self._checkpoint_due = 0.0
        if plan.resumed:
            self.snapshot = plan.resumed.snapshot
            last = self.snapshot.history[-1]
            self.step = round(last.epoch * self.trainer.steps_per_epoch)  # More processes take fewer steps.
            self.rollbacks = last.rollbacks
            self.seconds = last.seconds
        else:
            self.snapshot = self._first_snapshot()
        self._restore_snapshot()

    @property
    def epoch(self) -> float:
        return self.step / self.trainer.steps_per_epoch

    @property
    def fraction_done(self) -> float:
        """Of the epochs or of the time, whichever runs out first."""
        options = self.plan.fit
        return min(
            1.0, max(self.epoch / (options.epochs or math.inf), self.seconds / (options.time or math.inf))
        )

    def fit(self, progress: Callable[[TrainingProgress], None] | None) -> None:
        """Train to the end of the schedule, and keep the checkpoint up to date."""

        def report() -> None:
            if progress:
                progress(TrainingProgress(self.fraction_done, self.seconds, self.snapshot.history[-1]))

        self.save_checkpoint()
        self.trainer.compute_gradient(self.step, 0)  # The kernels compile here, off the clock.
        self.trainer.deferred_losses()
        origin = monotonic() - self.seconds
        while self.fraction_done < 1:
            losses = []
            stop = self.step + self._steps_to_next_validation()
            while self.step < stop and self.fraction_done < 1:
                if (loss := self._take_step()) is not None:
                    losses.append(loss)
                self.step += 1
                # All processes go by one clock, so that they end on the same step.
                self.seconds = self.plan.processes.number_from_main(monotonic() - origin)
                report()
            self._take_snapshot(losses or self._deferred_losses())
            report()
            if monotonic() >= self._checkpoint_due:
                self.save_checkpoint()
        self.save_checkpoint()

    @property
    def is_in_later_leg(self) -> bool:
        """Whether the run is open-ended, and has finished a model before."""
        return self.plan.is_open_ended and self.plan.fit.time != DEFAULT_SCHEDULE["time"]

    def has_converged(self) -> bool:
        """At the end of a leg of an open-ended run."""
        options, history = self.plan.fit, self.snapshot.history
        assert options.epochs and options.time
        if self.epoch >= options.epochs:
            return True
        leg_before = next(record for record in history if record.seconds >= options.time / 2)
        return self.is_in_later_leg and history[-1].valid_loss > CONVERGED * leg_before.valid_loss

    def double_time(self) -> None:
        """Begin the next leg, from the weights as they were before the model was finished."""
        assert self.plan.fit.time
        self.model.uncertainty = self.parent_uncertainty
        self._restore_snapshot()
        self.plan = replace(self.plan, fit=replace(self.plan.fit, time=2 * self.plan.fit.time))
        self.model.metadata = {"options": self.plan.options()}

    def save_checkpoint(self, finished: bool = False) -> None:
        started = monotonic()
        if self.plan.files:
            digest, rehearsed = self._dataset.digest, self._dataset.rehearsed
            self.plan.files.save(Checkpoint(self.model, digest, rehearsed, self.snapshot, finished))
        now = monotonic()
        self._checkpoint_due = now + max(CHECKPOINT_SECONDS, (now - started) / CHECKPOINT_SHARE)

    def restore_best_model(self, dataset: Dataset) -> Outcome:
        """Put the best weights into the model, unless the latest ones are the best, and judge them."""
        validation = validation_set(dataset)
        first, last = self.snapshot.history[0], self.snapshot.history[-1]
        lowest = min(self.snapshot.history, key=lambda record: record.valid_loss)
        # The loss of one shard does not compare with the history.
        latest = self._validate(validation) if validation.is_whole else None
        if latest and self._is_best(latest):
            kept = latest
        else:
            kept = lowest
            self.model.load_state_dict(self.snapshot.best)
            if self.plan.files:
                logger.info(
                    "The validation loss was lowest at epoch %.0f, so an earlier model is kept.", kept.epoch
                )
        if kept.valid_loss < IMPROVEMENT * first.valid_loss or self.plan.starts_from_baseline:
            return "improved"
        if self.rollbacks or last.valid_loss > FAILED_FIT * max(first.valid_loss, NEGLIGIBLE_LOSS):
            return "diverged"
        # A parent may be as good as it can get on the validation frames, and yet learn from the others.
        return "improved" if self.plan.is_fine_tuning and kept is latest and self.step else "unimproved"

    def _take_step(self) -> float | None:
        """The step's loss, or None if it is deferred, or if it diverged and the run was rolled back."""
        loss = self.trainer.compute_gradient(self.step, self.fraction_done)
        if loss is not None and not loss <= self.snapshot.limits.step:
            self._roll_back(loss)
            return None
        latest = self.snapshot.history[-1]
        rate = self.schedule.learning_rate(self.updates, self.fraction_done, latest)
        self.learning_rate = rate * RATE_AFTER_ROLLBACK**self.rollbacks
        self.trainer.update(self.updates, self.learning_rate, latest.penalty)
        self.updates += 1
        return loss

    def _deferred_losses(self) -> list[float]:
        """Return their mean. If one of those steps has diverged, the run is rolled back only now."""
        mean, highest = self.trainer.deferred_losses() or (None, 0.0)
        if not highest <= self.snapshot.limits.step:
            self._roll_back(highest)
            return []
        return [] if mean is None else [mean]

    def _steps_to_next_validation(self) -> int:
        per_epoch = self.trainer.steps_per_epoch
        steps = per_epoch * (self.plan.fit.epochs or math.inf)
        wanted = max(min(steps / self._validations, USUAL_VALIDATION_STEPS), self.step // self._validations)
        return min(per_epoch * math.ceil(wanted / per_epoch), MAX_VALIDATION_STEPS)

    def _first_snapshot(self) -> Snapshot:
        evaluator = Evaluator(self.model, self.plan.compute)
        worst = np.max(self.trainer.examples.map_outputs(evaluator, self.trainer.loss.of_frame))
        record = self._validate(self._validation)
        limits = LossLimits(
            STEP_DIVERGENCE * math.sqrt(worst) + 1, VALIDATION_DIVERGENCE * record.valid_loss + 1
        )
        if not all(map(math.isfinite, limits)):
            raise InputError("the labels or the weights of the loss are too large to compute with")
        return Snapshot(_copy(self.trainer.state()), _copy(self.model.state_dict()), 0, limits, (record,))

    def _take_snapshot(self, losses: Sequence[float]) -> None:
        last = self.snapshot
        record = self._validate(self._validation, losses)
        if not record.valid_loss <= last.limits.validation:
            self._roll_back(record.valid_loss)
            record = self._validate(self._validation, losses)
        best = _copy(self.model.state_dict()) if self._is_best(record) else last.best
        self.snapshot = Snapshot(
            _copy(self.trainer.state()), best, self.updates, last.limits, (*last.history, record)
        )

    def _lowest_loss(self) -> float:
        return min(record.valid_loss for record in self.snapshot.history)

    def _is_best(self, record: Record) -> bool:
        return record.valid_loss <= NEAR_TIE * self._lowest_loss()

    def _roll_back(self, loss: float) -> None:
        self.rollbacks += 1
        message = (
            "Training diverged at step %d (loss %.3g). Rolled back to step %d, with a smaller learning rate."
        )
        logger.warning(message, self.step, loss, self.snapshot.history[-1].step)
        self._restore_snapshot()

    def _restore_snapshot(self) -> None:
        live, stored = self.trainer.state(), self.snapshot.tensors
        if {name: live[name].shape for name in live} != {name: stored[name].shape for name in stored}:
            raise InputError("the checkpoint is damaged: its tensors do not fit its model")
        with torch.no_grad():
            for name, tensor in live.items():
                tensor.copy_(stored[name])
        self.updates = self.snapshot.updates

    def _validate(self, examples: ExampleSet, losses: Sequence[float] = ()) -> Record:
        """The record of this moment, after steps with the given losses."""

        def measure(example: Example, outputs: Outputs) -> tuple:
            parts = self.trainer.loss.by_label(example, outputs)
            mechanical = sum(part for label, part in parts.items() if not label.needs_charges)
            return (sum(parts.values()), mechanical), error_sums(example.frame, outputs)

        with np.errstate(all="ignore"):  # A diverged model overflows.
            rows = examples.map_outputs(Evaluator(self.model, self.plan.compute), measure)
            squared_losses, sums = zip(*rows, strict=True)
            # The mean of the roots is taken, so that one hard frame does not decide which model is kept.
            loss, mechanical_loss = np.sqrt(squared_losses).mean(0).tolist()
            table = tabulate(sums)
        train_loss = float(np.mean(losses)) if losses else None
        # The misfit of dipoles and Born charges is no noise in the energy, so the penalty does not follow it.
        share = mechanical_loss / loss if loss else 1.0
        noise = share * (train_loss or loss)
        penalty = self.schedule.penalty(noise, mechanical_loss, self.epoch, self.fraction_done)
        return Record(
            epoch=self.epoch,
            step=self.step,
            seconds=self.seconds,
            learning_rate=self.learning_rate,
            penalty=penalty,
            rollbacks=self.rollbacks,
            train_loss=train_loss,
            valid_loss=loss,
            **{f"{name}_rmse": table[name]["rmse"] for name in LABELS if name in table},
        )


def trainer_for(model: Potential, dataset: Dataset, plan: Plan) -> Trainer:
    if plan.compute.backend == "triton" and is_local(model):
        from symmforce.training.gpu_trainer import FUSED_LABELS, GpuTrainer  # It brings Triton.

        if FUSED_LABELS.issuperset(labels_for(charges=False)):
            return GpuTrainer(model, dataset, plan)
    return Trainer(model, dataset, plan)


def _copy(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}
