"""A model as a shared library with a C interface, which needs neither Python nor torch."""
