"""`learn`: a model from a structure and a calculator. Start with `run.py`."""
