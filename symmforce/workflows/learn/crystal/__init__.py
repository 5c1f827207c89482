"""The task `properties` for a crystal. Start with `task.py`."""
