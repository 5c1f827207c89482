"""Melting points, beside the temperature that a solid and its liquid settle at in LAMMPS."""

from functools import partial
from pathlib import Path

from ase.build import bulk

from scripts.panel.case import Case, Row, row_of
from scripts.teachers import lammps_file, lammps_teacher

COEXISTENCE = """
units metal
lattice {lattice} {a}
region box block 0 {counts[0]} 0 {counts[1]} 0 {counts[2]}
create_box 1 box
create_atoms 1 box
pair_style {style}
pair_coeff * * {file} {symbol}
neighbor 1 bin
neigh_modify every 5 delay 0
timestep 0.004
velocity all create {kelvin} 1
fix all all npt temp {kelvin} {kelvin} 0.1 aniso 0 0 1
run 1000
unfix all
region half block INF INF INF INF {half} INF
group half region half
fix half half npt temp {hot} {hot} 0.1 z 0 0 1 dilate half
run 800
fix half half npt temp {kelvin} {kelvin} 0.1 z 0 0 1 dilate half
run 400
unfix half
fix all all npt temp {kelvin} {kelvin} 0.1 aniso 0 0 1
run 400
unfix all
fix all all nph aniso 0 0 1
run 6000
variable kelvin equal temp
fix mean all ave/time 10 1200 20600 v_kelvin
run 12000
"""
COUNTS = {"fcc": (6, 6, 16), "bcc": (8, 8, 20), "hcp": (8, 5, 16)}


def by_coexistence(style: str, file: str, symbol: str, lattice: str, a: float, kelvin: float) -> float:
    """Half of a long cell is melted near `kelvin`, and the whole then runs at constant enthalpy."""
    import lammps

    counts, program = COUNTS[lattice], lammps.lammps(cmdargs=["-log", "none", "-screen", "none"])
    state = {"kelvin": kelvin, "hot": 2 * kelvin, "half": counts[2] / 2, "counts": counts}
    program.commands_string(
        COEXISTENCE.format(style=style, file=lammps_file(file), symbol=symbol, lattice=lattice, a=a, **state)
    )
    return program.extract_fix("mean", 0, 0)


def rows(answer: dict, theirs: dict) -> list[Row]:
    return [
        row_of(answer, "melting_point", "melting point", answer["melting_point"]["value"], theirs["kelvin"])
    ]


def case(style: str, file: str, symbol: str, lattice: str, a: float, kelvin: float) -> Case:
    def direct(_: object, __: Path, ___: dict) -> dict:
        return {"kelvin": by_coexistence(style, file, symbol, lattice, a, kelvin)}

    return Case("melt", partial(bulk, symbol), partial(lammps_teacher, style, file, symbol), direct, rows)


CASES = {
    "Cu-melt": case("eam/alloy", "Cu_mishin1.eam.alloy", "Cu", "fcc", 3.61, 1330),
    "Al-melt": case("eam/fs", "Al_mm.eam.fs", "Al", "fcc", 4.05, 930),
    "Fe-melt": case("eam/fs", "Fe_mm.eam.fs", "Fe", "bcc", 2.87, 1780),
    "Mg-melt": case("eam/fs", "Mg_mm.eam.fs", "Mg", "hcp", 3.2, 920),
}
