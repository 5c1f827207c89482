"""The options of `relax`, `properties` and `barrier`."""

from dataclasses import dataclass

from symmforce.options.compute import ComputeOptions
from symmforce.options.declaring import CellFreedom, OnResume, option
from symmforce.options.dynamics import GuardOptions
from symmforce.options.free_energy import FreeEnergyOptions, WindowOptions
from symmforce.options.learning import FigureOptions, TeacherOptions
from symmforce.options.reading import ReadOptions


@dataclass(frozen=True)
class RelaxOptions:
    """A search for the nearest minimum."""

    fmax: float = option(0.01, "In eV/Å: the largest force, and virial per atom in eV, to end at.", 1e-9, 1e3)
    cell: CellFreedom | None = option(None, "What of the cell relaxes too. Default: full under --pressure.")
    pressure: float | None = option(None, "In GPa.", -1e3, 1e4)
    steps: int = option(500, "Force calls after which a frame is given up.", 0, 1e9)

    @property
    def freedom(self) -> CellFreedom | None:
        """`cell`, or its default."""
        return self.cell or (None if self.pressure is None else "full")


@dataclass(frozen=True)
class CrystalOptions:
    """How a crystal's properties are found."""

    on_resume = OnResume.FIXED

    symprec: float = option(0.01, "In Å: how far atoms may lie from their symmetric places.", 1e-8, 1)
    supercell: float = option(14.0, "In Å: the least width of supercells and slabs.", 3, 100)
    max_temperature: float = option(1000.0, "In K: of the heat capacity and the thermal expansion.", 300, 1e4)


@dataclass(frozen=True)
class MoleculeOptions:
    """How a molecule's properties are found."""

    on_resume = OnResume.FIXED

    temperature: float = option(298.15, "In K: of a molecule's populations and free energy.", 1, 1e4)


@dataclass(frozen=True)
class BarrierOptions:
    """A path over a saddle."""

    on_resume = OnResume.CHANGEABLE

    temperature: float = option(300.0, "In K: of the rate.", 1, 1e5)
    images: int | None = option(
        None, "Of the path, between its ends. Default: as its length needs.", 1, 100, OnResume.FIXED
    )
    isotope: str | None = option(None, "Mass numbers of elements or of single atoms, as H=2 or H=2,C0=13.")
    precision: float | None = option(
        None,
        "In eV. Default: 1e-7 for the saddle and the ends, and about 0.005 for a free energy.",
        1e-12,
        1,
    )

    @property
    def point_precision(self) -> float:
        """The stationary points' energies are found within these eV."""
        return self.precision or 1e-7


BARRIER_GROUPS = (
    BarrierOptions,
    FreeEnergyOptions,
    WindowOptions,
    GuardOptions,
    TeacherOptions,
    ReadOptions,
    ComputeOptions,
)
PROPERTIES_GROUPS = CrystalOptions, FigureOptions, MoleculeOptions, ReadOptions, ComputeOptions
