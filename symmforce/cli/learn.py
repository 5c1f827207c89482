import os
import shlex
import sys
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import BASELINE_HELP, Overwrite, Swap, Temperatures, temperatures_in, with_flags
from symmforce.cli.terminal import say, say_table
from symmforce.errors import Queued
from symmforce.options.learning import LEARNING_GROUPS

ENDINGS = {
    "converged": "Converged",
    "max_labels": "Not converged: stopped at --max-labels",
    "missed": "Not converged: a figure misses its check",
}


@with_flags(*LEARNING_GROUPS)
def learn(
    starts: Annotated[
        list[Path], typer.Argument(help="Structures, or a SMILES; of each file, the last. For neb, the ends.")
    ],
    calculator: Annotated[
        str,
        typer.Option(
            help="The teacher: gpaw, pyscf, an input of pw.x, VASP or CP2K, FILE.py:NAME, xtb and so on."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model's file.")] = Path(
        "model.safetensors"
    ),
    task: Annotated[
        str | None, typer.Option(metavar="md|relax|neb|melt|properties|conductivity", help="[default: md]")
    ] = None,
    temperature: Temperatures = None,
    swap: Swap = None,
    free_energy: Annotated[
        bool | None,
        typer.Option(
            help="With neb, sample the free energy. --no-free-energy fits --data's energies without smearing."
        ),
    ] = None,
    init: Annotated[Path | None, typer.Option(help="A model to fine-tune.")] = None,
    data: Annotated[
        list[Path] | None, typer.Option(help="Labelled frames to start with; may be repeated.")
    ] = None,
    baseline: Annotated[str | None, typer.Option(help=BASELINE_HELP)] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the labels so far.")] = False,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Learn a model from a structure and an ASE calculator, while doing a task, and give its answer."""
    from symmforce.cli.progress import showing_learning
    from symmforce.workflows.learn.run import learn

    options |= {
        "task": task,
        "temperature": temperatures_in(temperature),
        "swap": swap,
        "free_energy": free_energy,
        "init": init,
        "data": data or None,
    }
    try:
        with showing_learning() as progress:
            model = learn(
                starts,
                calculator,
                output,
                baseline=baseline,
                resume=resume,
                overwrite=overwrite,
                progress=progress,
                **options,
            )
    except Queued as queued:
        script = shlex.quote(os.path.relpath(queued.script))
        again = shlex.join(word for word in sys.argv[1:] if word not in ("--resume", "--overwrite"))
        say(f"{queued}. Run it in a queue, or here:")
        say(f"    sbatch {script}\n    JOBS={os.cpu_count()} bash {script}")
        say(f"Once they have ended, go on with:\n    symmforce {again} --resume")
        return
    record = model.metadata["learning"]
    counts = f"{record['labels']} labels and {record['failures']} failed calls"
    if record.get("set_aside"):
        counts += f"; {record['set_aside']} more did not hold up, and were set aside"
    say(f"{ENDINGS[record['stopped']]}, with {counts}.")
    if (seconds := record.get("teacher_seconds", 0)) >= 1:
        say(f"The teacher's calls took {timedelta(seconds=round(seconds))} together.")
    tests = [
        test for test in record["tests"] if test.get("is_of_this_model") and test["reason"] != "correction"
    ]
    if errors := [f"{test['error']:.3g}" for test in tests]:
        tolerance = f"at a tolerance of {record['tolerance']:.3g}"
        say(f"The model's errors on labels that it has not seen: {', '.join(errors[-4:])} eV/Å, {tolerance}.")
    if "answer" in record:
        say_table(record["table"])
        for note in record["answer"]["notes"]:
            say(note)
    say(f"Wrote {', '.join([str(output), *record['files']])}")
