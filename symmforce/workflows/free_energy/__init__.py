"""The free energy along a coordinate, which serves `barrier --free-energy`. Start with `run.py`."""
