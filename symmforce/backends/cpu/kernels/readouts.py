"""`model.ChargeHead` for a block of atoms, and its pullback.

The sending pass writes each atom's `readouts`. The host sums over the whole structure, and leaves their
cotangents in `readouts_bar` for the pullback.
"""

from typing import Any

import numpy as np

from symmforce.backends.cpu.compiler.grids import Grid, spans
from symmforce.backends.cpu.compiler.kernel import Array, Declarations
from symmforce.backends.cpu.compiler.lanes import Lanes, dot, sqrt
from symmforce.backends.cpu.kernels.algebra import inner_product
from symmforce.backends.cpu.kernels.mlp import Block
from symmforce.model.charges import READOUT_BOUND, READOUT_UNITS
from symmforce.model.sharing import READOUTS


def readout_arguments(parts: int) -> Declarations:
    rows = Array((0, READOUTS), parts)
    return {"readouts": rows, "readouts_bar": rows, "site": Array((0,), integer=np.int32)}


def write_readouts(hidden: Grid, block: Block, scale: float) -> None:
    """`hidden` is the last layer, with a row for each member. `scale` is the `readout_scale`."""
    given = block.given
    for member, atom, element in block.members():
        for readout, unit in enumerate(READOUT_UNITS):
            x, factor = _before_bound(hidden[member], given.readout[element, readout], scale)
            given.readouts[given.site[atom], readout] = unit * x * factor


def pull_back_readouts(hidden_bar: Grid, hidden: Grid, block: Block, bar: Any, scale: float) -> None:
    """Write their part of `hidden_bar`. The dual form also adds to the gradient `bar`."""
    given, width = block.given, hidden.shape[1]
    for member, atom, element in block.members():
        weights, x_bar = given.readout[element], []
        for readout, unit in enumerate(READOUT_UNITS):
            _, factor = _before_bound(hidden[member], weights[readout], scale)
            x_bar.append(unit * factor * factor * factor * given.readouts_bar[given.site[atom], readout])
        for h in spans(width):
            hidden_bar[member, h] = scale * dot((x_bar[row], weights[row, h]) for row in range(READOUTS))
        for readout in range(READOUTS if bar else 0):
            bar.readout[element, readout, width] += x_bar[readout].highest
            for h in spans(width):
                bar.readout[element, readout, h] += (scale * x_bar[readout] * hidden[member, h]).highest


def _before_bound(hidden: Grid, weights: Grid, scale: float) -> tuple[Lanes, Lanes]:
    """A readout as the linear layer gives it, and the factor that bounds it."""
    x = scale * inner_product(hidden, weights) + weights[hidden.shape[0]]
    return x, 1 / sqrt(1 + READOUT_BOUND**-2 * x * x)
