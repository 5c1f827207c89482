"""The task `relax` on the sites of a slab, as `build` writes them. It ranks their adsorption energies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from ase import Atoms
from ase.geometry import find_mic

from symmforce.dynamics.modes import Modes
from symmforce.inference.committee import Committee
from symmforce.inference.evaluator import Evaluator
from symmforce.results import Check, Prediction, Result, Shown
from symmforce.teachers.codes.code import BOX_VACUUM
from symmforce.teachers.query import Query
from symmforce.workflows.learn.stationary import Relaxation
from symmforce.workflows.learn.task import SEED, Setting, TaskResult

TOLERANCE = 0.03  # eV/Å, the default. Sites often differ by only a few tens of meV.
CHECKED_ENERGY = 0.02  # eV. What relaxing on could still gain must be less.
STRAYED = 0.5  # Å. A molecule that has moved this far along the surface has left its site.


@dataclass(frozen=True, eq=False, kw_only=True)
class Adsorption(Result):
    """An energy is that of slab and molecule together, less those of each alone. The lowest is first."""

    best_site: str
    adsorption_energy: Prediction
    sites: Annotated[dict[str, Prediction], Shown("adsorption energy on {key}", "eV")]


def are_sites(structures: Sequence[Atoms]) -> bool:
    return all(
        "site" in atoms.info and 0 < (atoms.get_tags() == 0).sum() < len(atoms) for atoms in structures
    )


def with_references(sites: Sequence[tuple[str, Atoms]]) -> list[tuple[str, Atoms]]:
    """Add the clean slab, and the molecule in a box that a periodic code can take."""
    _, first = sites[0]
    slab, molecule = first[first.get_tags() > 0], first[first.get_tags() == 0]
    molecule.cell = np.zeros(3)
    molecule.center(vacuum=BOX_VACUUM / 2)
    molecule.arrays.pop("move_mask", None)
    return [*sites, ("the clean slab", slab), ("the adsorbate", molecule)]


class Sites(Relaxation):
    """The starts are those of `with_references`, and the sites have these `names`."""

    def __init__(self, setting: Setting, names: Sequence[str]) -> None:
        super().__init__(setting)
        self._names = names

    def tolerance(self, labels: Sequence[Query]) -> float:
        return self.setting.learning.tolerance or TOLERANCE

    def finish(self, labels: Sequence[Query]) -> TaskResult:
        frames = self.relaxed(labels)
        energies, unknown = np.transpose([self._at_minimum(atoms) for atoms in frames])
        committee = Committee(self.setting.student.evaluator)
        sites, checks = {}, {}
        for index in np.argsort(energies[:-2], kind="stable"):
            name, parts = self._names[index], [index, -2, -1]
            error = float(np.linalg.norm(unknown[parts]))
            checks[f"sites.{name}"] = Check.of(1000 * error, 1000 * CHECKED_ENERGY, "meV", "the three minima")
            if not all(frames[part].info["converged"] for part in parts):
                checks[f"sites.{name}"] = Check.lacking()
                error = committee.error_of_energy(zip((1, -1, -1), [frames[k] for k in parts], strict=True))
            sites[name] = Prediction(
                energies[parts] @ [1, -1, -1], note=self._note(index, frames[index]), model_error=error
            )
        for atoms, name in zip(frames, [*self._names, "clean slab", "gas"], strict=True):
            atoms.info["site"] = name
            if name in sites:
                atoms.info["adsorption_eV"] = sites[name].value
        lowest = next(iter(sites))
        best = next((name for name, each in sites.items() if not each.note), lowest)
        answer = Adsorption(
            best_site=best, adsorption_energy=sites[best], sites=sites, checks=checks, notes=[]
        )
        return replace(self.written(frames), answer=answer)

    def _origins(self, labels: Sequence[Query]) -> list[Atoms]:
        """A shaken seed is no origin, so a site keeps its symmetry as it would in a DFT code's relaxation."""
        return super()._origins([label for label in labels if label.reason != SEED])

    def _at_minimum(self, atoms: Atoms) -> tuple[float, float]:
        """Return the energy with what the frame's own forces still gain, of which half counts as unknown."""
        student = self.setting.student
        modes = Modes.of(Evaluator(student.model, student.compute.precise()), atoms)
        gain = modes.trusted_gain(atoms.arrays["forces"])
        return atoms.info["energy"] + gain, abs(gain) / 2

    def _note(self, index: int, relaxed: Atoms) -> str | None:
        start = self.setting.starts[index]
        binding = np.flatnonzero(start.get_tags() == 0)[0]
        move = (relaxed.positions - start.positions)[binding] * [1, 1, 0]
        distance = float(find_mic(move, start.cell, start.pbc)[1])
        return f"it slides {distance:.1f} Å away from this site" if distance > STRAYED else None
