"""The files that people start from.

Each gives the right atoms, cell, charge, spin and masses, or a refusal.
"""
