"""The magnetic state that a call has fallen into, and whether it is that of the other calls."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.teachers.query import Query

# A crystal that has these elements and gives no moments starts as a ferromagnet, with these μB.
USUAL_MOMENTS = {"Cr": 3.0, "Mn": 4.0, "Fe": 2.5, "Co": 1.8, "Ni": 0.8, "Eu": 7.0, "Gd": 7.0}
# Surfaces and heat change a moment by less than the larger of these μB and this share of it.
LEAST_CHANGE = 0.3
LEAST_SHARE = 0.35


def magnetism_of(atoms: Atoms, results: Mapping[str, Any]) -> tuple[float, float] | None:
    """Return the net and the absolute moment for each magnetic atom, if a calculator's results have them."""
    net, absolute = results.get("magmom"), results.get("absolute_magmom")
    if (moments := results.get("magmoms")) is not None:
        moments = np.reshape(moments, (len(atoms), -1))
        net, absolute = np.linalg.norm(moments.sum(0)), np.linalg.norm(moments, axis=1).sum()
    if net is None and absolute is None:
        return None
    net = 0.0 if net is None else float(np.linalg.norm(net))
    initial = atoms.get_initial_magnetic_moments().reshape(len(atoms), -1)
    magnetic = initial.any(1).sum() or np.isin(list(atoms.symbols), list(USUAL_MOMENTS)).sum() or len(atoms)
    return net / magnetic, float(absolute or net) / magnetic


def other_state(label: Query, labels: Sequence[Query]) -> str | None:
    """Say how a label's moments differ from the usual ones of its start, if they are of another state."""
    alike = [each.magnetism for each in labels if each.start == label.start and each.magnetism is not None]
    if label.magnetism is None or len(alike) < 3:
        return None
    usual = np.median(alike, 0)
    gaps = abs(label.magnetism - usual)
    if gaps.max() <= max(LEAST_CHANGE, LEAST_SHARE * usual[1]):
        return None
    worst = int(gaps.argmax())
    return (
        f"it fell into another magnetic state: its {('net', 'absolute')[worst]} moment is "
        f"{label.magnetism[worst]:.2g} μB for each magnetic atom, where the others have {usual[worst]:.2g}"
    )
