"""The options of `build`."""

from dataclasses import dataclass

from symmforce.options.declaring import option


@dataclass(frozen=True)
class BuildOptions:
    """A structure to start from."""

    density: float | None = option(
        None, "Of a liquid, in g/cm³. Default: as the molecules' volumes suggest.", 1e-4, 25
    )
    solvent: str | None = option(None, "Molecules to pack around the structure, as O:64 or O:60,CO:4.")
    surface: str | None = option(None, "Miller indices of a crystal's face, as 111 or 1,-1,0.")
    adsorbate: str | None = option(None, "A SMILES or a file. Its radical or else its first atom binds.")
    thickness: float = option(8.0, "Of a slab, in Å.", 1, 200)
    width: float | None = option(
        None, "Of a slab, in Å. Default: enough to keep the adsorbate 5 Å from its images.", 1, 200
    )
    seed: int = option(0, "Seed of the packing.", 0, 2**31 - 2)
