"""What a model gives, and how forces and stresses follow from its energies."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic

import torch
from torch import Tensor

from symmforce.data.batch import Batch
from symmforce.model.density import Array
from symmforce.model.polarization import born_charges, periodic_fields
from symmforce.model.stage import Sites

VOIGT_ROWS = [0, 1, 2, 1, 0, 0]  # xx yy zz yz xz xy
VOIGT_COLUMNS = [0, 1, 2, 2, 2, 1]


@dataclass(frozen=True)
class Outputs(Generic[Array]):
    """A model's results by atom: tensors for a batch, or float64 arrays for one structure on the host.

    An output that was not computed reads as None, and `vars` lists only those that were.
    """

    energies: Array  # (atoms,) eV, always in float64
    forces: Array  # (atoms, 3) eV/Å
    strain_gradients: Array  # (atoms, 6) eV, in Voigt order. Their sum is stress × volume.
    uncertainty: Array | None = None  # (atoms,) eV/Å
    charges: Array | None = None  # (atoms,) e
    dipoles: Array | None = None  # (atoms, 3) e·Å. Their sum is the structure's dipole.
    born_charges: Array | None = None  # (atoms, 3, 3) e, with the dipole's direction first

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if value is None:
                object.__delattr__(self, name)

    @property
    def energy(self) -> float:
        """eV, the sum over all atoms."""
        return float(self.energies.sum())

    def map(self, function: Callable[[Array], Any]) -> "Outputs":
        """Apply a function to every output."""
        return Outputs(**{name: function(value) for name, value in vars(self).items()})


def differentiate(run_stages: Callable[[Batch], Sites], batch: Batch) -> Outputs[Tensor]:
    """The energies and all that follows from the sites. They are differentiable if gradients are enabled.

    A stage may read the edges' vectors, the positions and the cells, so each of them adds its part.
    """
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view keeps the derivatives apart, even if the caller computed the vectors from the positions.
        inputs = {
            name: tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
            for name in ("vectors", "positions", "cells")
            if (tensor := getattr(batch, name)) is not None
        }
        batch = replace(batch, **inputs)
        sites = run_stages(batch)
        values = torch.autograd.grad(
            sites.energies.sum(),
            [*inputs.values()],
            retain_graph=True,
            create_graph=create_graph,
            allow_unused=True,
        )
        gradients = dict(zip(inputs, values, strict=True))
        forces, strain = _from_edges(batch, gradients["vectors"])
        # No atom owns the strain gradient of a term that reaches all of them, so they share it evenly.
        if (gradient := gradients.get("positions")) is not None:
            forces = forces - gradient.to(forces)
            by_frame = batch.sum_by_frame(_symmetric_product(inputs["positions"], gradient))
            strain = strain + batch.mean_share(by_frame).to(strain)
        if (gradient := gradients.get("cells")) is not None:
            by_frame = _symmetric_product(inputs["cells"], gradient).sum(1)
            strain = strain + batch.mean_share(by_frame).to(strain)
        outputs = _with_polarization(Outputs(sites.energies, forces, strain), batch, sites, create_graph)
    return outputs if create_graph else outputs.map(Tensor.detach)


def _with_polarization(outputs: Outputs, batch: Batch, sites: Sites, create_graph: bool) -> Outputs[Tensor]:
    if (sharing := sites.sharing) is None or (screening := sites.screening) is None:
        return outputs
    outputs = replace(outputs, charges=sharing.charges, dipoles=sharing.dipoles(screening))
    fields = periodic_fields(batch)
    if fields is not None or batch.wants_born_charges:
        outputs = replace(
            outputs, born_charges=(born := born_charges(batch, sharing, screening, create_graph))
        )
    if fields is not None:
        outputs = replace(outputs, forces=outputs.forces + (fields[:, None] @ born)[:, 0].to(outputs.forces))
    return outputs


def _from_edges(batch: Batch, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """With g = ∂E/∂r, an edge gives its centre +g and its neighbour -g, and each half of r ⊗ g."""
    half = 0.5 * _symmetric_product(batch.vectors, gradient)
    forces = batch.sum_by_center(gradient).index_add(0, batch.neighbor, -gradient)
    return forces, batch.sum_by_center(half).index_add(0, batch.neighbor, half)


def _symmetric_product(a: Tensor, b: Tensor) -> Tensor:
    """The symmetric part of a ⊗ b in Voigt order: (..., 3), (..., 3) -> (..., 6)."""
    return 0.5 * (a[..., VOIGT_ROWS] * b[..., VOIGT_COLUMNS] + a[..., VOIGT_COLUMNS] * b[..., VOIGT_ROWS])
