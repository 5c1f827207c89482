"""VASP's INCAR as a template, with the POTCAR beside it."""

import re
from io import StringIO
from typing import Any

import numpy as np
from ase import Atoms
from ase.io.vasp import write_vasp

from symmforce.data.formats.text import parse_real, read_text
from symmforce.teachers.codes.code import SMEARING, Job
from symmforce.teachers.codes.kpoints import Mesh
from symmforce.teachers.codes.template import Template, last_number

SINGLE_POINT = {"IBRION": "-1", "NSW": "0", "ISIF": "2", "ISTART": "0", "ICHARG": "2"}
NO_LARGE_FILES = {"LWAVE": ".FALSE.", "LCHARG": ".FALSE."}
OF_ONE_CELL = re.compile(r"KSPACING|KGAMMA|NBANDS|NG[XYZ]F?|MAGMOM|NUPDOWN|DIPOL|ML_.*")
OF_EACH_SPECIES = "LDAUL", "LDAUU", "LDAUJ", "RWIGS", "ROPT", "POMASS"
STRESS_MARGIN = 1.3  # Without ENCUT, the cutoff is this many times the largest ENMAX, as stresses need.


class Vasp(Template):
    program = "vasp_std"
    arguments = "> vasp.out"
    output = "OUTCAR"
    last_words = "General timing and accounting"

    def parse(self) -> None:
        text = re.sub(r"[!#].*", "", self.text).replace("\\\n", " ")
        self.tags = {
            name.upper(): value.strip() for name, value in re.findall(r"([\w/]+)\s*=([^;\n]*)", text)
        }
        if "NELECT" in self.tags:
            raise self.refusal("has NELECT, which holds for one cell; give the start a charge in its place")
        if not (file := self.located("POTCAR")).is_file():
            raise self.refusal("needs a POTCAR beside it, with each element once")
        self.potentials = read_text(str(file))
        self.datasets: dict[str, str] = {}
        for dataset in re.findall(r"(?s).*?End of Dataset[^\n]*\n?", self.potentials):
            if (
                not (title := re.search(r"TITEL\s*=\s*\S+\s+([A-Z][a-z]?)", dataset))
                or title[1] in self.datasets
            ):
                raise self.refusal("needs a POTCAR that has each element once, with its TITEL")
            self.datasets[title[1]] = dataset
        largest = max(map(float, re.findall(r"ENMAX\s*=\s*([\d.]+)", self.potentials)), default=0)
        self.usual_cutoff = self._numbers("ENCUT")[0] if "ENCUT" in self.tags else STRESS_MARGIN * largest

    def inputs(self, job: Job) -> dict[str, str]:
        if lacking := sorted(set(job.atoms.symbols) - self.datasets.keys()):
            raise self.refusal(f"the POTCAR beside it has no {lacking[0]}")
        is_present = [symbol in job.atoms.symbols for symbol in self.datasets]
        tags = {name: value for name, value in self.tags.items() if not OF_ONE_CELL.fullmatch(name)}
        tags |= SINGLE_POINT | NO_LARGE_FILES | {"ENCUT": f"{job.cutoff:g}"}
        tags.setdefault("EDIFF", "1e-7")
        if "ISMEAR" not in tags or self._numbers("ISMEAR")[0] < -1:  # Tetrahedra give a metal wrong forces.
            tags |= {"ISMEAR": "0", "SIGMA": f"{SMEARING:g}"}
        for name in tags.keys() & OF_EACH_SPECIES:
            if len(values := self._numbers(name)) != len(is_present):
                raise self.refusal(
                    f"{name} needs a value for each of the POTCAR's {len(is_present)} elements"
                )
            tags[name] = " ".join(f"{value:g}" for value in np.compress(is_present, values))
        order = self._order(job)
        tags |= self._spin(job, order)
        if job.state.charge:
            valences = [last_number(r"ZVAL\s*=", self.datasets[symbol]) or 0 for symbol in job.atoms.symbols]
            tags["NELECT"] = f"{sum(valences) - job.state.charge:.10g}"
        atoms = job.atoms[order]
        if atoms.cell.handedness < 0:  # VASP refuses such a cell, and its opposite is the same lattice.
            atoms.cell = -atoms.cell.array
        write_vasp(poscar := StringIO(), atoms)
        return {
            "INCAR": "".join(f"{name} = {value}\n" for name, value in tags.items()),
            "POSCAR": poscar.getvalue(),
            "KPOINTS": _kpoints(job.mesh),
            "POTCAR": "".join(text for symbol, text in self.datasets.items() if symbol in job.atoms.symbols),
        }

    def results_of(self, job: Job, found: Atoms, output: str) -> dict[str, Any]:
        results = super().results_of(job, found, output)
        results["forces"] = results["forces"][np.argsort(self._order(job))]
        results["magmom"] = last_number(r"number of electron +\S+ +magnetization +(?=[-\d])", output)
        if "magnetization (x)" in output:
            rows = re.findall(r"(?m)^ *\d+ .* (-?\d+\.\d+) *$", output.rpartition("magnetization (x)")[2])
            results["absolute_magmom"] = sum(abs(float(row)) for row in rows[: len(found)])
        return results

    def _spin(self, job: Job, order: np.ndarray) -> dict[str, str]:
        gives_moments = "initial_magmoms" in job.atoms.arrays or job.has_fixed_spin
        own = self._numbers("MAGMOM") if "MAGMOM" in self.tags else [0.0]
        if any("T" in self.tags.get(name, "").upper() for name in ("LSORBIT", "LNONCOLLINEAR")):
            raise self.refusal("is noncollinear, which needs a calculator of your own, as FILE.py:NAME")
        if min(own) < 0 < max(own) and not gives_moments:
            raise self.refusal(
                "has a MAGMOM for its own cell; give the start those moments as initial_magmoms"
            )
        moments = job.moments()
        is_polarized = "ISPIN" in self.tags and self._numbers("ISPIN")[0] == 2
        if not moments.any() or not (gives_moments or is_polarized):
            return {}
        tags = {"ISPIN": "2", "LORBIT": "10", "MAGMOM": " ".join(f"{each:.3g}" for each in moments[order])}
        return tags | ({"NUPDOWN": f"{job.state.multiplicity - 1:g}"} if job.has_fixed_spin else {})

    def _order(self, job: Job) -> np.ndarray:
        """Return the atoms' indices in the order of the POTCAR."""
        return np.argsort([list(self.datasets).index(symbol) for symbol in job.atoms.symbols], kind="stable")

    def _numbers(self, name: str) -> list[float]:
        """Return a tag's values, with 2*0.6 written out. VASP takes any words after them as a remark."""
        words = re.match(r"[-+\d.eEdD*,\s]*(?<![eEdD])(?!\S)", self.tags[name] + " ")
        numbers = []
        try:
            for word in words[0].replace(",", " ").split() if words else ():
                count, _, value = word.rpartition("*")
                numbers += [parse_real(value)] * int(count or 1)
        except ValueError:
            numbers = []
        if not numbers:
            raise self.refusal(f"{name} must be numbers, not {self.tags[name]!r}")
        return numbers


def _kpoints(mesh: Mesh) -> str:
    if not mesh.is_shifted:
        return f"mesh\n0\nGamma\n{' '.join(map(str, mesh.size))}\n"
    rows = [f"{x:.10f} {y:.10f} {z:.10f} 1\n" for x, y, z in mesh.points()]
    return f"shifted mesh\n{len(rows)}\nReciprocal\n{''.join(rows)}"
