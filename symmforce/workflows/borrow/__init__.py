"""Borrowed labels: a cheap baseline plus a fitted correction labels many frames. Start with `run.py`."""
