"""The formulas of the charges. They take torch's tensors, and NumPy's arrays between the CPU's kernels."""

import math
from typing import Any, Protocol

# What is read out of each atom's hidden layer: its raw charge, the logarithm of its softness, and the
# coefficients of its energy in its shift, the shift's square, its spin and the spin's square.
RAW, LOG_SOFTNESS, RESPONSE, READOUTS = 0, 1, 2, 6

Values = Any  # a tensor or an array, which may be complex


class Frames(Protocol):
    """Structures end to end, as a `Batch` has them."""

    @property
    def positions(self) -> Values: ...

    @property
    def states(self) -> Values: ...

    def by_atom(self, values: Values) -> Values: ...

    def sum_by_frame(self, values: Values) -> Values: ...

    def mean_share(self, values: Values) -> Values: ...


class Sharing:
    """Charges that add up to the structure's total Q. No linear system is solved.

        share_i = softness_i / Σ softness        shift_i = share_i · (Q - Σ raw)        q_i = raw_i + shift_i

    The unpaired electrons are shared out likewise, as each atom's spin.
    """

    def __init__(self, frames: Frames, readouts: Values) -> None:
        self.frames, self.readouts = frames, readouts
        raw, softness = readouts[:, RAW], math.e ** readouts[:, LOG_SOFTNESS]
        total_charge, unpaired = frames.by_atom(frames.states).T
        self.share = softness / self.total(softness)
        self.shift = self.share * (total_charge - self.total(raw))
        self.spin = self.share * unpaired
        self.charges = raw + self.shift

    def total(self, values: Values) -> Values:
        """Each atom gets the sum of the values over its structure."""
        return self.frames.by_atom(self.frames.sum_by_frame(values))

    def energies(self, potentials: Values, applied_potentials: Values, state_energies: Values) -> Values:
        """(atoms,) eV, given the potentials φ of the charges and u of a field:

            E_i = q_i · (φ_i / 2 + u_i) + a_i·shift_i + b_i·shift_i² + c_i·spin_i + d_i·spin_i²

        The last four terms let a charge or a spin anywhere in the structure change a bond.
        """
        a, b, c, d = self.readouts[:, RESPONSE:].T
        electrostatic = self.charges * (potentials / 2 + applied_potentials)
        response = (a + b * self.shift) * self.shift + (c + d * self.spin) * self.spin
        return electrostatic + response + self.frames.mean_share(self.frames.states @ state_energies)

    def dipoles(self, screening: Values) -> Values:
        """(atoms, 3) e·Å, each atom's q·r, with the positions as they were given."""
        return (screening * self.charges)[:, None] * self.frames.positions

    def arms(self, open_projectors: Values) -> Values:
        """(atoms, 3) Å, from the centre c of each structure's softness, along its open directions."""
        from_center = self.frames.positions - self.total(self.share[:, None] * self.frames.positions)
        return (self.frames.by_atom(open_projectors) * from_center[:, None]).sum(2)

    def born_charges(self, moments: Values, gained: Values, arms: Values, screening: Values) -> Values:
        """(atoms, 3, 3) e, Z_i[a, b] = ∂(dipole)[a] / ∂r_i[b].

        Moving atom i changes each neighbour's charge by ∂p_j, where p = raw + shift with the excess held
        fixed. The whole structure gives up the sum of these, from its centre:

            Z_i = q_i + Σ_j (r_j - r_i) ⊗ ∂p_j/∂r_i + (r_i - c) ⊗ Σ_j ∂p_j/∂r_i

        `moments` is the first sum and `gained` the second. A periodic direction has no centre. There the
        last term is left out, and the mean that this leaves in the sum of all Z is taken off every atom.
        """
        born = moments + arms[:, :, None] * gained[:, None]
        for axis in range(3):
            born[:, axis, axis] += self.charges
        born = screening[:, None, None] * born
        excess = self.frames.sum_by_frame(born)
        for axis in range(3):
            excess[:, axis, axis] -= self.frames.states[:, 0]
        return born - self.frames.mean_share(excess)
