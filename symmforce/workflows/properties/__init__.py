"""`properties`: what a model says of a crystal or a molecule. Start with `run.py`."""
