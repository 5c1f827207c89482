"""An input of CP2K as a template."""

import re
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ase import Atoms, units

from symmforce.data.formats.text import parse_real
from symmforce.teachers.codes.code import SMEARING, Job
from symmforce.teachers.codes.template import Template, last_number

USUAL_CUTOFF = 280.0  # CP2K takes this many Ry if its input names none.
CUTOFF_UNITS = {"ry": units.Ry, "hartree": units.Hartree, "ev": 1.0}


@dataclass
class Section:
    name: str
    argument: str = ""
    lines: list[str] = field(default_factory=list)
    sections: list["Section"] = field(default_factory=list)

    def all(self, name: str) -> list["Section"]:
        return [section for section in self.sections if section.name == name]

    def __truediv__(self, name: str) -> "Section":
        """Return the subsection of this name, which is added if there is none."""
        if not self.all(name):
            self.sections.append(Section(name))
        return self.all(name)[0]

    def get(self, *keywords: str) -> str | None:
        """Return what follows the first of these keywords that the section has."""
        rows = ([*line.split(maxsplit=1), ""] for line in self.lines)
        return next((row[1] for row in rows if row[0].upper() in keywords), None)

    def set(self, **values: object) -> None:
        self.drop(*values)
        self.lines += [f"{keyword} {value}" for keyword, value in values.items()]

    def drop(self, *names: str) -> None:
        self.lines = [line for line in self.lines if line.split()[0].upper() not in names]
        self.sections = [section for section in self.sections if section.name not in names]

    def written(self) -> list[str]:
        lines = list(self.lines)
        for each in self.sections:
            inner = (f"  {line}" for line in each.written())
            lines += [f"&{each.name} {each.argument}".strip(), *inner, f"&END {each.name}"]
        return lines


