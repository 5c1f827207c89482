"""Structures to start from. Start with `run.py`."""
