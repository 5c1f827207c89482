"""From a model and a structure to its thermal conductivity, by the method that suits each temperature."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple, cast

from ase import Atoms

from symmforce.compute import Compute
from symmforce.data.bonds import is_metal
from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.guard import largest_uncertainty
from symmforce.options.conductivity import CONDUCTIVITY_GROUPS, ConductivityOptions, Method
from symmforce.options.declaring import choose
from symmforce.options.dynamics import GuardOptions
from symmforce.potential import Potential
from symmforce.runs.journal import Journal
from symmforce.workflows.conductivity.boltzmann import Unstable, refuse_missing_phono3py
from symmforce.workflows.conductivity.by_dynamics import Driven
from symmforce.workflows.conductivity.by_phonons import Phononic
from symmforce.workflows.conductivity.harmonic import STRONGLY_ANHARMONIC, Vibrating, at_rest, made_symmetric
from symmforce.workflows.conductivity.matter import Kind, Matter
from symmforce.workflows.conductivity.results import Conduction, ThermalConductivity
from symmforce.workflows.conductivity.sample import Conditions
from symmforce.workflows.opening import Files, Inputs, open_run
from symmforce.workflows.properties.bench import Workbench

logger = logging.getLogger(__name__)

PHONON_ATOMS = 24  # Dynamics is quicker for a crystal with more in its primitive cell.
FAR_OUTSIDE = 3.0  # Dynamics cannot run on structures of this many times the data's largest uncertainty.
LEEWAY = 1.2  # An error of over this many times the precision gets a note.


class Choice(NamedTuple):
    method: Method
    reason: str  # It completes "since".


def conductivity(
    model: Potential | FilePath,
    structure: Atoms | FilePath,
    report: FilePath | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Conduction:
    """Return what `symmforce conductivity --json` prints. `report` is an HTML page to write.

    The options are that command's flags. With a list of temperatures, `thermal_conductivity` is a list too.
    """
    temperatures = options.pop("temperature", None)
    is_series = isinstance(temperatures, Iterable) and not isinstance(temperatures, str)
    listed = list(temperatures) if is_series else [temperatures]
    if not listed:
        raise InputError("temperature must be a number, or a list with at least one")
    inputs, files = Inputs(model, [structure]), Files.with_page(report)
    with open_run(CONDUCTIVITY_GROUPS, options, inputs, files, resume, overwrite) as run:
        ((location, atoms),) = run.structures
        settings = [choose(ConductivityOptions, run.options | {"temperature": each}) for each in listed]
        matter = Matter.of(atoms, location)
        run.precise_evaluator(run.structures)  # It refuses what the model cannot take.
        compute, guard = Compute.choose(**run.options), run.choose(GuardOptions)
        found = find_conductivities(run.model, matter, settings, guard, compute, run.journal, is_series)
        if report:
            from symmforce.workflows.conductivity.page import sections  # It brings matplotlib.

            run.finish_with_page(report, sections(found))
    return found


def find_conductivities(
    model: Potential,
    matter: Matter,
    settings: Sequence[ConductivityOptions],
    guard: GuardOptions,
    compute: Compute,
    journal: Journal,
    is_series: bool,
) -> Conduction:
    """The `settings` differ in their temperature alone. Both methods run on the CPU."""
    compute = replace(compute.on_cpu(), neighbor_list="vesin")
    deadline = monotonic() + settings[0].time
    bench = Workbench(Evaluator(model, compute.precise()))
    notes = bench.committee.notes
    chooser = Chooser(bench, matter, settings[0])
    choices = {each.temperature: chooser.choose(each.temperature) for each in settings}
    found: dict[float, ThermalConductivity] = {}
    if harmonic := [temperature for temperature, choice in choices.items() if choice.method == "phonons"]:
        refuse_missing_phono3py()
        time = settings[0].time * len(harmonic) / len(choices)
        options = replace(settings[0], time=time, keep_cell=chooser.keeps_cell)
        phononic = Phononic(bench, chooser.crystal, harmonic, options, journal)
        reasons = [_announced(temperature, choices[temperature]) for temperature in harmonic]
        widenings = [bench.committee.widening([chooser.crystal])] * len(harmonic)
        try:
            found = dict(zip(harmonic, phononic.conductivities(reasons, widenings), strict=True))
        except Unstable as cause:
            if options.method:
                raise InputError(f"phonons give this crystal no conductivity, since {cause}") from None
            choices |= dict.fromkeys(harmonic, Choice("dynamics", str(cause)))
        notes += phononic.notes
    for options in settings:
        if (temperature := options.temperature) not in found:
            own_deadline = monotonic() + (deadline - monotonic()) / (len(choices) - len(found))
            conditions = Conditions(options, guard, compute, journal, own_deadline)
            reason = _announced(temperature, choices[temperature])
            driven = Driven(model, matter, bench.committee, conditions)
            found[temperature] = driven.conductivity(reason)
            notes += driven.notes
    ordered = [_with_note(found[each.temperature], each.precision) for each in settings]
    if is_metal(matter.atoms).all():
        notes.append("This is the heat that the atoms carry. In a metal, the electrons carry far more.")
    return Conduction(
        formula=matter.atoms.get_chemical_formula("metal", empirical=True),
        thermal_conductivity=ordered if is_series else ordered[0],
        notes=notes + bench.notes,
    )


def suits_phonons(matter: Matter) -> bool:
    return matter.kind is Kind.CRYSTAL and len(matter.atoms) <= PHONON_ATOMS


class Chooser:
    """It picks the method for each temperature. For phonons, it has the `crystal` at rest."""

    def __init__(self, bench: Workbench, matter: Matter, options: ConductivityOptions) -> None:
        self._bench = bench
        self._matter = matter
        self._method = options.method
        self.keeps_cell = options.keep_cell
        if options.method == "phonons" and matter.kind is not Kind.CRYSTAL:
            raise InputError(f"phonons need an ordered crystal, and this is a {matter.kind}")
        self._is_small = suits_phonons(matter)
        if options.method == "phonons" or (self._is_small and not options.method):
            self.crystal = self._known_crystal(options)
        if self._is_small and not options.method:
            self._vibrating = Vibrating.of(bench.evaluator, self.crystal)

    def _known_crystal(self, options: ConductivityOptions) -> Atoms:
        """Return it at rest. A model that has seen a single volume may relax the cell to one it has not."""
        bench, given = self._bench, self._matter.atoms

        def is_outside(atoms: Atoms) -> bool:
            return bool(bench.is_outside(largest_uncertainty(bench.evaluator.of(atoms))))

        crystal = at_rest(bench, given, options)
        if is_outside(crystal) and not is_outside(
            kept := at_rest(bench, given, replace(options, keep_cell=True))
        ):
            crystal, self.keeps_cell = kept, True
            bench.notes.append("The cell stays as it was given, since relaxing it leaves the model's data.")
        elif is_outside(crystal):
            advice = "`symmforce learn --task conductivity --init MODEL` labels what it needs"
            bench.notes.append(f"The crystal lies outside the model's data; {advice}.")
        return made_symmetric(crystal)

    def choose(self, temperature: float) -> Choice:
        if self._method:
            return Choice(self._method, "that was asked for")
        if self._matter.kind is not Kind.CRYSTAL:
            return Choice("dynamics", f"it is a {self._matter.kind}")
        if not self._is_small:
            return Choice("dynamics", f"its primitive cell has {len(self._matter.atoms)} atoms")
        if self._vibrating.modes.imaginary:
            return Choice("dynamics", "the crystal at rest has an imaginary phonon")
        share = self._vibrating.anharmonicity(temperature)
        if share <= STRONGLY_ANHARMONIC:
            return Choice("phonons", f"it is an ordered crystal whose forces are only {share:.0%} anharmonic")
        if self._bench.committee.novelty(self._vibrating.samples(temperature)) < FAR_OUTSIDE:
            return Choice("dynamics", f"the crystal's forces are {share:.0%} anharmonic")
        self._bench.notes.append(
            f"The model's data is too cold to tell whether phonons still hold at {temperature:g} K."
        )
        return Choice("phonons", "it is an ordered crystal, and the model's data is too cold for dynamics")


def _announced(temperature: float, choice: Choice) -> str:
    sentence = f"At {temperature:g} K the method is {choice.method}, since {choice.reason}."
    logger.info(sentence)
    return sentence


def _with_note(found: ThermalConductivity, precision: float) -> ThermalConductivity:
    share = cast(float, found.error) / abs(cast(float, found.value))
    if share <= LEEWAY * precision:
        return found
    return replace(found, note=f"its error is still {share:.0%}; --resume with more --time goes on")
