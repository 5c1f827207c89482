"""The options of a free energy along a coordinate, for `barrier` and `learn`."""

from dataclasses import dataclass

from symmforce.options.declaring import OnResume, option


@dataclass(frozen=True)
class FreeEnergyOptions:
    """Which free energy is wanted."""

    on_resume = OnResume.FIXED

    free_energy: bool = option(False, "Sample the free energy at the temperature, in umbrella windows.")
    along: str | None = option(
        None, "Its coordinate, as distance(0,1)-distance(1,2) or torsion(0,1,2,3). Default: from the ends."
    )
    between: str | None = option(None, "Its range in Å or degrees, as 2.4,6. One structure then serves.")

    @property
    def is_wanted(self) -> bool:
        return bool(self.free_energy or self.along or self.between)


@dataclass(frozen=True)
class WindowOptions:
    """How the windows of a free energy are run."""

    on_resume = OnResume.FIXED

    pressure: float | None = option(
        None, "In GPa: the cell first settles at it. Default: it stays.", -1e3, 1e4
    )
    time: float = option(
        3600.0, "Seconds after which a free energy is given as it is.", 1e-3, 1e9, OnResume.CHANGEABLE
    )
    seed: int = option(0, "Seed of the dynamics.", 0, 2**63 - 1)
