"""The function that exported files call. It must stay under this name, and take the same arguments."""

from symmforce.interfaces.lammps.mliap import pair_style

__all__ = ["pair_style"]
