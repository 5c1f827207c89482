"""The entries of `status`, a few float64 words by which kernels report a problem, or else 0."""

import triton.language as tl

STALE = tl.constexpr(0)  # an atom has moved too far for the Verlet list
CROWDED = tl.constexpr(1)  # an atom has too many neighbours
COINCIDENT = tl.constexpr(2)  # atoms² - (i·atoms + j) for the first two atoms i and j that coincide
TOO_FAST = tl.constexpr(3)  # the next step would move an atom too far
WORDS = 4
