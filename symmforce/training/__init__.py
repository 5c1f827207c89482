"""Fitting a potential: loss, optimiser, loop, checkpoints and metrics."""
