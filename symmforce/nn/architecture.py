"""The sizes of a model, the presets that choose them, and what they cost."""

from dataclasses import asdict, dataclass, replace

import numpy as np

from symmforce.ops.harmonics import gaunt_coefficients
from symmforce.options import ModelOptions


@dataclass(frozen=True)
class Architecture:
    """`ModelOptions` describes each field."""

    cutoff: float
    radial: int
    channels: int
    l_max: int
    shifts: int
    products: int
    l_product: int
    hidden: int
    layers: int
    element_rank: int = 1
    zbl: bool = True

    @property
    def feature_groups(self) -> list[int]:
        """After G1, features come in groups of (degrees, channels); this gives each group's degrees."""
        return [self.l_max + 1] * self.shifts + [self.l_product + 1] * 2 * self.products if self.l_max else []

    @property
    def features(self) -> int:
        return self.radial + self.channels * sum(self.feature_groups)

    def live_features(self) -> np.ndarray:
        """(features,) False for the 3-body products A_c·A_{c+s} in which c + s is no channel."""
        live = np.ones(self.features, bool)
        for shift in range(self.shifts if self.l_max else 0):
            group = live[self.radial :].reshape(-1, self.channels)[shift * (self.l_max + 1) :][: self.l_max + 1]
            group[:, self.channels - shift :] = False
        return live

    def flops(self, neighbors: float = 30) -> float:
        """Floating-point operations per atom in one force call, counting a multiply-add as two."""
        lm, lm_product = (self.l_max + 1) ** 2, (self.l_product + 1) ** 2
        edge = 100 + self.radial * (32 + 6 * lm) + 18 * lm
        dense = self.features * (self.hidden + 2) + (self.layers - 1) * self.hidden**2 + 8 * self.layers * self.hidden
        if not self.l_max:
            return neighbors * edge + 4 * dense
        dense += lm * self.radial * self.channels + 3 * self.products * lm_product * self.channels**2
        sparse = 9 * self.products * int((gaunt_coefficients(self.l_product) != 0).sum())
        sparse += 6 * (self.shifts * lm + 2 * self.products * lm_product)
        return neighbors * edge + 4 * dense + self.channels * sparse


PRESETS = {
    "g1": Architecture(5.0, radial=16, channels=1, l_max=0, shifts=1, products=0, l_product=0, hidden=32, layers=2),
    "fast": Architecture(5.0, radial=8, channels=8, l_max=4, shifts=4, products=1, l_product=2, hidden=16, layers=1),
    "balanced": Architecture(
        5.0, radial=16, channels=16, l_max=4, shifts=3, products=1, l_product=3, hidden=32, layers=1
    ),
    "accurate": Architecture(
        5.0, radial=32, channels=32, l_max=4, shifts=4, products=2, l_product=3, hidden=64, layers=2
    ),
}


def choose_architecture(options: ModelOptions, elements: int, cutoff: float) -> Architecture:
    """The preset, adapted to the data, with the sizes that the user gave."""
    rank = 1 if elements == 1 or elements > 4 else elements + 1
    sizes = replace(PRESETS[options.preset], cutoff=cutoff, element_rank=rank)
    given = {name: value for name, value in asdict(options).items() if value is not None and name != "preset"}
    sizes = replace(sizes, **given)
    return replace(
        sizes,
        shifts=min(sizes.shifts, sizes.channels),
        l_product=min(sizes.l_product, sizes.l_max),
        products=sizes.products if sizes.l_max else 0,
    )
