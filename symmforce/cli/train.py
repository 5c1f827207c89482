from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import BASELINE_HELP, DataFiles, Overwrite, with_flags
from symmforce.cli.terminal import say, say_errors
from symmforce.options.training import TRAINING_GROUPS, read_config


@with_flags(*TRAINING_GROUPS)
def train(
    files: DataFiles,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The model's file.  [default: model.safetensors]")
    ] = None,
    valid: Annotated[list[Path] | None, typer.Option(help="A file to validate on; may be repeated.")] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file of options. Flags win over it.")] = None,
    init: Annotated[Path | None, typer.Option(help="A model to fine-tune.")] = None,
    baseline: Annotated[str | None, typer.Option(help=BASELINE_HELP)] = None,
    baseline_data: Annotated[
        list[Path] | None, typer.Option(help="Frames with cheap labels, as a baseline; may be repeated.")
    ] = None,
    pool_start: Annotated[
        list[Path] | None,
        typer.Option(help="More structures for the baseline to explore from; may be repeated."),
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the output's checkpoint.")] = False,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Fit a model to energies, forces and stresses, and with --charges to dipoles and Born charges."""
    target = output or (read_config(config) if config else {}).get("output", "model.safetensors")

    from symmforce.cli.progress import showing_training
    from symmforce.training.advice import advice
    from symmforce.workflows import train as workflow

    with showing_training() as progress:
        model = workflow.train(
            files,
            valid or None,
            output=target,
            config=config,
            init=init,
            baseline=baseline,
            baseline_data=baseline_data or None,
            pool_start=pool_start or None,
            resume=resume,
            overwrite=overwrite,
            progress=progress,
            **options,
        )
    say_errors(model.metadata["errors"])
    if model.metadata["training"]["cross_validated"]:
        say("The valid rows are cross-validated, since the held-out frames are too few or too alike.")
    if line := advice(model):
        say(line)
    say(f"Wrote {target}")
    if model.metadata["training"]["outcome"] == "diverged":
        raise typer.Exit(1)
