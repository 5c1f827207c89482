from pathlib import Path
from typing import Annotated, Any

import typer

from symmforce.cli.flags import Overwrite, with_flags
from symmforce.cli.terminal import say
from symmforce.options.building import BuildOptions
from symmforce.options.reading import ReadOptions


@with_flags(BuildOptions, ReadOptions)
def build(
    what: Annotated[
        list[str], typer.Argument(help="A SMILES, a mixture such as O:128,[Na+]:2,[Cl-]:2, or files.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The extxyz file to write.")],
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Make a molecule, a liquid, a structure in a solvent, or a slab with an adsorbate on each site."""
    from symmforce.workflows.build.run import build

    built = build(what, output, overwrite=overwrite, **options)
    frames = built if isinstance(built, list) else [built]
    sites = ", ".join(atoms.info["site"] for atoms in frames if "site" in atoms.info)
    count = f"{len(frames)} frames of " if len(frames) > 1 else ""
    say(f"Wrote {count}{frames[0].get_chemical_formula()} to {output}" + (sites and f": {sites}"))
