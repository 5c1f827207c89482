"""The CPU back end, on kernels that LLVM compiles. The option `backend` calls it numba."""
