"""LAMMPS: the pair style that loads an exported library, and what runs the ML-IAP exports of earlier releases."""
