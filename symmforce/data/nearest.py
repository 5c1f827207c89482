"""The search tree for nearest points."""

import numpy as np
from scipy.spatial import KDTree


def tree_of(points: np.ndarray) -> KDTree:
    """Return a tree that splits at midpoints.

    Torch, or any library built with fast math, may make a process flush denormal numbers to zero. SciPy's
    split at a median of 0 then recurses until the process crashes.
    """
    return KDTree(points, balanced_tree=False)
