"""The GPU's kernels, which a checkout keeps in its top-level folder of this name.

A wheel has that folder's files here instead, as pyproject.toml says.
"""

from pathlib import Path

__path__.append(str(Path(__file__).parents[2] / "triton_kernels"))
