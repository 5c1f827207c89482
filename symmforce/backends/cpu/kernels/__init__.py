"""The CPU's kernels. `sites.py` has the whole model, and `dynamics.py` the engine around it.

A name that ends in `_bar` is a cotangent: the derivative of the energy in the thing of that name.
"""
