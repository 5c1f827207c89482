"""`build`: from a SMILES, a recipe or a file to the start of a simulation."""

from typing import Any

from ase import Atoms

from symmforce.data.formats.ase_io import detached
from symmforce.data.formats.writing import check_extxyz_name, write_structures
from symmforce.data.geometry import unboxed
from symmforce.data.reading import Source, listed, structures_of
from symmforce.dynamics.start import as_ase_atoms, starting_atoms
from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.options.building import BuildOptions
from symmforce.options.declaring import choose, refuse_unknown
from symmforce.options.reading import ReadOptions
from symmforce.runs.outputs import claim
from symmforce.workflows.build.liquids import is_mixture, mixture_of, packed
from symmforce.workflows.build.surfaces import on_each_site, slab_of


def build(what: Source, output: FilePath | None = None, *, overwrite: bool = False, **options: Any) -> Any:
    """Return the structure as `Atoms`. An adsorbate, or several given structures, give a list.

    `what` is a SMILES, a mixture such as "O:128,[Na+]:2,[Cl-]:2", a file, `Atoms`, or a list of structures
    that are to share one solvent. The options are the flags of `symmforce build`.
    """
    refuse_unknown(options, (BuildOptions, ReadOptions))
    if isinstance(adsorbate := options.get("adsorbate"), Atoms):
        options = options | {"adsorbate": "the adsorbate"}
    settings, reading, sources = choose(BuildOptions, options), choose(ReadOptions, options), listed(what)
    _refuse_contradictions(settings, sources)
    if output is not None:
        check_extxyz_name(output)

    def structures(source: Source) -> list[tuple[str, Atoms]]:
        found = structures_of(source, reading)
        return [(location, starting_atoms(detached(atoms), location)) for location, atoms in found]

    with claim([output], [*sources, settings.adsorbate], overwrite):
        if settings.surface:
            location, crystal = structures(sources)[-1]
            molecule = unboxed(structures(adsorbate)[-1][1]) if adsorbate is not None else None
            slab = slab_of(crystal, location, settings, molecule)
            frames = on_each_site(slab, molecule) if molecule else [slab]
        elif is_mixture(sources[0]):
            frames = packed([], mixture_of(str(sources[0])), settings)
        else:
            frames = [atoms for _, atoms in structures(sources)]
            if settings.solvent:
                frames = packed(frames, mixture_of(settings.solvent), settings)
        if output is not None:
            write_structures(output, frames)
    frames = [as_ase_atoms(atoms) for atoms in frames]
    return frames if len(frames) > 1 or settings.adsorbate else frames[0]


def _refuse_contradictions(settings: BuildOptions, sources: list) -> None:
    has_mixture = any(map(is_mixture, sources))
    if not sources:
        raise InputError("build needs a SMILES, a mixture or a structure")
    if has_mixture and (len(sources) > 1 or settings.solvent or settings.surface):
        raise InputError("a mixture stands alone; list all its molecules in it, as O:128,[Na+]:2,[Cl-]:2")
    if settings.surface and settings.solvent:
        raise InputError("a slab takes no solvent")
    if (settings.adsorbate or settings.width) and not settings.surface:
        raise InputError("adsorbate and width are for a slab; name its face, as --surface 111")
    if settings.density and not (has_mixture or settings.solvent):
        raise InputError("density is for a liquid; give counts, as O:64, or a --solvent")
