"""The sizes of a model, the presets that choose them, and what they cost."""

from dataclasses import asdict, dataclass, replace

import numpy as np

from symmforce.model.harmonics import gaunt_coefficients
from symmforce.options.training import ModelOptions

# These fields are no options. A file stores them, so that it means the same if their defaults ever change.
CONSTANTS = "smearing", "max_message_norm", "readout_scale"


@dataclass(frozen=True)
class Architecture:
    """`ModelOptions` describes each field but the `CONSTANTS`."""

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
    messages: int = 0
    l_message: int = 0
    charges: bool = False
    smearing: float = 1.35  # Å, of a charge. At shorter distances the networks make up the difference.
    # Without this bound, a round of messages raises the power with which the energy grows outside the data
    # from 4 to 20, and one close contact can end a simulation.
    max_message_norm: float = 2.0
    readout_scale: float = 0.3  # on the hidden layer, so that the charges move more slowly than the energies

    @property
    def message_degrees(self) -> list[int]:
        """The degree of each part of a message that has a gate of its own: those of U, then those of V."""
        return [*range(self.l_message + 1), *range(1, self.l_message + 1)]

    @property
    def sent(self) -> int:
        """The numbers that a hidden layer gives the next round: the context and the gates."""
        return self.hidden + len(self.message_degrees) * self.radial

    @property
    def feature_groups(self) -> list[int]:
        """After G1, features come in groups of (degrees, channels). This gives each group's degrees."""
        if not self.l_max:
            return []
        return [self.l_max + 1] * self.shifts + [self.l_product + 1] * 2 * self.products

    @property
    def features(self) -> int:
        return self.radial + self.channels * sum(self.feature_groups)

    def live_features(self) -> np.ndarray:
        """(features,) False for the 3-body products A_c·A_{c+s} in which c + s is no channel."""
        live = np.ones(self.features, bool)
        rows = live[self.radial :].reshape(-1, self.channels)
        degrees = self.l_max + 1
        for shift in range(self.shifts):
            rows[shift * degrees : (shift + 1) * degrees, self.channels - shift :] = False
        return live

    def flops(self, neighbors: float = 30) -> float:
        """Floating-point operations per atom in one force call, counting a multiply-add as two."""
        lm, rows = (self.l_max + 1) ** 2, 2 * (self.l_message + 1) ** 2 - 1
        sending = 4 * (self.hidden * self.sent + (rows - 1) * self.radial**2)
        passing = neighbors * self.radial * (20 + 2 * lm + 6 * rows)
        stage = self._stage_flops(neighbors)
        # A stage that sends runs forwards twice, and forwards is about 40% of it.
        rounds = self.messages * (1.4 * stage + sending + passing)
        return stage + (rounds or self.charges * 0.4 * stage)

    def _stage_flops(self, neighbors: float) -> float:
        lm, lm_product = (self.l_max + 1) ** 2, (self.l_product + 1) ** 2
        edge = 100 + self.radial * (32 + 6 * lm) + 18 * lm
        dense = (
            self.features * (self.hidden + 2)
            + (self.layers - 1) * self.hidden**2
            + 8 * self.layers * self.hidden
        )
        if not self.l_max:
            return neighbors * edge + 4 * dense
        dense += lm * self.radial * self.channels + 3 * self.products * lm_product * self.channels**2
        sparse = 9 * self.products * int((gaunt_coefficients(self.l_product) != 0).sum())
        sparse += 6 * (self.shifts * lm + 2 * self.products * lm_product)
        return neighbors * edge + 4 * dense + self.channels * sparse


# radial, channels, l_max, shifts, products, l_product, hidden, layers: for one or two elements, and for more.
# Few elements are best served by angular detail; more need radial functions to tell the neighbours apart.
PRESETS = {
    "g1": ((16, 1, 0, 1, 0, 0, 32, 2), (32, 1, 0, 1, 0, 0, 32, 2)),
    "fast": ((8, 8, 4, 3, 1, 2, 16, 1), (16, 8, 2, 4, 1, 2, 16, 1)),
    "balanced": ((16, 8, 4, 5, 1, 4, 32, 1), (24, 16, 3, 3, 1, 3, 32, 2)),
    "accurate": ((16, 16, 6, 4, 2, 4, 32, 2), (32, 16, 4, 3, 2, 4, 32, 2)),
    "deep": ((32, 16, 3, 3, 1, 3, 64, 2), (32, 16, 3, 3, 1, 3, 64, 2)),
}
L_MESSAGE = 2
MAX_OWN_MATRICES = 4  # More elements than this share one set, so that a step's cost stays level.


def choose_architecture(options: ModelOptions, elements: int, cutoff: float) -> Architecture:
    """The preset, adapted to the data, with the sizes that the user gave."""
    rank = elements if elements <= MAX_OWN_MATRICES else 1
    sizes = Architecture(cutoff, *PRESETS[options.preset][elements > 2], rank, l_message=L_MESSAGE)
    if options.preset == "deep":  # Its elements share their matrices, which is as accurate and quicker.
        sizes = replace(sizes, messages=1, element_rank=1)
    given = {name: value for name, value in asdict(options).items() if value is not None and name != "preset"}
    sizes = replace(sizes, **given)
    return replace(
        sizes,
        shifts=min(sizes.shifts, sizes.channels),
        l_product=min(sizes.l_product, sizes.l_max),
        products=sizes.products if sizes.l_max else 0,
        l_message=min(sizes.l_message, sizes.l_max) if sizes.messages else 0,
    )


def widen_architecture(sizes: Architecture, before: int, after: int) -> Architecture:
    """For more elements. If each had matrices of its own, so do the new ones, as long as they are few."""
    has_own_matrices = sizes.element_rank == before and after <= MAX_OWN_MATRICES
    return replace(sizes, element_rank=after) if has_own_matrices else sizes
