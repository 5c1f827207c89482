"""Messages about declared units that leave something in doubt."""

from collections.abc import Iterator

from symmforce.data.labelling.candidates import Findings
from symmforce.data.labelling.declared_units import Declarations
from symmforce.data.units import Conversion, conversion
from symmforce.options.reading import ReadOptions


def doubts_about(
    declared: Declarations, units: Conversion, findings: Findings, options: ReadOptions
) -> Iterator[str]:
    for text in declared.unknown:
        yield f"the unit in {text} is unknown, and was not applied; name it with a unit option"
    if not declared.factors:
        return
    named = conversion(options)
    for quantity in ("energy", "length", "stress"):
        is_overruled = abs(getattr(units, quantity) / getattr(named, quantity) - 1) > 1e-6
        if getattr(options, f"{quantity}_unit") and is_overruled:
            yield f"declares its own unit of {quantity}, so --{quantity}-unit was not applied to it"
    energy = findings.chosen.get("energy")
    forces = findings.chosen.get("forces")
    # Energies in Hartree come with forces in Hartree/Bohr as often as in Hartree/Å.
    if energy and forces and units.factor(energy.key, "energy") != named.energy:
        is_settled = {forces.key.lower(), "forces", "length"}.intersection(declared.factors)
        if not is_settled:
            yield (
                "declares the unit of its energy but not of its forces, which were taken in units of "
                f"{units.factor(forces.key, 'forces'):.4g} eV/Å; declare it, as in force_unit=Hartree/Bohr"
            )
