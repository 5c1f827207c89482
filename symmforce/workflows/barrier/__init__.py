"""`barrier`: the path between two states, its saddle and its rate. Start at `run.py`."""
