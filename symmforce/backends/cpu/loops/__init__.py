"""The scalar loops of the CPU engine, in numba: the Verlet list, the sums of the forces, and dynamics."""
