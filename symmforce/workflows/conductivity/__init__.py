"""The thermal conductivity, from phonons or from driven dynamics. Start with `run.py`."""
