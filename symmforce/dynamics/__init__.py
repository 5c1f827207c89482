"""Molecular dynamics: its start, its loop and its files. The steps themselves are taken by an engine."""
