"""The local stage: from an atom's edges to its features, and from those to an energy."""

from dataclasses import dataclass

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
        density = self._density_of(batch)
        features = self.mlp.standardized(self._invariants_of(density, batch), batch.element)
        hidden = self.mlp.last_hidden(features, batch.element, self.mixing)
        energies = self.mlp.read_out(features, hidden, batch.element, self.mixing)
        return Sites(sites.energies + energies, features, density, hidden)

    def raw_features(self, batch: Batch) -> Tensor:
        """(atoms, features), before they are standardised."""
        return self._invariants_of(self._density_of(batch), batch)

    def standard_features(self, batch: Batch) -> Tensor:
        return self.mlp.standardized(self.raw_features(batch), batch.element)

    def _density_of(self, batch: Batch) -> Tensor:
        edges = Edges(batch.first, batch.pair, self.fade, self.sizes.cutoff, self.sizes.l_max)
        return self.density(batch.vectors, self.radial(self.mixing.own()), edges)

    def _invariants_of(self, density: Tensor, batch: Batch) -> Tensor:
        return self.invariants(density, self.mixing.low_rank()[batch.element])
