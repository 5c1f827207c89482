"""Every option, declared once. Flags, TOML keys and Python arguments all come from these fields.

This folder imports nothing heavy, because `symmforce --help` reads it.
"""
