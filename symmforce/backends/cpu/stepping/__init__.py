"""The CPU engine's own kernels, which run in float64. Start at `conductor.py`."""
