"""A tiny twin of the model takes most steps of a long run. Start with `stepper.py`."""
