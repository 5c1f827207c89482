"""The entries of `status`, a few float64 words by which kernels report to each other and to the host."""

import triton.language as tl

STALE = tl.constexpr(0)  # an atom has moved too far for the Verlet list
CROWDED = tl.constexpr(1)  # an atom has too many neighbours
COINCIDENT = tl.constexpr(2)  # atoms² - (i·atoms + j) for the first two atoms i and j that coincide
TOO_FAST = tl.constexpr(3)  # the next step would move an atom too far
HALTED = tl.constexpr(4)  # a step has met STALE or TOO_FAST, so it and all later ones do nothing
MOVES = tl.constexpr(5)  # the number of steps in which the atoms have moved
WORDS = 6
