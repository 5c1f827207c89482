"""`Compute` under the name by which released programs import it."""

from symmforce.compute import Compute

__all__ = ["Compute"]
