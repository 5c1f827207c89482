"""PySCF's Kohn–Sham DFT for molecules, in this process."""

from typing import Any

from ase import Atoms, units

from symmforce.errors import InputError
from symmforce.teachers.codes.code import Code, Job

# On a coarser grid than this level's, the energy changes as a molecule turns, which spoils its soft modes.
DEFAULTS = {"xc": "PBE", "basis": "def2-SVP", "grid": 4, "density_fit": True, "disp": None}


class Pyscf(Code):
    implemented_properties = ["energy", "forces", "dipole"]  # noqa: RUF012

    def __init__(self, **settings: Any) -> None:
        from pyscf.dft.libxc import parse_xc

        if unknown := sorted(settings.keys() - DEFAULTS.keys()):
            raise InputError(f"pyscf has no setting {unknown[0]!r}; it has {', '.join(DEFAULTS)}")
        super().__init__(**DEFAULTS | settings)
        parse_xc(self.parameters["xc"])

    def refuse_unfit(self, atoms: Atoms) -> None:
        if atoms.pbc.any():
            raise InputError(
                "pyscf takes molecules with no periodic cell; for others, use gpaw or a template"
            )

    def compute(self, job: Job) -> dict[str, Any]:
        from pyscf import dft, gto

        settings, atoms = self.parameters, self.atoms
        assert atoms is not None
        self.refuse_unfit(atoms)
        basis = settings["basis"]
        molecule = gto.M(
            atom=list(zip(atoms.symbols, atoms.positions, strict=True)),
            basis=basis,
            # The def2 sets leave the cores from rubidium on to a potential.
            ecp={atom.symbol: basis for atom in atoms if atom.number > 36 and "def2" in str(basis).lower()},
            charge=round(job.state.charge),
            spin=round(job.state.multiplicity) - 1,
            verbose=0,
        )
        field = dft.KS(molecule, xc=settings["xc"])
        field = field.density_fit() if settings["density_fit"] else field
        field.grids.level = settings["grid"]
        field.disp = settings["disp"]
        field.chkfile = None
        field.kernel()
        if not field.converged:
            field = field.newton().run(field.make_rdm1()).undo_soscf()
        if not field.converged:
            raise RuntimeError("the calculation did not converge")
        gradient = field.nuc_grad_method()
        gradient.grid_response = True  # The forces are then the energy's exact slope.
        return {
            "energy": field.e_tot * units.Hartree,
            "forces": -gradient.kernel() * units.Hartree / units.Bohr,
            "dipole": field.dip_moment(unit="AU", verbose=0) * units.Bohr,
        }
