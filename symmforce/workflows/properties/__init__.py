"""`properties`: what a model says of a crystal. Start with `run.py`."""
