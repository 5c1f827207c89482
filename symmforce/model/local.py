"""The local stage: from an atom's edges to its features, and from those to an energy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from symmforce.data.batch import Batch
from symmforce.model.architecture import Architecture
from symmforce.model.density import Density, Edges
from symmforce.model.elements import ElementMixing
from symmforce.model.invariants import Invariants
from symmforce.model.mlp import AtomicMLP
from symmforce.model.radial import RadialFunctions
from symmforce.model.stage import Sites


@dataclass(frozen=True)
class LocalStage:
    """E_i = MLP(invariants(density_i)), where the density sums over the neighbours within one cutoff."""

    sizes: Architecture
    mixing: ElementMixing
    radial: RadialFunctions
    invariants: Invariants
    mlp: AtomicMLP
    fade: Tensor  # (pairs,) Å, below which a neighbour fades out of the density
    density: Density

    def __call__(self, batch: Batch, sites: Sites) -> Sites:
        features = self.standard_features(batch)
        return Sites(sites.energies + self.mlp(features, batch.element, self.mixing), features)

    def raw_features(self, batch: Batch) -> Tensor:
        """(atoms, features), before they are standardised."""
        edges = Edges(batch.first, batch.pair, self.fade, self.sizes.cutoff, self.sizes.l_max)
        density = self.density(batch.vectors, self.radial(self.mixing.own()), edges)
        return self.invariants(density, self.mixing.low_rank()[batch.element])

    def standard_features(self, batch: Batch) -> Tensor:
        return self.mlp.standardized(self.raw_features(batch), batch.element)

    def energy_without_neighbors(self) -> Tensor:
        """(elements,) eV"""
        element = torch.arange(len(self.mlp.mean), device=self.fade.device)
        features = self.mlp.standardized(torch.zeros_like(self.mlp.mean), element)
        return self.mlp(features, element, self.mixing)
