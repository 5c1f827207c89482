"""The files that a run writes, and which of them it may replace."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.potential import Potential
from symmforce.runs.outputs import claim
from symmforce.training.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from symmforce.training.history import write_history


class RunFiles:
    """The model, and beside it the checkpoint, the history, and perhaps the report and borrowed frames."""

    def __init__(self, output: FilePath, report: bool, borrows: bool = False) -> None:
        self.model = Path(output)
        stem = self.model.name.removesuffix(".safetensors")
        self.checkpoint = self.model.parent / f"{stem}.checkpoint"
        self.history = self.model.parent / f"{stem}.history.csv"
        self._page = self.model.parent / f"{stem}.report.html"
        self.report = self._page if report else None
        self.borrowed, self._borrows = self.model.parent / f"{stem}.borrowed.xyz", borrows
        self._replaces_a_run = False

    def prepare(
        self, inputs: Iterable[object], resume: bool, overwrite: bool, locks: ExitStack
    ) -> Checkpoint | None:
        """Lock the outputs, refuse any that must not be written, and return the checkpoint to resume."""
        outputs = (
            self.model,
            self.checkpoint,
            self.history,
            self.report,
            self.borrowed if self._borrows else None,
        )
        if self.checkpoint.is_file() and not (self.model.exists() or resume or overwrite):
            if not read_checkpoint(self.checkpoint).finished:
                raise InputError(
                    f"{self.checkpoint}: is an unfinished run; go on with --resume, or give --overwrite"
                )
            overwrite = True  # The user has taken the model away, and these are only its leftovers.
        # A run with a baseline has made calls before its first checkpoint.
        has_only_calls = self._borrows and not self.model.exists()
        resumes_from = [self.checkpoint, self.borrowed] if has_only_calls else [self.checkpoint]
        is_resumed = locks.enter_context(claim(outputs, inputs, overwrite, resume, resumes_from))
        if overwrite and not is_resumed and self._borrows:
            self.checkpoint.unlink(missing_ok=True)  # It must not be resumed with this run's borrowed frames.
        self._replaces_a_run = is_resumed or overwrite
        return read_checkpoint(self.checkpoint) if is_resumed and self.checkpoint.exists() else None

    def save_model(self, model: Potential) -> None:
        model.save(self.model)
        if self._replaces_a_run and self._page.is_file():
            self._page.unlink()  # It describes the model that was here before.

    def save(self, checkpoint: Checkpoint) -> None:
        write_checkpoint(self.checkpoint, checkpoint)
        write_history(self.history, checkpoint.snapshot.history)
