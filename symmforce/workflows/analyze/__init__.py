"""`analyze`: the numbers in a trajectory. Start with `run.py`."""
