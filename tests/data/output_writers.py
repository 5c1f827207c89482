"""Small outputs in the layout of each DFT code, written from results whose right values are known.

Each writer takes the steps of one job. A step is an `Atoms` with `energy` and `stress` in `info`, `forces` in
`arrays`, and `info["converged"]`.
"""

import numpy as np
from ase import Atoms
from ase.units import Bohr, GPa, Hartree, create_units

SMEARING = 0.02  # eV, by which the free energy lies below the energy
CELL = np.array([[6.0, 0, 0], [0.5, 6.5, 0], [0.25, -0.5, 7.0]])
ESPRESSO = create_units("2006")


def water_steps(count, periodic=True, seed=0):
    rng = np.random.default_rng(seed)
    steps = []
    for _ in range(count):
        positions = np.array([[2, 2, 2], [2.96, 2, 2], [1.76, 2.93, 2]]) + rng.normal(0, 0.03, (3, 3))
        atoms = Atoms("OH2", positions, cell=CELL if periodic else None, pbc=periodic)
        stress = rng.normal(0, 0.01, (3, 3))
        atoms.info.update(energy=rng.normal(-400, 1), stress=stress + stress.T, converged=True)
        atoms.arrays["forces"] = rng.normal(0, 1, (3, 3))
        steps.append(atoms)
    return steps


def row(values):
    return "".join(f"{value:16.9f}" for value in values)


def rows(values, before="", after=""):
    """One line for each row. `before` may hold the row's {n}umber, and the atom's {symbol} and {z}."""
    lines = []
    for index, line in enumerate(values):
        start = before.format(n=index + 1, symbol="OHH"[index], z=[8, 1, 1][index], axis="xyz"[index])
        lines.append(f" {start}{row(line)}{after}\n")
    return "".join(lines)


def outcar(steps, version="5.4.4"):
    text = (
        f" vasp.{version} complex\n" + 2 * " POTCAR:  PAW_PBE O_h 06Feb2004\n POTCAR:  PAW_PBE H 15Jun2001\n"
    )
    text += "   ions per type =   1   2\n   NELM = 3;  NELMIN= 2; NELMDL= -5\n"
    text += "   EDIFF  = 0.1E-05   stopping-criterion for ELM\n"
    for atoms in steps:
        for change in (1.0, 0.1, 1e-7 if atoms.info["converged"] else 1e-2):
            text += (
                f"----- Iteration 1( 1) -----\n total energy-change (2. order) :{-change:.7E}  ( 0.0E+00)\n"
            )
        text += "----- aborting loop because EDIFF is reached -----\n"
        text += vasp_results(atoms)
    return text + " General timing and accounting informations for this job:\n"


def vasp_results(atoms, mark=""):
    """The end of an ionic step. VASP's force field marks its own with ML."""
    energy = atoms.info["energy"]
    kbar = -10 / GPa * atoms.info["stress"][[0, 1, 2, 0, 1, 2], [0, 1, 2, 1, 2, 0]]
    return (
        f"  in kB {row(kbar)}\n      direct lattice vectors      reciprocal lattice vectors\n"
        + rows(np.hstack([atoms.cell, atoms.cell.reciprocal()]))
        + " POSITION          TOTAL-FORCE (eV/Angst)\n -----\n"
        + rows(np.hstack([atoms.positions, atoms.arrays["forces"]]))
        + f" -----\n  {mark}FREE ENERGIE OF THE ION-ELECTRON SYSTEM (eV)\n"
        + f"  free  energy {mark}  TOTEN  = {energy - SMEARING:.8f} eV\n\n"
        + f"  energy  without entropy= {energy + SMEARING:.8f}  energy(sigma->0) = {energy:.8f}\n"
    )


def vasprun(steps):
    def varray(name, values):
        return f'<varray name="{name}">\n{rows(values, "<v>", "</v>")}</varray>\n'

    def energies(energy):
        free = f'<i name="e_fr_energy">{energy - SMEARING}</i>'
        return f'<energy>\n{free}\n<i name="e_0_energy">{energy}</i>\n</energy>\n'

    text = '<?xml version="1.0" encoding="ISO-8859-1"?>\n<modeling>\n'
    text += '<parameters>\n<i name="NELM">3</i>\n<i name="EDIFF">0.000001</i>\n</parameters>\n'
    text += '<atominfo><array name="atoms"><set>\n'
    text += "".join(f"<rc><c>{symbol} </c><c>1</c></rc>\n" for symbol in "OHH")
    text += "</set></array></atominfo>\n"
    for atoms in steps:
        energy = atoms.info["energy"]
        text += "<calculation>\n"
        for offset in (1.0, 1e-7 if atoms.info["converged"] else 1e-2, 0.0):
            text += f"<scstep>\n{energies(energy + offset)}</scstep>\n"
        text += f"<structure>\n<crystal>\n{varray('basis', atoms.cell)}</crystal>\n"
        text += f"{varray('positions', atoms.get_scaled_positions())}</structure>\n"
        text += varray("forces", atoms.arrays["forces"]) + varray("stress", -10 / GPa * atoms.info["stress"])
        text += f"{energies(energy)}</calculation>\n"
    return text + "</modeling>\n"


