"""What the package raises and warns with."""

from pathlib import Path


class InputError(ValueError):
    """A file, structure or option that cannot be used. The message names the place and the cause."""


class SimulationError(RuntimeError):
    """Dynamics that blew up. The message names the step and the cause."""


class UncertaintyError(SimulationError):
    """An atom is more uncertain than was allowed. The message names it and the cause."""


class Queued(Exception):
    """`learn` waits for calls that its `script` runs. It goes on with `resume` once they have ended."""

    def __init__(self, script: Path, calls: int) -> None:
        super().__init__(script, calls)
        self.script = script
        self.calls = calls

    def __str__(self) -> str:
        return f"{self.calls} call{'s wait' if self.calls > 1 else ' waits'} for {self.script}"


class LostProcessError(RuntimeError):
    """Another process of a run under `torchrun` has died."""


class DataWarning(UserWarning):
    """Data that can be used, but probably is not what its owner meant."""


class UncertaintyWarning(UserWarning):
    """`UncertaintyError`, for a run that goes on."""
