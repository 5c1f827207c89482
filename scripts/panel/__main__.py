"""The standing panel: what `learn` gives with its defaults for unlike systems, beside the teachers' own
figures.

    python -m scripts.panel FOLDER [--only crystals Cu-melt]

It needs `lammps[mpi]`, tblite, sevenn and sella. FOLDER keeps each system's run, and the teachers' own
figures for the next time. A figure is right within 3%, 20 meV or 10 cm⁻¹. A cost is the sum of atoms² over
the calls.
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import numpy as np

import symmforce
from scripts.panel import crystals, melts, molecules, reactions
from scripts.panel.case import Case, Row
from scripts.teachers import Counted

KINDS = {"crystals": crystals, "melts": melts, "reactions": reactions, "molecules": molecules}


def run(name: str, case: Case, folder: Path, seed: int) -> tuple[list[Row], int]:
    teacher, began = Counted(case.teacher()), time.perf_counter()
    output = folder / f"{name}.safetensors"
    try:
        model = symmforce.learn(case.start(), teacher, output, task=case.task, overwrite=True, seed=seed)
        record = model.metadata["learning"]
        answer = record["answer"]
    except (symmforce.SimulationError, symmforce.InputError, KeyError) as error:
        print(f"{name}: fails at a cost of {teacher.cost:,}: {error}", flush=True)
        return [Row("all", np.nan, 1.0, is_flagged=True)], teacher.cost
    seconds = time.perf_counter() - began
    if not (kept := folder / f"{name}.direct.json").exists():
        direct = Counted(case.teacher())
        kept.write_text(json.dumps(case.direct(direct, output, answer) | {"cost": direct.cost}))
    theirs = json.loads(kept.read_text())
    rows = case.rows(answer, theirs)
    wrong = [row for row in rows if not row.is_right]
    print(
        f"{name}: {len(rows) - len(wrong)} of {len(rows)} right; {record['stopped']}",
        f"with {record['labels']} labels in {seconds:.0f} s; cost {teacher.cost:,}"
        + (f", directly {theirs['cost']:,}" if case.task == "properties" else ""),
        *(f"| {row}" for row in (wrong if len(rows) > 2 else rows)),
        flush=True,
    )
    return rows, teacher.cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=list(KINDS), help="kinds or systems")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    warnings.simplefilter("ignore")
    found = [
        run(name, case, options.folder, options.seed)
        for kind, module in KINDS.items()
        for name, case in module.CASES.items()
        if kind in options.only or name in options.only
    ]
    rows = [row for rows, _ in found for row in rows]
    silent = sum(not row.is_right and not row.is_flagged for row in rows)
    print(
        f"Score: {np.mean([row.is_right for row in rows]):.1%} of {len(rows)} figures are right,",
        f"and {silent} are wrong without saying so, at a cost of {sum(cost for _, cost in found):,}.",
    )


if __name__ == "__main__":
    main()
