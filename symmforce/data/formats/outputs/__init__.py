"""Readers of the outputs of electronic-structure codes, one file for each.

ASE's readers of these formats take unconverged steps and intermediate energies, and dpdata's read only one
job or need the input file. `steps.py` decides which steps to keep, and `scanner.py` walks through the text.
"""
