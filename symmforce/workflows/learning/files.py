"""The files of a run, which all lie beside its model."""

import json
import logging
import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from symmforce.errors import InputError
from symmforce.files import check_output, refuse_inputs, replacing
from symmforce.workflows.plain import as_plain

logger = logging.getLogger(__name__)

RESULTS = (
    r"\.(md(-\d+)?\.(xyz|\w+\.csv)|relaxed\.xyz|neb\.xyz|task\.xyz|report\.html)"  # after the model's stem
)


class LearningFiles:
    def __init__(self, model: Path) -> None:
        self.model, self.stem = model, model.with_suffix("")
        self.labels, self.calls, self.report = (
            model.with_suffix(f".{end}") for end in ("labels.xyz", "calls", "report.html")
        )
        self._options = self.calls / "options.json"

    def stored_options(self) -> dict[str, Any]:
        """Those of the run to resume, if there is one."""
        if not self._options.exists():
            return {}
        try:
            return dict(json.loads(self._options.read_text("utf-8-sig")))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{self._options}: cannot be read: {error}") from error

    def check(self, inputs: Sequence[object], resume: bool, overwrite: bool) -> bool:
        """Refuse to write over the files of another run, and say whether there is a run to resume."""
        refuse_inputs([self.model, self.labels, *self._results()], inputs)
        is_resumed = resume and (self._options.exists() or self.labels.exists())
        for path in (self.labels, self.model, *self._results()):
            if path.exists() and not (overwrite or is_resumed):
                raise InputError(
                    f"{path}: exists already; go on with --resume, or start anew with --overwrite"
                )
            check_output(path, overwrite=True)
        return is_resumed

    def start_anew(self) -> None:
        """Labels are precious, so those of an earlier run are only moved aside."""
        if self.labels.exists() or self.calls.exists():
            names = (
                (self.model.with_suffix(f".labels-{n}.xyz"), self.model.with_suffix(f".calls-{n}"))
                for n in count(1)
            )
            free = next(pair for pair in names if not any(path.exists() for path in pair))
            for old, new in zip((self.labels, self.calls), free, strict=True):
                if old.exists():
                    logger.info("Moved %s to %s.", old, old.rename(new))
        for path in (self.model, *self._results()):
            path.unlink(missing_ok=True)

    def store_options(self, options: dict[str, Any]) -> None:
        self.calls.mkdir(exist_ok=True)
        with replacing(self._options) as temporary:
            temporary.write_text(json.dumps(as_plain(options), default=str), "utf-8")

    def _results(self) -> list[Path]:
        pattern = re.compile(re.escape(self.stem.name) + RESULTS)
        return sorted(path for path in self.model.parent.glob("*") if pattern.fullmatch(path.name))
