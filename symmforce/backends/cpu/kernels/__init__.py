"""The CPU's vector kernels, written for `cpu.compiler`. `sites.py` has the whole model.

A name that ends in `_bar` is a cotangent: the derivative of the energy in the thing of that name.
"""
