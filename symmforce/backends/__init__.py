"""The three back ends that evaluate a model: plain PyTorch, numba on a CPU, and Triton on a GPU.

`select.py` chooses among them.
"""
