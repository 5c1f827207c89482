from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import BASELINE_HELP, Overwrite, Swap, Temperatures, temperatures_in, with_flags
from symmforce.cli.terminal import say, say_table
from symmforce.options.learning import LEARNING_GROUPS

ENDINGS = {"converged": "Converged", "max_labels": "Not converged: stopped at --max-labels"}


@with_flags(*LEARNING_GROUPS)
def learn(
    starts: Annotated[
        list[Path], typer.Argument(help="Structures; of each file, the last. For neb, the ends.")
    ],
    calculator: Annotated[
        str, typer.Option(help="The teacher: FILE.py:NAME, module:NAME, xtb, sevennet, chgnet or emt.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model's file.")] = Path(
        "model.safetensors"
    ),
    task: Annotated[
        str | None, typer.Option(metavar="md|relax|neb|melt|properties", help="[default: md]")
    ] = None,
    temperature: Temperatures = None,
    swap: Swap = None,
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
        "init": init,
        "data": data or None,
    }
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
    record = model.metadata["learning"]
    counts = f"{record['labels']} labels and {record['failures']} failed calls"
    if record.get("set_aside"):
        counts += f"; {record['set_aside']} more did not hold up, and were set aside"
    say(f"{ENDINGS[record['stopped']]}, with {counts}.")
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
