"""An input of Quantum ESPRESSO's pw.x as a template.

ASE's writer numbers the species anew for each structure, which would give a template's Hubbard U to another
element. So the species are kept here, each with all that the template says of it.
"""

import re
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.data import chemical_symbols

from symmforce.data.formats.species import element_of_label
from symmforce.data.formats.text import parse_real
from symmforce.teachers.codes.code import SMEARING, Job
from symmforce.teachers.codes.template import Template, last_number

QUOTED = r"""'[^'\n]*'|"[^"\n]*\""""
NAMELIST = re.compile(rf"""^\s*&(\w+)((?:{QUOTED}|[^/'"])*)/""", re.MULTILINE)
ENTRY = re.compile(
    rf"""(\w+(?:\s*\([^)]*\))?)\s*=((?:{QUOTED}|[^='"])*?)(?=[\s,]+\w+\s*(?:\([^)]*\))?\s*=|\Z)"""
)
REPLACED_CARDS = "ATOMIC_POSITIONS K_POINTS CELL_PARAMETERS ATOMIC_VELOCITIES CONSTRAINTS ATOMIC_FORCES"
CARDS = f"ATOMIC_SPECIES HUBBARD OCCUPATIONS SOLVENTS ADDITIONAL_K_POINTS {REPLACED_CARDS}".split()
# These keys hold only for the template's own cell, or for a run that goes on from another.
OF_ONE_CELL = re.compile(
    r"celldm.*|[abc]|cos(ab|ac|bc)|space_group|nbnd|nr[123][sb]?|restart_mode|starting(wfc|pot)|wfcdir"
)
OF_A_SPECIES = re.compile(r"((?:starting_|hubbard_|angle|london_)\w*\((?:\d+,)*)(\d+)\)")
# A starting magnetisation is a share of the valence electrons, of which there are about these.
VALENCE = 10.0