def espresso(steps, is_hybrid=False):
    rydberg, bohr = ESPRESSO["Ry"], ESPRESSO["Bohr"]
    alat = 10 * bohr
    text = "     Program PWSCF v.7.3 starts on  2Feb2024\n     celldm(1)=  10.000000  celldm(2)=   0.000000\n"
    text += "     crystal axes: (cart. coord. in units of alat)\n" + rows(CELL / alat, "a({n}) = (", " )")
    text += "\n     site n.     atom                  positions (alat units)\n"
    text += rows(steps[0].positions / alat, "{n}  {symbol}  tau(   {n}) = (", " )")
    for atoms in steps:
        if atoms is not steps[0]:
            text += "ATOMIC_POSITIONS (crystal)\n" + rows(atoms.get_scaled_positions(), "{symbol}")
        text += "\n     Self-consistent Calculation\n"
        if not atoms.info["converged"]:
            text += "     convergence NOT achieved after 100 iterations: stopping\n"
            continue
        energy = atoms.info["energy"] / rydberg
        if is_hybrid:
            text += f"!    total energy = {energy + 1:.8f} Ry\n     EXX: now go back to refine exchange\n"
        text += f"!{'!' * is_hybrid}   total energy = {energy:.8f} Ry\n"
        text += "     Forces acting on atoms (cartesian axes, Ry/au):\n\n"
        text += rows(atoms.arrays["forces"] * bohr / rydberg, "atom {n} type 1  force =")
        text += "     The non-local contrib.  to forces\n" + rows(np.ones((3, 3)), "atom {n} type 1  force =")
        stress = -atoms.info["stress"] * bohr**3 / rydberg
        text += "    total   stress  (Ry/bohr**3)   (kbar)     P=  1.00\n" + rows(np.hstack([stress, stress]))
    return text + "   JOB DONE.\n"


def cp2k(steps, run_type="ENERGY_FORCE"):
    """The log, which shows the positions of the first step alone. `cp2k_trajectory` writes the others."""
    text = " CP2K| version string:   CP2K version 2023.2\n GLOBAL| Project name    water\n"
    text += f" GLOBAL| Run type    {run_type}\n"
    for name, vector in zip("abc", CELL, strict=True):
        text += f" CELL| Vector {name} [angstrom]: {row(vector)}  |{name}| = {np.linalg.norm(vector):.6f}\n"
    text += " MODULE QUICKSTEP: ATOMIC COORDINATES IN ANGSTROM\n\n Atom Kind Element X Y Z Z(eff) Mass\n"
    text += rows(steps[0].positions, "{n} 1 {symbol} {z}", "  1.0000  1.0079")
    for atoms in steps:
        text += "\n SCF WAVEFUNCTION OPTIMIZATION\n"
        if not atoms.info["converged"]:
            text += " *** WARNING in qs_scf.F:598 :: SCF run NOT converged ***\n"
        text += f" ENERGY| Total FORCE_EVAL ( QS ) energy [a.u.]: {atoms.info['energy'] / Hartree:.15f}\n"
        text += " ATOMIC FORCES in [a.u.]\n\n # Atom Kind Element X Y Z\n"
        text += rows(atoms.arrays["forces"] * Bohr / Hartree, "{n} 1 {symbol}") + " SUM OF ATOMIC FORCES\n"
        text += " STRESS| Analytical stress tensor [GPa]\n STRESS|  x  y  z\n"
        text += rows(-atoms.info["stress"] / GPa, "STRESS| {axis}")
    return text + "  **** **** ******  **  PROGRAM ENDED AT   2024-02-02\n"


def cp2k_trajectory(steps, vectors=lambda atoms: atoms.positions):
    comment = "3\n i = {}, time = 0.500, E = {:.10f}\n"
    frames = [
        comment.format(index, atoms.info["energy"] / Hartree) + rows(vectors(atoms), "{symbol}")
        for index, atoms in enumerate(steps)
    ]
    return "".join(frames)


def gaussian(steps, orientations=("Input", "Standard")):
    turn = np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0]])
    text = " Entering Gaussian System, Link 0=g16\n Charge =  0 Multiplicity = 1\n"
    for atoms in steps:
        for name in orientations:
            positions = atoms.positions if name == "Input" else (atoms.positions - 2) @ turn
            text += (
                f"    {name} orientation:\n -----\n Center Atomic Atomic Coordinates (Angstroms)\n -----\n"
            )
            text += rows(positions, "{n} {z} 0") + " -----\n"
        if not atoms.info["converged"]:
            text += " >>>>>>>>>> Convergence criterion not met.\n"
        text += f" SCF Done:  E(RB3LYP) = {atoms.info['energy'] / Hartree:.9f}  A.U. after 9 cycles\n"
        text += " ***** Axes restored to original set *****\n Center Atomic Forces (Hartrees/Bohr)\n -----\n"
        text += rows(atoms.arrays["forces"] * Bohr / Hartree, "{n} {z}") + " -----\n"
    return text + " Normal termination of Gaussian 16\n"


