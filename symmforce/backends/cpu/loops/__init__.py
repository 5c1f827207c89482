"""Scalar loops in numba, for work that few runs need."""