class Cp2k(Template):
    program = "cp2k.psmp"
    arguments = "-i cp2k.inp > cp2k.out"
    output = "cp2k.out"
    last_words = "PROGRAM ENDED AT"

    def parse(self) -> None:
        self.root = Section("")
        open_sections, variables = [self.root], dict[str, str]()
        for number, raw in enumerate(self.text.splitlines(), 1):
            line = re.sub(r"\$\{?(\w+)\}?", lambda name: variables.get(name[1].upper(), name[0]), raw)
            if not (line := re.sub(r"[!#].*", "", line).strip()):
                continue
            word, rest, *_ = *line.split(maxsplit=1), ""
            if word.upper() == "@SET":
                name, value, *_ = *rest.split(maxsplit=1), "", ""
                variables[name.upper()] = value
            elif word.startswith("@"):
                raise self.refusal(f"line {number} has {word}; give the input that `cp2k --echo` makes of it")
            elif word.upper() == "&END":
                if len(open_sections) == 1:
                    raise self.refusal(f"line {number} ends a section that has not begun")
                open_sections.pop()
            elif word.startswith("&"):
                open_sections[-1].sections.append(section := Section(word[1:].upper(), rest))
                open_sections.append(section)
            elif word.upper().endswith("FILE_NAME") and self.located(name := rest.strip("\"'")).is_file():
                open_sections[-1].lines.append(f'{word} "{self.located(name)}"')
            else:
                open_sections[-1].lines.append(line)
        if len(open_sections) > 1 or len(self.root.all("FORCE_EVAL")) != 1:
            raise self.refusal("needs one section FORCE_EVAL, and an &END for each section")
        dft = self.root / "FORCE_EVAL" / "DFT"
        try:
            *unit, cutoff = ((dft / "MGRID").get("CUTOFF") or str(USUAL_CUTOFF)).split()
            self.usual_cutoff = parse_real(cutoff) * CUTOFF_UNITS["".join(unit).strip("[]").lower() or "ry"]
            if charge := parse_real(dft.get("CHARGE") or "0"):
                self.parameters["charge"] = charge
            if (multiplicity := parse_real(dft.get("MULTIPLICITY", "MULTIP") or "1")) > 1:
                self.parameters["multiplicity"] = multiplicity
        except (ValueError, KeyError):
            raise self.refusal("its CUTOFF, CHARGE or MULTIPLICITY is no plain number") from None

    def inputs(self, job: Job) -> dict[str, str]:
        root, (cell, rotation) = deepcopy(self.root), job.atoms.cell.standard_form()
        root.drop("MOTION", "EXT_RESTART", "VIBRATIONAL_ANALYSIS")
        (root / "GLOBAL").set(RUN_TYPE="ENERGY_FORCE", PRINT_LEVEL="MEDIUM")
        forces = root / "FORCE_EVAL"
        forces.set(STRESS_TENSOR="ANALYTICAL")
        forces.drop("PRINT")
        (forces / "PRINT").sections += [Section("FORCES", "ON"), Section("STRESS_TENSOR", "ON")]
        self._set_electrons(forces / "DFT", job)
        subsystem = forces / "SUBSYS"
        labels = self._set_kinds(subsystem, forces / "DFT", job)
        subsystem.drop("CELL", "COORD", "TOPOLOGY", "VELOCITY", "COLVAR")
        (subsystem / "CELL").set(A=_row(cell[0]), B=_row(cell[1]), C=_row(cell[2]))
        places = job.atoms.positions @ rotation.T
        (subsystem / "COORD").lines = [f"{name} {_row(at)}" for name, at in zip(labels, places, strict=True)]
        return {"cp2k.inp": "\n".join([*root.written(), ""])}

    def results_of(self, job: Job, found: Atoms, output: str) -> dict[str, Any]:
        results, (_, rotation) = super().results_of(job, found, output), job.atoms.cell.standard_form()
        results["forces"] = results["forces"] @ rotation
        if "stress" in results:
            results["stress"] = rotation.T @ results["stress"] @ rotation
        return results | {"absolute_magmom": last_number(r"Integrated absolute spin density *:", output)}

    def _set_electrons(self, dft: Section, job: Job) -> None:
        dft.drop("KPOINTS", "POISSON", "MULTIP", "WFN_RESTART_FILE_NAME", "RESTART_FILE_NAME")
        dft.set(CHARGE=round(job.state.charge))
        if job.state.multiplicity > 1:
            dft.drop("LSD", "SPIN_POLARIZED")
            dft.set(MULTIPLICITY=round(job.state.multiplicity), UKS="T")
        (dft / "MGRID").set(CUTOFF=f"{job.cutoff / units.Ry:.2f}")
        cycle = dft / "SCF"
        if (cycle.get("SCF_GUESS") or "").upper() == "RESTART":
            cycle.drop("SCF_GUESS")
        size = " ".join(map(str, job.mesh.size))
        if job.mesh.is_shifted:  # CP2K shifts a mesh whose middle is at Γ.
            middle = " ".join(
                f"{(shift + (count - 1) / 2) / count:.10f}" for count, shift in zip(*job.mesh, strict=True)
            )
            (dft / "KPOINTS").set(SCHEME=f"MACDONALD {size} {middle}", FULL_GRID="T")
        elif max(job.mesh.size) > 1:
            (dft / "KPOINTS").set(SCHEME=f"MONKHORST-PACK {size}")
        else:
            return
        cycle.drop("OT", "OUTER_SCF")  # The orbital transformation takes no k-points.
        cycle.set(ADDED_MOS=max(10, len(job.atoms)), MAX_SCF=200)
        if not cycle.all("MIXING"):
            (cycle / "MIXING").set(METHOD="BROYDEN_MIXING")
        if not cycle.all("SMEAR"):  # A Fermi function is twice as wide as a Gaussian of the same eV.
            (cycle / "SMEAR").set(METHOD="FERMI_DIRAC", ELECTRONIC_TEMPERATURE=round(SMEARING / 2 / units.kB))

    def _set_kinds(self, subsystem: Section, dft: Section, job: Job) -> list[str]:
        """Give the section a kind for each element and moment, and return each atom's label."""
        given = subsystem.all("KIND")
        subsystem.drop("KIND")
        moments = job.atoms.get_initial_magnetic_moments().round(2) * (not job.has_fixed_spin)
        pairs = list(zip(job.atoms.symbols, moments.tolist(), strict=True))
        names: dict[tuple[str, float], str] = {}
        for symbol, moment in dict.fromkeys(pairs):
            own = [kind for kind in given if (kind.get("ELEMENT") or kind.argument).capitalize() == symbol]
            if not own or (len(own) > 1 and not moments.any()):
                raise self.refusal(f"needs one section KIND of {symbol}, or initial moments in the start")
            kind = deepcopy(own[0])
            kind.argument = names[symbol, moment] = (
                f"{symbol}{sum(each == symbol for each, _ in names) or ''}"
            )
            kind.set(ELEMENT=symbol)
            if moments.any():
                kind.drop("BS")
                kind.set(MAGNETIZATION=moment)
                dft.drop("LSD", "SPIN_POLARIZED")
                dft.set(UKS="T")
            subsystem.sections.append(kind)
        return [names[pair] for pair in pairs]


def _row(vector: np.ndarray) -> str:
    return " ".join(f"{number:.10f}" for number in vector)
