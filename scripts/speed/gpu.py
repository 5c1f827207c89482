"""The GPU's speed beside the CPU's, as a Markdown table. It needs no data.

    python -m scripts.speed.gpu
    TRITON_INTERPRET=1 python -m scripts.speed.gpu --tiny      # proves the script, and measures nothing

The models are fitted to silicon that springs hold together, which has the real one's neighbours.
"""

import argparse
from collections.abc import Callable
from time import perf_counter

import numpy as np
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator

import symmforce
from scripts.speed.layer import make_step
from symmforce.data.neighbors import find_neighbors
from symmforce.training.dataset import load_dataset
from symmforce.training.loop import trainer_for
from symmforce.training.plan import Plan
from symmforce.training.start import new_model

TINY_SIZES = {"radial": 2, "channels": 2, "l_max": 1, "shifts": 1, "products": 0, "hidden": 3, "cutoff": 3.0}
CPU = {"device": "cpu", "backend": "numba"}


def silicon(copies: int) -> Atoms:
    return bulk("Si", cubic=True).repeat(copies)


def labelled(copies: int, count: int) -> list[Atoms]:
    """Rattled crystals, with springs to the first and the second neighbours."""
    ideal, rng, frames = silicon(copies), np.random.default_rng(0), []
    center, neighbor, rest = find_neighbors(ideal, 4.0)
    lengths = np.linalg.norm(rest, axis=1)
    stiffness = np.where(lengths < 3, 8.0, 1.0)
    for _ in range(count):
        moves = rng.normal(0, rng.uniform(0.03, 0.15), (len(ideal), 3))
        vectors = rest + moves[neighbor] - moves[center]
        distances = np.linalg.norm(vectors, axis=1)
        forces = np.zeros_like(moves)
        np.add.at(forces, center, (stiffness * (1 - lengths / distances))[:, None] * vectors)
        frames.append(atoms := Atoms(ideal, positions=ideal.positions + moves))
        atoms.calc = SinglePointCalculator(
            atoms, energy=stiffness @ (distances - lengths) ** 2 / 4, forces=forces
        )
    return frames


def md_rate(model: symmforce.Potential, copies: int, steps: int, **options: object) -> float:
    """Atom-steps in a second, after the first fifth of the run."""
    marks, atoms = [], silicon(copies)

    def mark(now: object) -> None:
        if now.latest.step >= steps // 5:
            marks.append((now.latest.step, perf_counter()))

    symmforce.md(
        model, atoms, steps=steps, interval=max(1, steps // 5), temperature=300, progress=mark, **options
    )
    done, seconds = np.subtract(marks[-1], marks[0])
    return len(atoms) * done / seconds


def training_rate(frames: list[Atoms], steps: int, **options: object) -> float:
    """Atoms in a second, with all frames in each batch. They are late steps, which seldom move a basis."""
    given = options | {"batch_size": len(frames), "epochs": 1, "valid_fraction": 0, "keep_bad_frames": True}
    plan = Plan.of(**given)
    dataset = load_dataset(frames, [], plan)
    trainer = trainer_for(new_model(dataset, plan.compute, 0), dataset, plan)

    def take(numbers: range) -> float:
        began = perf_counter()
        for step in numbers:
            trainer.compute_gradient(step, 0.5)
            trainer.update(step, 1e-4, 0.0)
        trainer.deferred_losses()  # This waits for the device.
        return perf_counter() - began

    take(range(min(steps, 4)))
    return steps * sum(map(len, frames)) / take(range(601, 601 + steps))


def layer_gain(l_max: int, atoms: int, device: str) -> float:
    steps = [make_step(fused, l_max, atoms, device, "triton") for fused in (True, False)]
    seconds = np.full(2, np.inf)
    for _, index in np.ndindex(4, 2):
        began = perf_counter()
        steps[index]()
        seconds[index] = min(seconds[index], perf_counter() - began)
    return seconds[1] / seconds[0]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--tiny", action="store_true", help="the smallest model, and 8 atoms in the interpreter"
    )
    parser.add_argument("--warm-up", action="store_true", help="8 atoms, only to compile the kernels")
    options = parser.parse_args()
    is_small, sizes = options.tiny or options.warm_up, TINY_SIZES if options.tiny else {}
    gpu = {"device": "cpu" if options.tiny else "cuda", "backend": "triton"}
    name = "Triton's interpreter: no measurement" if options.tiny else torch.cuda.get_device_name()
    print(f"| Work | {name} | {torch.get_num_threads()} CPU threads | Ratio |\n| --- | --- | --- | --- |")

    def row(work: str, rate: Callable[..., float], on_gpu: tuple, on_cpu: tuple, **shared: object) -> None:
        ours = rate(*on_gpu, **gpu, **shared)
        peer = rate(*on_cpu, **CPU, **shared)
        print(f"| {work} | {ours:.3g} | {peer:.3g} | {ours / peer:.3g}× |", flush=True)

    def dynamics(kind: str, model: symmforce.Potential, copies: int, steps: int, **shared: object) -> None:
        copies, steps = (1, 2) if is_small else (copies, steps)
        work = f"`md`, {kind}, {8 * copies**3:,} atoms: atom-steps/s"
        row(work, md_rate, (model, copies, steps), (model, min(copies, 8), min(steps, 50)), **shared)

    frames = labelled(1, 30)
    local = symmforce.train(frames, epochs=30, **sizes, **CPU)
    for copies, steps in ((50, 200), (11, 1000), (5, 2000), (2, 2000))[: 1 if is_small else None]:
        dynamics("`balanced`", local, copies, steps)
    dynamics("`balanced` under the barostat", local, 25, 200, pressure=0)
    for count in (1,) if is_small else (256, 2):
        batch = labelled(1 if is_small else 3, count)
        work = f"Training `balanced`, {sum(map(len, batch)):,} atoms in a batch: atoms/s"
        row(work, training_rate, (batch, 1 if is_small else 100), (batch, 3), **sizes)
    for l_max, subject in ((0, "`G1Layer`'s density"), (4, "The density with l ≤ 4")):
        gain = layer_gain(l_max, 8 if is_small else 30_000, gpu["device"])
        print(f"| {subject}, with forces and an update: gain over unfused | {gain:.3g}× | | |", flush=True)
    for kind, stage in (("with messages", {"messages": 1}), ("with charges", {"charges": True})):
        dynamics(kind, symmforce.train(frames, epochs=30, **stage, **sizes, **CPU), 20, 30)


if __name__ == "__main__":
    main()
