"""The CPU back end, on kernels that numba compiles."""
