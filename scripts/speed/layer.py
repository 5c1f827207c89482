"""Time and memory of one training step of the symmetry-function layer, fused and unfused.

    python -m scripts.speed.layer [--atoms 10000] [--device cuda]

A step is the layer, a quadratic read-out, forces, a loss on them, its gradient and an Adam update.
The unfused stack holds every edge's terms as a tensor, summed by torch-scatter's `scatter_add` if that is
installed and by `index_add` if not. The contestants take turns, and the quickest step of each counts. Memory
is the peak of a step above the resting level, each in a process of its own.
"""

import argparse
import multiprocessing
import re
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from ase.build import bulk
from torch import Tensor

from symmforce.backends.select import get_backend
from symmforce.data.neighbors import find_neighbors
from symmforce.model.density import Edges
from symmforce.model.envelopes import smooth_cutoff
from symmforce.model.harmonics import harmonics

CUTOFF, RADIAL = 5.0, 16


def segment_sum(terms: Tensor, index: Tensor, size: int) -> Tensor:
    if find_spec("torch_scatter"):
        from torch_scatter import scatter_add

        return scatter_add(terms, index, 0, dim_size=size)
    return terms.new_zeros(size, *terms.shape[1:]).index_add(0, index, terms)


def make_step(fused: bool, l_max: int, count: int, device: str, backend: str = "auto") -> Callable[[], float]:
    atoms = bulk("Si", cubic=True).repeat(int(np.ceil((count / 8) ** (1 / 3))))[:count]
    atoms.rattle(0.1)
    *indices, separations = find_neighbors(atoms, CUTOFF)
    center, neighbor = (torch.tensor(index, device=device).long() for index in indices)
    density = get_backend(backend, center.device).density
    first = torch.searchsorted(center, torch.arange(count + 1, device=device))
    edges = Edges(first, torch.zeros_like(center).int(), torch.zeros(1, device=device), CUTOFF, l_max)
    vectors = torch.tensor(separations, dtype=torch.float32, device=device, requires_grad=True)
    eta = torch.full((RADIAL,), 4.0, device=device, requires_grad=True)
    centers = torch.linspace(2, CUTOFF, RADIAL, device=device, requires_grad=True)
    head = torch.full(((l_max + 1) ** 2 * RADIAL,), 0.01, device=device, requires_grad=True)
    optimizer = torch.optim.Adam([eta, centers, head])

    def layer() -> Tensor:
        if fused:
            return density(vectors, torch.stack([torch.ones_like(eta), eta, centers])[:, None], edges)
        distance = vectors.norm(dim=1, keepdim=True)
        terms = smooth_cutoff(distance, CUTOFF) * torch.exp(-(eta * (distance - centers) ** 2).clamp(max=30))
        if l_max:
            terms = terms[:, None] * harmonics(vectors / distance, l_max)[:, :, None]
        return segment_sum(terms, center, count)

    def step() -> float:
        energy = (layer().flatten(1) @ head).square().sum()
        gradient = torch.autograd.grad(energy, vectors, create_graph=True)[0].T  # (3, edges) sums quickest
        forces = gradient.new_zeros(3, count).index_add(1, center, gradient).index_add(1, neighbor, -gradient)
        loss = forces.square().mean()
        optimizer.zero_grad()
        loss.backward(inputs=[eta, centers, head])
        optimizer.step()
        return loss.item()

    return step


def peak_memory(fused: bool, l_max: int, count: int, device: str) -> float:
    """In MB. On the CPU this needs Linux."""
    make_step(fused, l_max, 64, device)()
    step = make_step(fused, l_max, count, device)
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        step()
        return (torch.cuda.max_memory_allocated() - resting) / 1e6

    def high_water() -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6

    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = high_water()
    step()
    return high_water() - before


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--atoms", type=int, default=10_000)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    baseline = "scatter_add" if find_spec("torch_scatter") else "index_add"
    print(
        f"{options.atoms} Si atoms on {options.device}, {torch.get_num_threads()} threads, against {baseline}"
    )
    for l_max in (0, 4):
        cases = [(fused, l_max, options.atoms, options.device) for fused in (True, False)]
        steps = [make_step(*case) for case in cases]
        seconds = np.full(2, np.inf)
        np.testing.assert_allclose(steps[0](), steps[1](), rtol=1e-3)
        for _ in range(options.repeats):
            for index, step in enumerate(steps):
                started = perf_counter()
                step()
                seconds[index] = min(seconds[index], perf_counter() - started)
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            memory = pool.starmap(peak_memory, cases, chunksize=1)
        print(
            f"l_max {l_max}: {1e3 * seconds[0]:.1f} ms against {1e3 * seconds[1]:.1f} ms, "
            f"{seconds[1] / seconds[0]:.1f}× faster; {memory[0]:.0f} MB against {memory[1]:.0f} MB"
        )


if __name__ == "__main__":
    main()
