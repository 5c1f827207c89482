"""The ionic conductivity, from the ions' diffusion:  σ = e²·Σ q²·D / (V·kT), over the Haven ratio."""

import math
from collections.abc import Mapping

import numpy as np
from ase import Atoms, units

from symmforce.errors import InputError
from symmforce.results import Estimate, Prediction
from symmforce.workflows.analyze.diffusion import Displacements
from symmforce.workflows.analyze.results import Conduction, Diffusion

CATIONS = dict.fromkeys(("Li", "Na", "K", "Rb", "Cs", "Ag"), 1.0)
CATIONS |= dict.fromkeys(("Mg", "Ca", "Sr", "Ba", "Zn"), 2.0)
HALIDES = dict.fromkeys(("F", "Cl", "Br", "I"), -1.0)
ANION_FORMERS = {*HALIDES, "O", "S", "Se", "Te", "N", "H"}  # Without one of these, a structure is an alloy.
COVALENT = {"H", "B", "C", "N", "P", "S"}  # Beside one of these, oxygen or fluorine may belong to a molecule.


def charges_of(atoms: Atoms, given: str | None) -> dict[str, float]:
    """The charges that `--ions` names, or else those of the elements that have only one in a salt."""
    symbols = set(atoms.symbols)
    if given is None:
        usual = CATIONS | HALIDES | ({} if symbols & COVALENT else {"O": -2.0})
        is_salt = symbols & ANION_FORMERS and symbols - ANION_FORMERS - COVALENT
        return {symbol: charge for symbol, charge in usual.items() if is_salt and symbol in symbols}
    try:
        charges = {
            name.strip(): float(value) for name, value in (pair.split("=") for pair in given.split(","))
        }
    except ValueError:
        charges = {}
    if not charges or not symbols.issuperset(charges) or not np.isfinite(list(charges.values())).all():
        raise InputError(f"ions must give charges to elements of the run, as in Li=1,Cl=-1, not {given!r}")
    return charges


def conduction(
    displacements: Displacements,
    diffusion: Mapping[str, Diffusion],
    charges: Mapping[str, float],
    atoms: Atoms,
    temperature: float,
    volume: float,
) -> Conduction | str | None:
    """None if no ion diffuses, and a note if the charges are in doubt."""
    mobile = {symbol: each for symbol, each in diffusion.items() if each.note is None and each.value}
    ions = {symbol: charges[symbol] for symbol in mobile if charges.get(symbol)}
    if not ions:
        return None
    counts = {symbol: atoms.symbols.count(symbol) for symbol in ions}
    if len(mobile) == len(diffusion) and abs(sum(counts[symbol] * ions[symbol] for symbol in ions)) > 0.5:
        return "The known ions are not neutral together, so there is no conductivity; name all with --ions."
    factor = 10 * units._e**2 * 1e-8 / (volume * 1e-30 * units._k * temperature)  # to mS/cm
    weights = factor * np.array([counts[symbol] * charge**2 for symbol, charge in ions.items()])
    figures = np.array(
        [(mobile[name].value, mobile[name].error, mobile[name].model_error) for name in ions], float
    )
    value = weights @ figures[:, 0]
    error = math.hypot(*weights * figures[:, 1])
    model_error = weights @ figures[:, 2]
    latest = min(window[0] for symbol in ions if (window := mobile[symbol].window))
    share = displacements.collective_share(
        np.array([ions.get(name, 0) for name in displacements.symbols]), latest
    )
    assert share.value is not None and share.error is not None

    def scaled(factor: float, error: float) -> Prediction:
        return Prediction(
            factor * value, error, model_error=None if math.isnan(model_error) else factor * model_error
        )

    if share.value < 2 * share.error:
        missing = "the run is too short for the ions' joint motion"
        return Conduction(scaled(1, error), Prediction(note=missing), Estimate(note=missing), ions)
    collective = scaled(share.value, math.hypot(share.value * error, value * share.error))
    return Conduction(
        scaled(1, error), collective, Estimate(1 / share.value, share.error / share.value**2), ions
    )
