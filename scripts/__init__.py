"""Benchmarks and tools for the developers. This file keeps an installed `scripts` from hiding them."""
