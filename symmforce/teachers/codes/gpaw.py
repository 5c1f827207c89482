"""GPAW with plane waves, in this process."""

from functools import cache
from inspect import signature
from typing import Any

from symmforce.errors import InputError
from symmforce.teachers.codes.code import SMEARING, Code, Job

MOLECULAR_SMEARING = {"name": "fermi-dirac", "width": 0.01}
# GPAW names these functionals by their parts in libxc, and comes with no datasets for them.
FUNCTIONALS = {"pbesol": "GGA_X_PBE_SOL+GGA_C_PBE_SOL"}
OURS = {"mode": "cutoff", "kpts": "kspacing", "charge": "the start's charge", "txt": "the calls' folders"}


class Gpaw(Code):
    """Settings other than `kspacing` and `cutoff` are GPAW's own keywords."""

    implemented_properties = [*Code.implemented_properties, "dipole"]  # noqa: RUF012
    cutoffs = 250.0, 320.0, 400.0, 500.0, 630.0, 800.0, 1000.0, 1250.0
    usual_cutoff = 500.0

    def __init__(self, **settings: Any) -> None:
        from gpaw.dft import Parameters

        super().__init__(**{"xc": "PBE"} | settings)
        for name in settings.keys() - {"kspacing", "cutoff"}:
            if name in OURS:
                raise InputError(f"GPAW's {name} cannot be set, since it follows from {OURS[name]}")
            if name not in signature(Parameters).parameters:
                raise InputError(f"GPAW has no setting {name!r}")

    @property
    def takes_cold_smearing(self) -> bool:
        return "occupations" not in self.parameters

    def compute(self, job: Job) -> dict[str, Any]:
        from gpaw import GPAW

        atoms, own = job.atoms, dict(self.parameters)
        atoms.set_initial_magnetic_moments(moments := job.moments())
        arguments = {
            "occupations": _smearing(job) | {"fixmagmom": job.has_fixed_spin and bool(moments.any())},
            # The energy's error is of second order in the density's, and that of the forces of first.
            "convergence": {"density": 1e-4 if job.is_averaged else 1e-5},
            "symmetry": {"tolerance": 1e-5},  # A file's positions are rounded.
            **{name: value for name, value in own.items() if name not in ("kspacing", "cutoff")},
            "xc": FUNCTIONALS.get(str(own["xc"]).lower(), own["xc"]),
            "mode": {"name": "pw", "ecut": job.cutoff},
            "kpts": job.mesh.points() if job.mesh.is_shifted else {"size": job.mesh.size, "gamma": True},
            "charge": job.state.charge,
        }
        if "setups" not in arguments and arguments["xc"] in FUNCTIONALS.values():
            arguments["setups"] = {each: _dataset(each, arguments["xc"]) for each in set(atoms.symbols)}
        with (job.folder / "gpaw.txt").open("w", encoding="utf-8") as log:
            atoms.calc = GPAW(**arguments, txt=log)
            results = {
                "forces": atoms.get_forces(),
                "energy": atoms.get_potential_energy(),
                "free_energy": atoms.get_potential_energy(force_consistent=True),
            }
            if job.is_molecule:
                results["dipole"] = atoms.get_dipole_moment()
            else:
                results["stress"] = atoms.get_stress()
            if moments.any():
                results["magmoms"] = atoms.get_magnetic_moments()
            atoms.calc = None  # It writes its last lines as it goes.
        return results


def _smearing(job: Job) -> dict[str, Any]:
    if job.is_molecule:
        return MOLECULAR_SMEARING
    if job.cold_smearing:
        return {"name": "marzari-vanderbilt", "width": job.cold_smearing}
    return {"name": "methfessel-paxton", "order": 0, "width": SMEARING}  # That is a Gaussian.


@cache
def _dataset(symbol: str, functional: str) -> Any:
    """Generate an element's PAW dataset, with the parameters of GPAW's own."""
    from gpaw.atom.configurations import parameters
    from gpaw.atom.generator import Generator

    return Generator(symbol, functional, txt=None).run(write_xml=False, **parameters[symbol])
