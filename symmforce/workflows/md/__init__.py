"""`md`. `run.py` decides which simulations to run and for how long, and `single.py` runs one."""
