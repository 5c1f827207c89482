"""Fitting a potential. `run.py` is the place to start."""
