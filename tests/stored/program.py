"""A user's program for the release of format version 2. It must keep working as it stands, so do not edit it.

It runs in an empty folder, and writes its results there. v2/program.json holds those of that release.
"""

import json
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import ase.io
import numpy as np
import torch

import symmforce
import symmforce.triton_kernels
from symmforce.data.batch import Batch, Neighborhoods
from symmforce.ops.backends import Compute
from symmforce.simulation.lammps import pair_style

stored = Path(__file__).with_name("v2")
file, data = stored / "model.safetensors", stored / "frames.xyz"
frames, results = symmforce.read(data, energy_key="energy", energy_unit="eV"), {}
atoms = frames[0].copy()
results["labels"] = [
    frames[0].get_potential_energy(),
    *frames[0].get_forces().ravel(),
    *frames[0].get_stress(),
]

model = symmforce.load(file, device="cpu").double()
assert isinstance(model, symmforce.Potential) and isinstance(model, torch.nn.Module)
assert (model.elements, model.numbers, model.sizes.hidden) == (["Cu", "Au"], (29, 79), 3)
results["cutoff"] = model.cutoff
results["stored error"] = model.metadata["errors"]["train"]["forces"]["rmse"]
results["descriptors"] = model.descriptors(atoms)
results |= {f"predict {name}": value for name, value in model.predict(frames, backend="reference")[1].items()}

calculator = symmforce.SymmForceCalculator(file, "cpu", "float64", 1, "auto", "vesin", 1e6, "raise")
for name in ("energy", "free_energy", "energies", "forces", "stress", "stresses", "uncertainty"):
    results[name] = calculator.get_property(name, atoms)
results["uncertainty in results"] = calculator.results["uncertainty"]
results["hessian"] = calculator.get_hessian(atoms)

compute = Compute.choose(device="cpu", dtype="float64")
parts = [
    Neighborhoods.around(each, model.numbers, model.cutoff, compute, place="mine") for each in frames[:2]
]
parts[1] = Neighborhoods(
    parts[1].element, parts[1].counts, parts[1].neighbor, parts[1].pair, parts[1].vectors
)
batch = Batch.join(parts, compute.device)
batch = Batch(
    batch.frames, batch.frame, batch.element, batch.first, batch.neighbor, batch.pair, batch.vectors
)
energies, forces, strain_gradients = vars(model(batch)).values()
(batch.sum_by_frame(energies).sum() + forces.square().sum() + strain_gradients.square().sum()).backward()
results |= {f"gradient in {name}": parameter.grad for name, parameter in model.named_parameters()}
vectors = batch.vectors.clone().requires_grad_()
slope = torch.autograd.grad(model.site_energies(replace(batch, vectors=vectors)).sum(), vectors)[0]
results["slope by centre"] = torch.zeros_like(forces).index_add(0, batch.center, slope)
results["reference forces"] = model(batch, backend="reference").forces

layer = symmforce.G1Layer(n_features=4, cutoff=5.0, charge=2.0, seed=0).double()
results["g1"] = layer(torch.linspace(1, 6, 12, dtype=torch.float64).view(2, 6))
results["picked"] = symmforce.select(model, frames, count=3, output="picked.xyz", dtype="float64")

seen = []
settings = {"steps": 20, "timestep": 2, "interval": 10, "dtype": "float64", "device": "cpu"}
results["nve"] = symmforce.md(model, atoms, "nve.xyz", progress=seen.append, **settings).positions
results["logged energy"] = seen[-1].latest.total_eV
assert seen[-1].fraction == 1 and seen[-1].ns_per_day > 0
assert len(ase.io.read("nve.xyz", ":")) == 3

options = {"epochs": 4, "seed": 1, "energy_weight": 10, "stress_weight": 0, "zbl": False, "preset": "g1"}
fitted = symmforce.train(frames[1:], frames[:1], output="new.safetensors", progress=seen.append, **options)
assert seen[-1].latest.forces_rmse > 0 and seen[-1].latest.energy_rmse > 0 and seen[-1].seconds_left == 0
assert fitted.metadata["errors"]["valid"]["frames"] == 1
assert all(Path(f"new.{ending}").exists() for ending in ("checkpoint", "history.csv", "report.html"))
symmforce.train(data, init=fitted, epochs=1).save("tuned.safetensors")
try:
    symmforce.train(frames, epoch=1)
except symmforce.InputError as error:
    results["refused"] = isinstance(error, ValueError)
assert issubclass(symmforce.UncertaintyError, symmforce.SimulationError)
assert issubclass(symmforce.DataWarning, Warning) and issubclass(symmforce.UncertaintyWarning, Warning)

results["half cutoff"] = pair_style(file.read_bytes(), {"dtype": "float32", "threads": 1}).rcutfac
assert pickle.loads((stored / "model.lammps").read_bytes()).element_types[:2] == ["Cu", "Au"]
command = [sys.executable, "-m", "symmforce", "test", file, data, "--json", "--dtype", "float64"]
table = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
results["errors"] = [
    table[label][kind] for label in ("energy", "forces", "stress") for kind in ("rmse", "mae")
]

plain = {name: value.detach() if torch.is_tensor(value) else value for name, value in results.items()}
Path("program.json").write_text(
    json.dumps({name: np.asarray(value).tolist() for name, value in plain.items()})
)
