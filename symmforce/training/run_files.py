"""The files that a run writes, and which of them it may replace."""

from pathlib import Path

from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.potential import Potential
from symmforce.training.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from symmforce.training.history import write_history


class RunFiles:
    """The model, and beside it the checkpoint, the history, and perhaps the report and borrowed frames."""

    def __init__(self, output: FilePath, report: bool) -> None:
        self.model = Path(output)
        stem = self.model.name.removesuffix(".safetensors")
        self.checkpoint = self.model.parent / f"{stem}.checkpoint"
        self.history = self.model.parent / f"{stem}.history.csv"
        self._page = self.model.parent / f"{stem}.report.html"
        self.report = self._page if report else None
        self.borrowed = self.model.parent / f"{stem}.borrowed.xyz"
        self.journal = self.model.parent / f"{stem}.journal.json"  # It says what the borrowed frames are of.
        self.replaces_a_run = False

    def may_replace(self, resume: bool, overwrite: bool) -> bool:
        """Say whether the outputs may be replaced, and refuse to lose an unfinished run."""
        if not self.checkpoint.is_file() or self.model.exists() or resume or overwrite:
            return overwrite
        if not read_checkpoint(self.checkpoint).finished:
            raise InputError(
                f"{self.checkpoint}: is an unfinished run; go on with --resume, or give --overwrite"
            )
        return True  # The user has taken the model away, and these are only its leftovers.

    def save_model(self, model: Potential) -> None:
        model.save(self.model)
        if self.replaces_a_run and self._page.is_file():
            self._page.unlink()  # It describes the model that was here before.

    def save(self, checkpoint: Checkpoint) -> None:
        write_checkpoint(self.checkpoint, checkpoint)
        write_history(self.history, checkpoint.snapshot.history)
