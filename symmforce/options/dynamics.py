"""The options of `md`, and of what acts on a simulation from outside."""

from dataclasses import dataclass
from typing import Literal

from symmforce.options.declaring import CellFreedom, Counts, OnResume, Vector, option


@dataclass(frozen=True)
class DynamicsOptions:
    """A simulation."""

    on_resume = OnResume.CHANGEABLE

    steps: int = option(1000, "Steps of the whole run, a resumed part included.", 0, 1e15)
    timestep: float | None = option(
        None, "In fs. Default: as the start's stiffest vibration allows.", 1e-6, 1e3
    )
    temperature: float | None = option(None, "In K: of the thermostat, or in NVE of the start.", 0, 1e7)
    final_temperature: float | None = option(
        None, "In K: the thermostat goes to it at a steady rate.", 0, 1e7
    )
    ensemble: Literal["csvr", "mixed", "langevin", "nve"] | None = option(
        None, "Default: with a temperature, csvr for bulk matter and mixed for a molecule; or else nve."
    )
    friction: float = option(0.01, "Of the thermostat, in 1/fs.", 1e-9, 1e3)
    pressure: float | None = option(None, "In GPa: it adds a barostat.", -1e3, 1e4)
    cell: CellFreedom | None = option(None, "What the barostat changes. Default: isotropic.")
    barostat_time: float = option(
        1000.0, "In fs: the volume's relaxation time at a modulus of 10 GPa and 10 Å³ per atom.", 1e-6, 1e15
    )
    free_center: bool | None = option(
        None, "Let the centre of mass move. Default: only if it does so in NVE."
    )
    repeat: Counts | None = option(
        None, "Copies of the start along each cell vector.", 1, 1e4, OnResume.FIXED
    )
    interval: int = option(100, "Steps between frames of the trajectory.", 1, 1e15)
    log_interval: int | None = option(None, "Steps between rows of the log. Default: as --interval.", 1, 1e15)
    sample_interval: int | None = option(
        None, "Steps between samples for spectra and viscosity; 0 takes none. Default: as needed.", 0, 1e15
    )
    dipole_interval: int | None = option(None, "Steps between rows of a log of the dipole.", 1, 1e15)
    heat_interval: int | None = option(None, "Steps between rows of a log of the heat current.", 1, 1e15)
    seed: int = option(0, "Seed of the starting velocities and the thermostat.", 0, 2**63 - 1)
    swap: str | None = option(None, "Elements whose atoms trade places, by Monte Carlo.")
    inner_steps: int | None = option(
        None,
        "Steps that a small twin takes for each of the model's; 1 takes no twin. Default: by a trial.",
        1,
        100,
    )

    @property
    def thermostat(self) -> bool:
        return self.temperature is not None and self.ensemble != "nve"


@dataclass(frozen=True)
class BiasOptions:
    """What another program adds to the forces."""

    on_resume = OnResume.CHANGEABLE

    plumed: str | None = option(None, "An input file of PLUMED, which then biases and watches the run.")


@dataclass(frozen=True)
class PrecisionOptions:
    """How long a run goes on."""

    on_resume = OnResume.CHANGEABLE

    precision: float | None = option(
        None,
        "The error to reach: a share of the diffusion or of a task's answer, or with --swap of the order.",
        1e-4,
        1,
    )


@dataclass(frozen=True)
class GuardOptions:
    """What to do about atoms that the model does not know."""

    on_resume = OnResume.CHANGEABLE

    max_uncertainty: float | None = option(
        None, "In eV/Å, for any one atom. Default: limits that follow from the model's data.", 0, 1e9
    )
    on_uncertain: Literal["warn", "raise"] | None = option(
        None, "Past the limit: warn once, or stop. Default: stop, but warn at a --max-uncertainty."
    )


@dataclass(frozen=True)
class DielectricOptions:
    """What a model with charges may not have learned."""

    on_resume = OnResume.CHANGEABLE

    dielectric_constant: float | None = option(
        None, "ε∞, for the dipoles and Born charges of bulk matter.", 1, 1e4
    )


@dataclass(frozen=True)
class FieldOptions(DielectricOptions):
    """What acts on a model with charges from outside."""

    on_resume = OnResume.CHANGEABLE

    electric_field: Vector | None = option(None, "A uniform field in V/Å, along x, y and z.")
