"""Labels from any ASE calculator. Nothing here imports torch, since each call may start a process."""
