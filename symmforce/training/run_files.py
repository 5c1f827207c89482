"""The files that a run writes, and which of them it may replace."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from symmforce.errors import InputError
from symmforce.files import FilePath, check_output, locked, refuse_inputs
from symmforce.potential import Potential
from symmforce.training.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from symmforce.training.history import write_history


class RunFiles:
    """The model, and beside it the checkpoint, the history and perhaps the report."""

    def __init__(self, output: FilePath, report: bool) -> None:
        self.model = Path(output)
        stem = self.model.name.removesuffix(".safetensors")
        self.checkpoint = self.model.parent / f"{stem}.checkpoint"
        self.history = self.model.parent / f"{stem}.history.csv"
        self._page = self.model.parent / f"{stem}.report.html"
        self.report = self._page if report else None
        self._replaces_a_run = False

    def prepare(
        self, inputs: Iterable[object], resume: bool, overwrite: bool, locks: ExitStack
    ) -> Checkpoint | None:
        """Lock the outputs, refuse any that must not be written, and return the checkpoint to resume."""
        records = [self.history, *filter(None, [self.report])]
        outputs = self.model, self.checkpoint, *records
        for path in outputs:
            check_output(path, overwrite=True)
        refuse_inputs(outputs, inputs)
        locks.enter_context(locked(self.model, self.checkpoint))
        resume = resume and self.checkpoint.exists()
        self._replaces_a_run = resume or overwrite
        if resume:
            return read_checkpoint(self.checkpoint)
        check_output(self.model, overwrite)
        if overwrite or not self.checkpoint.exists():
            for path in records:
                check_output(path, overwrite)
        elif not read_checkpoint(self.checkpoint).finished:
            raise InputError(
                f"{self.checkpoint}: is an unfinished run; go on with --resume, or give --overwrite"
            )
        return None

    def save_model(self, model: Potential) -> None:
        model.save(self.model)
        if self._replaces_a_run and self._page.is_file():
            self._page.unlink()  # It describes the model that was here before.

    def save(self, checkpoint: Checkpoint) -> None:
        write_checkpoint(self.checkpoint, checkpoint)
        write_history(self.history, checkpoint.snapshot.history)
