"""A twin with what its trial has shown, and its file, which is a model's file with the key `twin`."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.potential import Potential, load


@dataclass(frozen=True)
class Trial:
    model_digest: int  # of the model that it is the twin of
    timestep: float  # fs, of an inner step
    inner_steps: int
    missed: float  # the mean of r²/m over the atoms, with r the force that the twin misses
    noise: float  # eV for each atom, by which the total energy varies


@dataclass(frozen=True)
class Twin:
    model: Potential
    trial: Trial

    def with_inner_steps(self, count: int) -> "Twin":
        return replace(self, trial=replace(self.trial, inner_steps=count))

    def with_missed(self, missed: float) -> "Twin":
        return replace(self, trial=replace(self.trial, missed=missed))

    def save(self, path: Path) -> None:
        self.model.metadata = {"twin": asdict(self.trial)}
        self.model.save(path)

    @classmethod
    def load(cls, path: FilePath) -> "Twin":
        model = load(path)
        try:
            return cls(model, Trial(**model.metadata["twin"]))
        except (KeyError, TypeError):
            raise InputError(f"{path}: is no twin; a long `md` writes one beside its trajectory") from None
