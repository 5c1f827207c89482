"""A small compiler for vector kernels, on llvmlite.

A kernel is a Python function that is run once, with the model's sizes as plain numbers. Arithmetic on its
`Lanes` and `Index` values computes nothing, but writes the instruction that will. So `for k in range(n)` is
unrolled, `for k in loop(n)` becomes a loop, `if` chooses what is compiled, and `with when(...)` branches.

numba would take a minute over the same code, and its vectoriser gives up on `exp` and on short loops.
"""
