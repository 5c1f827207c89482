"""VASP's vasprun.xml."""

import math
from xml.etree.ElementTree import Element, ParseError, XMLPullParser

import numpy as np
from ase.constraints import FixScaled

from symmforce.data.formats.ase_io import detached
from symmforce.data.formats.outputs import vasp
from symmforce.data.formats.outputs.steps import (
    CUT_OFF,
    MACHINE_LEARNED,
    NO_ENERGY,
    NOT_SELF_CONSISTENT,
    UNCONVERGED,
    Job,
    Step,
    Steps,
)
from symmforce.data.formats.species import element_of_label
from symmforce.data.formats.text import numbered_lines, open_text, parse_real, parse_reals
from symmforce.errors import InputError

_CLIPPED_SYMBOLS = {"X": "Xe", "r": "Zr"}  # Some versions of VASP write these.


def read_vasprun(path: str) -> Steps:
    steps = Steps()
    document = None
    with open_text(path) as stream:
        for number, line in numbered_lines(stream, path):
            # Files that were joined hold several documents. The parser needs nothing before their root.
            _, root, rest = line.partition("<modeling>")
            if root:
                if document:
                    document.close()
                document = _Document(steps)
                line = root + rest
            try:
                if document:
                    document.feed(line, number)
            except ParseError:
                raise InputError(f"{path}, line {number}: the XML is damaged here") from None
            except ValueError as error:
                raise InputError(f"{path}, line {number}: {error}") from None
    if document:
        document.close()
    return steps


class _Document:
    """One job. Each section is read when it ends, and is then forgotten."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.parser: XMLPullParser = XMLPullParser(["start", "end"])
        self.open_tags: list[str] = []
        self.job = Job(pbc=[True] * 3)
        self.settings: dict[str, float] = {}
        self.constraints: list[FixScaled] = []
        self.is_finished = False
        self.unreadable: str | None = None  # one reason for all such steps, which names the first

    def feed(self, line: str, number: int) -> None:
        if self.is_finished:
            return
        self.parser.feed(line)
        for event, element in self.parser.read_events():  # type: ignore[misc]
            assert isinstance(element, Element)
            if event == "start":
                self.open_tags.append(element.tag)
                continue
            self.open_tags.pop()
            self.is_finished = not self.open_tags
            if len(self.open_tags) == 1:
                self._section(element, number)
                element.clear()

    def close(self) -> None:
        self.steps.is_cut_off |= not self.is_finished
        if "calculation" in self.open_tags:
            self.steps.left_out[CUT_OFF] += 1

    def _section(self, section: Element, number: int) -> None:
        if section.tag == "parameters":
            for name in ("NELM", "EDIFF", "ICHARG", "PSTRESS", "NELECT"):
                # The first NELM is that of the electronic loop. Response functions have another.
                if text := section.findtext(f".//i[@name='{name}']"):
                    self.settings[name] = parse_real(text)
        elif section.tag == "atominfo":
            self._atoms(section)
        elif section.get("name") == "initialpos":
            rows = section.iterfind("varray[@name='selective']/v")
            fixed = [[flag == "F" for flag in (row.text or "").split()] for row in rows]
            self.constraints = [FixScaled(atom, mask) for atom, mask in enumerate(fixed) if any(mask)]
        elif section.tag == "energy":  # The force field's steps stand outside of any calculation.
            self.steps.left_out[MACHINE_LEARNED] += 1
        elif section.tag == "calculation":
            self._add(section, number)

    def _atoms(self, section: Element) -> None:
        atoms = section.iterfind("array[@name='atoms']/set/rc")
        symbols = [row.findtext("c", "").strip() for row in atoms]
        self.job.numbers = [element_of_label(_CLIPPED_SYMBOLS.get(symbol, symbol)) for symbol in symbols]
        # The columns are the count, the element, the mass, the valence and the pseudopotential.
        types = section.findall("array[@name='atomtypes']/set/rc")
        if types and "NELECT" in self.settings:
            valence = sum(
                parse_real(row.findtext("c[1]", "")) * parse_real(row.findtext("c[4]", "")) for row in types
            )
            self.job.info["charge"] = round(valence - self.settings["NELECT"], 4)

    def _add(self, calculation: Element, number: int) -> None:
        try:
            step = self._step(calculation)
        except ValueError:
            self.unreadable = self.unreadable or f"with unreadable numbers (the first before line {number})"
            step = Step(fault=self.unreadable)
        count = len(self.steps.frames)
        self.steps.add(step, self.job)
        if self.constraints and len(self.steps.frames) > count:
            self.steps.frames[-1].set_constraint(self.constraints)
            self.steps.frames[-1] = detached(self.steps.frames[-1])

    def _step(self, calculation: Element) -> Step:
        total = calculation.find("energy")
        iterations = calculation.findall("scstep/energy")
        if fault := NO_ENERGY if total is None else self._fault(iterations):
            return Step(fault=fault)
        cell = _vectors(calculation, "structure/crystal/varray[@name='basis']")
        fractions = _vectors(calculation, "structure/varray[@name='positions']")
        stress = _vectors(calculation, "varray[@name='stress']")
        if cell is None or fractions is None:
            raise ValueError("no structure")
        self.job.cell = cell
        # This total includes the dispersion correction, which the iterations lack. It also includes p·V.
        pressure = -vasp.STRESS_PER_KBAR * self.settings.get("PSTRESS", 0.0)
        free_energy = _energy(total, "e_fr_energy") - pressure * float(abs(np.linalg.det(cell)))
        # VASP 5 writes a wrong e_0_energy into the total, so the smearing's share comes from the iterations.
        smearing = _energy(iterations[-1], "e_0_energy") - _energy(iterations[-1], "e_fr_energy")
        return Step(
            positions=fractions @ cell,
            energy=free_energy + smearing,
            free_energy=free_energy,
            forces=_vectors(calculation, "varray[@name='forces']"),
            stress=None if stress is None else stress * vasp.STRESS_PER_KBAR,
        )

    def _fault(self, iterations: list[Element]) -> str | None:
        if not iterations:
            return MACHINE_LEARNED
        if self.settings.get("ICHARG", 0) >= vasp.FIXED_DENSITY:
            return NOT_SELF_CONSISTENT
        energies = [_energy(iteration, "e_fr_energy") for iteration in iterations[-2:]]
        change = energies[1] - energies[0] if len(energies) == 2 else math.inf
        nelm = self.settings.get("NELM", math.inf)
        ediff = self.settings.get("EDIFF", vasp.DEFAULT_EDIFF)
        return UNCONVERGED if vasp.has_run_out(len(iterations), change, nelm, ediff) else None


def _energy(energies: Element | None, name: str) -> float:
    text = "" if energies is None else energies.findtext(f"i[@name='{name}']", "")
    return float(np.asarray_chkfinite(parse_real(text)))


def _vectors(parent: Element, path: str) -> np.ndarray | None:
    rows = [parse_reals(row.text or "") for row in parent.iterfind(f"{path}/v")]
    return np.asarray_chkfinite(rows).reshape(len(rows), 3) if rows else None
