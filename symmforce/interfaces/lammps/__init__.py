"""LAMMPS: the pair style that loads an exported library, and what runs stored ML-IAP exports."""