class Espresso(Template):
    program = "pw.x"
    arguments = "-in pw.in > pw.out"
    output = "pw.out"
    last_words = "JOB DONE"

    def parse(self) -> None:
        text = re.sub(rf"({QUOTED})|[!#].*", lambda match: match[1] or "", self.text)
        self.namelists: dict[str, dict[str, str]] = {"control": {}, "system": {}, "electrons": {}} | {
            name.lower(): {re.sub(r"\s", "", key).lower(): value.strip(" ,\n\t") for key, value in entries}
            for name, entries in ((name, ENTRY.findall(body)) for name, body in NAMELIST.findall(text))
        }
        self.cards: dict[str, list[str]] = {}
        lines: list[str] = []
        for line in filter(None, map(str.strip, NAMELIST.sub("", text).splitlines())):
            if (name := re.split(r"\W", line)[0].upper()) in CARDS:
                lines = self.cards[name] = []
            lines.append(line)
        system = self.namelists["system"]
        self.species = [row.split() for row in self.cards.get("ATOMIC_SPECIES", [])[1:]]
        if "ecutwfc" not in system or not self.species or any(len(row) != 3 for row in self.species):
            raise self.refusal(
                "needs ecutwfc, and a card ATOMIC_SPECIES with a name, a mass and a file in each row"
            )
        if "OCCUPATIONS" in self.cards or re.search(r"(?im)^\s*V\s|hubbard_v", text):
            raise self.refusal("gives occupations or a Hubbard V, which hold for its own cell alone")
        self.usual_cutoff = self._number("ecutwfc") * units.Ry
        if charge := self._number("tot_charge"):
            self.parameters["charge"] = charge
        if unpaired := self._number("tot_magnetization"):
            self.parameters["multiplicity"] = abs(unpaired) + 1

    def inputs(self, job: Job) -> dict[str, str]:
        lists = {
            name: {
                key: value for key, value in self.namelists[name].items() if not OF_ONE_CELL.fullmatch(key)
            }
            for name in ("control", "system", "electrons")
        }
        control, system, electrons = lists.values()
        control |= {"calculation": "'scf'", "tprnfor": ".true.", "tstress": ".true."}
        control |= {"outdir": "'.'", "disk_io": "'none'"}
        if "pseudo_dir" in control:
            folder = str(self.located(control["pseudo_dir"][1:-1])).replace("'", "''")
            control["pseudo_dir"] = f"'{folder}'"
        electrons.setdefault("conv_thr", f"{1e-9 * len(job.atoms):.1e}")
        if "smearing" not in system.get("occupations", "").lower():
            system |= {"occupations": "'smearing'", "smearing": "'gaussian'"}
            system["degauss"] = f"{SMEARING / units.Ry:.5f}"
        for name in system.keys() & {"ecutwfc", "ecutrho", "ecutfock"}:
            system[name] = f"{self._number(name) * job.cutoff / self.usual_cutoff:.4f}"
        system |= {"ibrav": "0", "nat": str(len(job.atoms)), "tot_charge": f"{job.state.charge:g}"}
        if job.mesh.is_shifted:  # Otherwise pw.x adds the points' images under the lattice's symmetry.
            system["nosym"] = ".true."
        labels, cards = self._species(job, system)
        lines = []
        for name, entries in lists.items():
            lines += [f"&{name}", *(f"  {key} = {value}" for key, value in entries.items()), "/"]
        lines += [*cards, "CELL_PARAMETERS angstrom", *map(_row, job.atoms.cell), "ATOMIC_POSITIONS angstrom"]
        lines += [f"{label} {_row(place)}" for label, place in zip(labels, job.atoms.positions, strict=True)]
        if job.mesh.is_shifted:
            points = job.mesh.points()
            lines += ["K_POINTS crystal", str(len(points)), *(f"{_row(point)} 1" for point in points)]
        else:
            lines += ["K_POINTS automatic", " ".join(map(str, job.mesh.size)) + " 0 0 0"]
        return {"pw.in": "\n".join(lines) + "\n"}

    def results_of(self, job: Job, found: Atoms, output: str) -> dict[str, Any]:
        return super().results_of(job, found, output) | {
            "magmom": last_number("total magnetization +=", output),
            "absolute_magmom": last_number("absolute magnetization +=", output),
        }

    def _species(self, job: Job, system: dict[str, str]) -> tuple[list[str], list[str]]:
        """Put the job's species into `system`, and return each atom's label and the cards that are kept."""
        own = {key: system.pop(key) for key in list(system) if OF_A_SPECIES.fullmatch(key)}
        gives_moments = "initial_magmoms" in job.atoms.arrays or job.has_fixed_spin
        moments = job.moments().round(2) if gives_moments else np.zeros(len(job.atoms))
        kinds = list(zip(job.atoms.symbols, moments.tolist(), strict=True))
        names: dict[tuple[str, float], str] = {}
        species, hubbard = ["ATOMIC_SPECIES"], self.cards.get("HUBBARD", [])[:1]
        for number, (symbol, moment) in enumerate(dict.fromkeys(kinds), 1):
            index = self._nearest_species(symbol, moment if gives_moments else None)
            old, mass, file = self.species[index - 1]
            name = names[symbol, moment] = f"{symbol}{sum(each == symbol for each, _ in names) or ''}"
            species.append(f"{name} {mass} {file}")
            for key, value in own.items():
                if (match := OF_A_SPECIES.fullmatch(key)) and int(match[2]) == index:
                    system[f"{match[1]}{number})"] = value
            if moments.any():
                system[f"starting_magnetization({number})"] = f"{np.clip(moment / VALENCE, -0.9, 0.9):g}"
            rows = (
                re.subn(rf"(?<=\s){re.escape(old)}-", f"{name}-", row)
                for row in self.cards.get("HUBBARD", [])
            )
            hubbard += [row for row, count in rows if count]
        system["ntyp"] = str(len(names))
        if moments.any() and "t" not in system.get("noncolin", "").lower():
            system["nspin"] = "2"
        if job.has_fixed_spin and system.get("nspin") == "2":
            system["tot_magnetization"] = f"{job.state.multiplicity - 1:g}"
        cards = species + hubbard * (len(hubbard) > 1) + self.cards.get("SOLVENTS", [])
        return [names[kind] for kind in kinds], cards

    def _nearest_species(self, symbol: str, moment: float | None) -> int:
        """Return the number of the template's species of this element whose magnetisation is most alike."""
        try:
            elements = [chemical_symbols[element_of_label(name)] for name, _, _ in self.species]
        except ValueError as error:
            raise self.refusal(f"in ATOMIC_SPECIES, {error}") from None
        numbers = [number for number, element in enumerate(elements, 1) if element == symbol]
        if not numbers:
            raise self.refusal(f"has no species of {symbol}; add it to ATOMIC_SPECIES")
        if len(numbers) > 1 and moment is None:
            raise self.refusal(
                f"has several species of {symbol}; give the start initial moments to choose by"
            )
        gaps = [
            self._number(f"starting_magnetization({number})") - (moment or 0) / VALENCE for number in numbers
        ]
        return numbers[int(np.abs(gaps).argmin())]

    def _number(self, key: str) -> float:
        try:
            return parse_real(self.namelists["system"].get(key, "0"))
        except ValueError as error:
            raise self.refusal(f"at {key}, {error}") from None


def _row(vector: np.ndarray) -> str:
    return " ".join(f"{number:.10f}" for number in vector)
