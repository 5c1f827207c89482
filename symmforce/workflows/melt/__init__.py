"""`melt`: a melting point from the free energies of the solid and the liquid. Start at `run.py`."""
