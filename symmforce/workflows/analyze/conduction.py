"""The ionic conductivity, from the ions' diffusion:  σ = e²·Σ q²·D / (V·kT), over the Haven ratio."""

import math
from collections.abc import Sequence
from itertools import compress

import numpy as np
from ase import Atoms, units

from symmforce.data.bonds import Bonds
from symmforce.data.electrons import state_of
from symmforce.results import Estimate, Prediction
from symmforce.workflows.analyze.diffusion import collective_share
from symmforce.workflows.analyze.displacements import Displacements
from symmforce.workflows.analyze.results import Conduction, Diffusion


def conduction(
    displacements: Displacements,
    diffusion: Sequence[Diffusion],
    charges: Sequence[float | None],
    atoms: Atoms,
    temperature: float,
    volume: float,
    notes: list[str],
) -> Conduction | None:
    """Return None if no ion diffuses, or with a note if the charges are in doubt. Lists are by species."""
    species = displacements.species
    mobile = [index for index, each in enumerate(diffusion) if each.note is None and each.value]
    if doubtful := [species[index].name for index in mobile if charges[index] is None]:
        if any(charges):
            unknown = f"{' and '.join(doubtful)} diffuses and has no known charge"
            notes.append(f"There is no conductivity, since {unknown}; --ions gives it one.")
        return None
    ions = np.array([(charges[index] or 0.0) * (index in mobile) for index in range(len(species))])
    counts, carriers = np.array([len(each.atoms) for each in species]), np.flatnonzero(ions).tolist()
    is_slow = [bool(charge) and each.value is None for charge, each in zip(charges, diffusion, strict=True)]
    if displacements.dimensions and (slow := [each.name for each in compress(species, is_slow)]):
        lack = "The conductivity lacks the part of" if carriers else "There is no conductivity for"
        notes.append(f"{lack} {' and '.join(slow)}, whose diffusion the run does not give.")
    if not carriers:
        return None
    if len(mobile) == len(species) and abs(counts @ ions - state_of(atoms).charge) > 0.5:
        notes.append(
            "The known ions are not neutral together, so there is no conductivity; name all with --ions."
        )
        return None

    factor = 10 * units._e**2 * 1e-8 / (volume * 1e-30 * units._k * temperature)  # to mS/cm
    weights = factor * (counts * ions**2)[carriers]
    own = [diffusion[index] for index in carriers]
    values, errors, model_errors = np.array(
        [(each.value, each.error, each.model_error) for each in own], float
    ).T
    value, error, model_error = weights @ values, math.hypot(*weights * errors), weights @ model_errors
    share = collective_share(displacements, ions, min(each.window[0] for each in own if each.window))
    assert share.value is not None and share.error is not None

    def scaled(factor: float, error: float) -> Prediction:
        return Prediction(
            factor * value, error, model_error=None if math.isnan(model_error) else factor * model_error
        )

    independent = scaled(1, error)
    if share.value < 2 * share.error:
        missing = "the run is too short for the ions' joint motion"
        collective, ratio = Prediction(note=missing), Estimate(note=missing)
    else:
        collective = scaled(share.value, math.hypot(share.value * error, value * share.error))
        ratio = Estimate(1 / share.value, share.error / share.value**2)
    lone = [species[index].atoms.ravel() for index in carriers if not species[index].is_molecule]
    if lone and _are_bonded(atoms, np.concatenate(lone)):
        bonded = "the ions trade bonds, and are never on their own"
        independent, ratio = Prediction(note=bonded), Estimate(note=bonded)
    return Conduction(
        independent, collective, ratio, {species[index].name: float(ions[index]) for index in carriers}
    )


def _are_bonded(atoms: Atoms, carriers: np.ndarray) -> bool:
    """Whether nearly all of some element's atoms among these have a covalent bond to another element's."""
    center, neighbor, _ = Bonds.of(atoms[carriers])
    numbers = atoms.numbers[carriers]
    is_bonded = np.isin(np.arange(len(carriers)), center[numbers[center] != numbers[neighbor]])
    return any(is_bonded[numbers == number].mean() > 0.9 for number in np.unique(numbers))