def orca(steps):
    text = "      * O   R   C   A *\n"
    for atoms in steps:
        text += "CARTESIAN COORDINATES (ANGSTROEM)\n-----\n" + rows(atoms.positions, "{symbol}")
        text += "\n-----\nSCF SETTINGS\n Total Charge   Charge   ....   0\n"
        if not atoms.info["converged"]:
            text += "   *  SCF NOT CONVERGED AFTER 125 CYCLES  *\n"
        text += (
            f"FINAL SINGLE POINT ENERGY {atoms.info['energy'] / Hartree:.12f}\nCARTESIAN GRADIENT\n-----\n"
        )
        text += rows(-atoms.arrays["forces"] * Bohr / Hartree, "{n} {symbol} :") + "Norm of the gradient\n"
    return text + "   ****ORCA TERMINATED NORMALLY****\n"


def castep(steps):
    text = " |  Materials Studio CASTEP version 23.1  |\n"
    text += "   Real Lattice(A)    Reciprocal Lattice(1/A)\n" + rows(np.hstack([CELL, CELL]))
    for atoms in steps:
        energy = atoms.info["energy"]
        text += " x  Element  Atom  Fractional coordinates of atoms  x\n x  Number  u  v  w  x\n"
        text += rows(atoms.get_scaled_positions(), "x {symbol} {n}", " x") + " xxxxx\nSCF loop  Energy\n"
        if not atoms.info["converged"]:
            text += "*Warning* max. SCF cycles performed but system has not reached the groundstate.\n"
        else:
            text += f"Final energy, E = {energy + SMEARING:.8f} eV\n"
            text += f"Final free energy (E-TS) = {energy - SMEARING:.8f} eV\n"
            text += f"NB est. 0K energy (E-0.5TS) = {energy:.8f} eV\n"
        text += " ***** Forces *****\n * Cartesian components (eV/A) *\n *  x  y  z  *\n"
        text += rows(atoms.arrays["forces"], "* {symbol} {n}", " *") + " *****\n"
        text += " ***** Stress Tensor *****\n * Cartesian components (GPa) *\n *  x  y  z  *\n"
        text += rows(atoms.info["stress"] / GPa, "* {axis}", " *")
    return text + "Finalisation time   =   0.02 s\n"


def aims(steps):
    text = "  Invoking FHI-aims ...\n  | Unit cell:\n" + rows(CELL, "|")
    text += "  | Atomic structure:\n  |  Atom  x [A]  y [A]  z [A]\n"
    text += rows(steps[0].positions, "| {n}: Species {symbol}")
    for atoms in steps:
        energy = atoms.info["energy"]
        if atoms is not steps[0]:
            text += "  Updated atomic structure:\n" + rows(CELL, "lattice_vector")
            text += rows(atoms.positions, "atom", " H")
        text += "  Begin self-consistency loop: Initialization.\n"
        text += "  Self-consistency cycle converged.\n" if atoms.info["converged"] else ""
        text += "  |  Analytical stress tensor - Symmetrized  |\n" + rows(
            atoms.info["stress"], "| {axis}", " |"
        )
        text += f"  | Total energy uncorrected : {energy + SMEARING:.14E} eV\n"
        text += f"  | Total energy corrected : {energy:.14E} eV\n"
        text += f"  | Electronic free energy : {energy - SMEARING:.14E} eV\n"
        text += "  Total atomic forces (unitary forces cleaned) [eV/Ang]:\n"
        text += rows(atoms.arrays["forces"], "| {n}") + "  -----\n"
    return text + "  Have a nice day.\n"


def ml_ab(steps):
    def section(title, body):
        return f"=====\n  {title}\n-----\n{body}"

    text = " 1.0 Version\n" + section("The number of configurations", f"  {len(steps)}\n")
    for number, atoms in enumerate(steps, 1):
        kbar = -10 / GPa * atoms.info["stress"]
        text += f"*****\n  Configuration num.  {number}\n"
        text += section("The number of atom types", "  2\n") + section("The number of atoms", "  3\n")
        text += section("Atom types and atom numbers", "  O  1\n  H  2\n")
        text += section("Primitive lattice vectors (ang.)", rows(atoms.cell))
        text += section("Atomic positions (ang.)", rows(atoms.positions))
        text += section("Total energy (eV)", f"  {atoms.info['energy']}\n")
        text += section("Forces (eV ang.^-1)", rows(atoms.arrays["forces"]))
        text += section("Stress (kbar)", f"  XX YY ZZ\n-----\n{row(kbar.diagonal())}\n")
        text += f"-----\n  XY YZ ZX\n-----\n{row(kbar[[0, 1, 2], [1, 2, 0]])}\n"
    return text
