"""One module or folder for each command, beside what several of them share. `opening.py` begins each run."""
