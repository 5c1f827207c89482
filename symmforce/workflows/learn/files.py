"""The files of a run, which all lie beside its model."""

import json
import logging
import re
from itertools import count
from pathlib import Path
from typing import Any

from symmforce.files import replacing, writing
from symmforce.results import as_plain
from symmforce.runs.journal import read_json
from symmforce.workflows.opening import Files

logger = logging.getLogger(__name__)

# What follows the model's stem in the name of a result.
RESULTS = (
    r"\.(md(-\d+)?\.(xyz|\w+\.(csv|npy))"
    r"|(relaxed|neb|task|borrowed|conformers)\.xyz|(report|barrier|melt|properties)\.html)"
)


class LearningFiles:
    def __init__(self, model: Path) -> None:
        self.model, self.stem = model, model.with_suffix("")
        self.labels, self.calls, self.report = (
            model.with_suffix(f".{end}") for end in ("labels.xyz", "calls", "report.html")
        )
        self.borrowed = model.with_suffix(".borrowed.xyz")
        self.journal = self.calls / "journal.json"  # It says how far the task has got.
        self._options = self.calls / "options.json"

    def stored_options(self) -> dict[str, Any]:
        """Return the options of the run to resume, if there is one."""
        if not self._options.exists():
            return {}
        stored = read_json(self._options)
        if "teacher" in stored:
            return stored
        # A run of format version 3 goes on with the defaults of that time.
        thermostat = {"ensemble": "langevin"} if stored.get("temperature") is not None else {}
        return {"timestep": 1.0, "max_labels": 300, "free_energy": False} | thermostat | stored

    def of_run(self) -> Files:
        outputs = [self.model, self.labels, *self._results()]
        outputs += sorted(self.calls.glob("round-*.sh"))[:1]  # Its calls may be waiting in a queue.
        return Files(outputs, self.journal, [self._options, self.labels], self.stored_options)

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
        with writing(self.calls):
            self.calls.mkdir(exist_ok=True)
        with replacing(self._options) as temporary:
            temporary.write_text(json.dumps(as_plain(options), default=str), "utf-8")

    def _results(self) -> list[Path]:
        pattern = re.compile(re.escape(self.stem.name) + RESULTS)
        return sorted(path for path in self.model.parent.glob("*") if pattern.fullmatch(path.name))
