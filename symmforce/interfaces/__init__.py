"""The model as other programs call it: ASE and LAMMPS."""
