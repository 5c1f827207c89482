"""Models and checkpoints on disk, and the migrations that keep those of older releases opening."""

from symmforce.storage.container import read, serialize, write
from symmforce.storage.migrations import FORMAT_VERSION

__all__ = ["FORMAT_VERSION", "read", "serialize", "write"]
