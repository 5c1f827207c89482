"""Calls that wait in a cluster's queue: a script for each round, and the reading of what has ended."""

import json
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from symmforce.errors import InputError
from symmforce.files import replacing, writing
from symmforce.teachers.calls import FAILURE, RESULT, Call, answer, failed, keep_result, query_in
from symmforce.teachers.codes.template import ENDED, MESSAGES, Template
from symmforce.teachers.source import CalculatorSource

QUEUED = "queued"  # This file marks a call that has not been read yet, and names its `Round`.
SCRIPT = """\
#!/bin/bash
#SBATCH --job-name=symmforce
#SBATCH --array=0-{last}
#SBATCH --output={stem}-%a.log
# Give sbatch your partition, cores and time. Without Slurm, JOBS=2 bash {stem}.sh runs two calls at a time.
# A call that has ended is skipped, so the script may be run again.
folders=({folders})

call() (
    cd "$1" && [ ! -e {ended} ] || exit 0
    SECONDS=0
    {{ {command}
    }} > {messages} 2>&1 < /dev/null
    # A call that a signal has stopped is run again the next time.
    case $? in 130|143) ;; *) echo $SECONDS > {ended} ;; esac
)

if [ -n "$SLURM_ARRAY_TASK_ID" ]; then
    [ -e {stem}.sh ] || cd {home} || exit
    call "${{folders[$SLURM_ARRAY_TASK_ID]}}"
else
    cd "$(dirname "$0")" && export -f call
    printf '%s\\n' "${{folders[@]}}" | xargs -n 1 -P "${{JOBS:-1}}" bash -c 'call "$0"'
fi
"""


class Round(NamedTuple):
    script: Path
    calls: int


class Queue:
    """`template` is the source's calculator, if that is one. The calls have their folders in `calls`."""

    def __init__(self, source: CalculatorSource, template: Template | None, calls: Path) -> None:
        self._source = source
        self._template = template
        self._calls = calls

    def waiting(self) -> list[Path]:
        """Return the folders of the calls that have not been read."""
        return sorted(mark.parent for mark in self._calls.glob(f"*/{QUEUED}"))

    def round_of(self, folder: Path) -> Round:
        """Return the round of a call that is waiting."""
        name, calls = (folder / QUEUED).read_text("utf-8").split()
        return Round(self._calls / name, int(calls))

    def submit(self, folders: Sequence[Path]) -> Path:
        """Write the calls' inputs, and return the script that runs them."""
        scripts = (self._calls / f"round-{number}.sh" for number in count(1))
        script = next(path for path in scripts if not path.exists())
        largest_first = sorted(folders, key=lambda folder: -len(query_in(folder)))  # Then no core waits long.
        text = SCRIPT.format(
            last=len(folders) - 1,
            stem=script.stem,
            folders=" ".join(folder.name for folder in largest_first),
            command=self._command(),
            home=shlex.quote(str(self._calls)),
            ended=ENDED,
            messages=MESSAGES,
        )
        if template := self._template:
            for folder in folders:
                with writing(folder):
                    template.write(template.job_for(query_in(folder), folder))
        with replacing(script) as temporary:
            temporary.write_text(text, "utf-8", newline="\n")
        for folder in folders:
            with writing(folder):
                (folder / QUEUED).write_text(f"{script.name} {len(folders)}", "utf-8")
        return script

    def gather(self) -> list[Path]:
        """Give each call that has ended its result or its failure, and return the folders of those calls."""
        ended = [folder for folder in self.waiting() if self._has_ended(folder)]
        for folder in ended:
            call = Call(query_in(folder), folder)
            if self._template:
                found = answer(self._source, call)
                if not found.failure:
                    del found.atoms.seconds  # That was the time to read the output.
                    with suppress(OSError, ValueError):
                        found.atoms.seconds = max(1.0, float((folder / ENDED).read_text("utf-8")))
                    keep_result(folder, found.atoms)
            elif not (folder / RESULT).exists() and not (folder / FAILURE).exists():
                failed(call, f"its job left no result; see {folder / MESSAGES}")
            (folder / QUEUED).unlink()
        return ended

    def _has_ended(self, folder: Path) -> bool:
        if self._template:
            return self._template.has_ended(folder)
        return any((folder / name).exists() for name in (ENDED, RESULT, FAILURE))

    def _command(self) -> str:
        if self._template:
            return self._template.command_line
        source = self._source
        recipe = {
            "given": source.given,
            "wants_dipoles": source.wants_dipoles,
            "wants_free_energy": source.wants_free_energy,
            "home": str(source.home),
            "settings": source.settings,
        }
        python = shlex.quote(sys.executable)
        return f'python={python}; "${{PYTHON:-$python}}" -m {__name__} {shlex.quote(json.dumps(recipe))}'


def refuse_unqueueable(source: CalculatorSource) -> None:
    if not isinstance(source.given, str):
        raise InputError("a queued job must find the calculator by name; give it as FILE.py:NAME")
    try:
        json.dumps(source.settings)
    except TypeError as error:
        raise InputError(f"the settings cannot be written into a job's script: {error}") from None


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    queued = CalculatorSource(**arguments | {"home": Path(arguments["home"])})
    queued.examine()
    answer(queued, Call(query_in(Path.cwd()), Path.cwd()))
