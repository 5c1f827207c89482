"""The function that exports for `pair_style mliap unified` call as LAMMPS loads them."""


def pair_style(*_: object) -> None:
    raise SystemExit(
        "SymmForce no longer runs this export. Convert it: symmforce export OLD.lammps -o model.so"
    )
