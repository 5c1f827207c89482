"""The options of `melt`."""

from dataclasses import dataclass

from symmforce.options.declaring import option


@dataclass(frozen=True)
class MeltOptions:
    """A melting point."""

    pressure: float = option(0.0, "In GPa.", -1e3, 1e4)
    precision: float = option(0.005, "The error to reach, as a share of the melting point.", 1e-4, 1)
    seed: int = option(0, "Seed of the dynamics.", 0, 2**63 - 1)
