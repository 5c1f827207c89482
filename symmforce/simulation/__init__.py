"""An import path that released exports for LAMMPS use."""
