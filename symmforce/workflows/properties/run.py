"""`properties`, of a crystal or of a molecule."""

from pathlib import Path
from typing import Any

from ase import Atoms

from symmforce.data.electrons import check_electrostatics, likely_state
from symmforce.data.formats.writing import write_structures
from symmforce.data.geometry import filled_directions, unboxed
from symmforce.dynamics.start import starting_atoms
from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.limits import MAX_MOLECULE_ATOMS
from symmforce.options.learning import FigureOptions
from symmforce.options.relaxation import PROPERTIES_GROUPS, CrystalOptions, MoleculeOptions
from symmforce.potential import Potential
from symmforce.runs.journal import beside
from symmforce.teachers.states import in_state
from symmforce.workflows.opening import Files, Inputs, open_run
from symmforce.workflows.properties.bench import Workbench
from symmforce.workflows.properties.crystal import crystal_properties
from symmforce.workflows.properties.molecule import molecule_properties
from symmforce.workflows.properties.page import sections
from symmforce.workflows.properties.results import CrystalProperties, MoleculeProperties
from symmforce.workflows.properties.symmetry import bulk_crystal
from symmforce.workflows.structures import moved_to


def properties(
    model: Potential | FilePath,
    crystal: Atoms | FilePath,
    report: FilePath | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> CrystalProperties | MoleculeProperties:
    """What `symmforce properties --json` prints, for a crystal or for a molecule in its place.

    `report` is an HTML page to write, with a molecule's conformers beside it. The options are that command's
    flags. Here `dtype` defaults to float64.
    """
    conformers_file = beside(report, "conformers.xyz")
    files = Files.with_page(report, conformers_file)
    with open_run(PROPERTIES_GROUPS, options, Inputs(model, [crystal]), files, resume, overwrite) as run:
        settings, temperature = run.choose(CrystalOptions), run.choose(MoleculeOptions).temperature
        wanted = run.choose(FigureOptions).wanted()
        ((location, given),) = run.structures
        atoms = crystal_or_molecule(given, location)
        if not atoms.pbc.any() and list(state := likely_state(atoms)) in run.model.metadata.get("states", []):
            atoms = in_state(atoms, state._asdict())
        bench = Workbench(run.precise_evaluator([(location, atoms)]), run.journal)
        found = (
            crystal_properties(bench, atoms, settings, location, wanted)
            if atoms.pbc.any()
            else molecule_properties(bench, atoms, temperature)
        )
        if conformers_file and isinstance(found, MoleculeProperties):
            write_structures(conformers_file, conformer_frames(atoms, found))
        if report:
            title = (
                found.formula if isinstance(model, Potential) else f"{found.formula} by {Path(model).name}"
            )
            run.finish_with_page(report, sections(found, atoms), title)
    return found


def crystal_or_molecule(atoms: Atoms, location: str) -> Atoms:
    """Return a bulk crystal, or a free molecule or atom without its box. Anything else is refused."""
    if not len(atoms) or filled_directions(atoms).any():
        return bulk_crystal(atoms, location)
    if len(atoms) > MAX_MOLECULE_ATOMS:
        raise InputError(
            f"{location}: a molecule of {len(atoms):,} atoms is past the limit of {MAX_MOLECULE_ATOMS}"
        )
    molecule = unboxed(starting_atoms(atoms, location))
    for name in ("move_mask", "momenta"):
        molecule.arrays.pop(name, None)
    check_electrostatics(molecule, location)
    charge, multiplicity = likely_state(molecule)
    electrons = molecule.numbers.sum() - round(charge)
    if multiplicity < 1 or (electrons + multiplicity) % 2 != 1:
        raise InputError(
            f"{location}: {electrons} electrons cannot have a spin with 2S + 1 = {multiplicity:g}"
        )
    return molecule


def conformer_frames(molecule: Atoms, found: MoleculeProperties) -> list[Atoms]:
    frames = [moved_to(molecule, each.positions) for each in found.conformers]
    for atoms, each in zip(frames, found.conformers, strict=True):
        atoms.info |= {"symmforce_energy": found.energy + each.energy, "population": each.population or 0.0}
    return frames
