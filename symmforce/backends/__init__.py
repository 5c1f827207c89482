"""The three back ends that evaluate a model: plain PyTorch, LLVM on a CPU, and Triton on a GPU.

`select.py` chooses among them.
"""
