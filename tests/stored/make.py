"""Store a model and a half-done checkpoint. Run it once for each new format version.

PYTHONPATH=tests python tests/stored/make.py
"""

import json
from contextlib import suppress
from pathlib import Path

import ase.io
from helpers import alloy_frames

import symmforce
from symmforce.storage import FORMAT_VERSION
from symmforce.training.checkpoint import read_checkpoint


def stop_halfway(progress):
    if progress.fraction > 0.5:
        raise KeyboardInterrupt


folder = Path(__file__).with_name(f"v{FORMAT_VERSION}")
folder.mkdir()
ase.io.write(folder / "frames.xyz", alloy_frames(6, repeat=(1, 1, 1)))
sizes = {"radial": 4, "channels": 2, "l_max": 2, "shifts": 2, "products": 1, "hidden": 3, "layers": 2}
with suppress(KeyboardInterrupt):
    symmforce.train(
        folder / "frames.xyz",
        output=folder / "model.safetensors",
        epochs=20,
        report=False,
        progress=stop_halfway,
        **sizes,
    )
(folder / "model.history.csv").unlink()
models = {
    "model": folder / "model.safetensors",
    "checkpoint": read_checkpoint(folder / "model.checkpoint").model,
}
atoms = symmforce.read(folder / "frames.xyz")[0]
energies = {
    name: symmforce.SymmForceCalculator(model, dtype="float64", backend="reference").get_potential_energy(
        atoms
    )
    for name, model in models.items()
}
forces = symmforce.SymmForceCalculator(models["model"], dtype="float64", backend="reference").get_forces(
    atoms
)
expected = energies | {"epochs": 20, "forces": forces.ravel().tolist()}
(folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
