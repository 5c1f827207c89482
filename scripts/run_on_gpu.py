"""The GPU's tests and benchmarks in ten minutes, on a machine that has torch and Triton but no network.

    python scripts/run_on_gpu.py pack --python 3.12     # where there is a network; it fills gpu-packages/
    python scripts/run_on_gpu.py run -o results         # on the GPU's machine, in a copy of this checkout
    python scripts/run_on_gpu.py run -o results --tiny  # anywhere, in Triton's interpreter

The other machine also needs llvmlite, scipy, matplotlib, safetensors, rich, typer, psutil, hypothesis, pytest
and pytest-xdist. The results are the logs, and table.md for docs/benchmarks.md. The tests run first and side
by side, which also compiles the kernels, and then the benchmarks run alone. Each part is stopped at its share
of the time.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ROOT / "gpu-packages"
PACKED = "ase", "cloudpickle", "filelock", "gemmi", "platformdirs", "vesin"
FOLDERS = (
    "backends",
    "dynamics",
    "inference",
    "interfaces/test_calculator.py",
    "model",
    "test_g1.py",
    "training",
)
PYTEST = "-m", "pytest", "-q", "-p", "xdist", "-p", "no:cacheprovider", "tests/triton_kernels"
ON_A_GPU = "(triton or gpu or cuda or reference) and not spill and not compilation"
CHECKS = {
    "selftest": ("-m", "symmforce", "selftest"),
    "tests": (*PYTEST, *(f"tests/{folder}" for folder in FOLDERS), "-k", ON_A_GPU),
    "warm-up": ("-m", "scripts.speed.gpu", "--warm-up"),
}
CHECK_SECONDS, BENCHMARK_SECONDS = 380, 200


def pack(options: argparse.Namespace) -> None:
    target = (
        "--python-version",
        options.python,
        "--platform",
        "manylinux_2_28_x86_64",
        "--only-binary",
        ":all:",
    )
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--no-deps", "--no-compile"
    subprocess.run(
        [*pip, *target, "--platform", "manylinux2014_x86_64", "--target", PACKAGES, *PACKED], check=True
    )
    print(f"{PACKAGES} holds {sum(file.stat().st_size for file in PACKAGES.rglob('*')) / 1e6:.0f} MB")


def run(options: argparse.Namespace) -> None:
    options.output.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT, PACKAGES))),
        "OMP_NUM_THREADS": "2",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The machine's own plugins are no part of the tests.
    }
    if options.tiny:
        environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

    def part(name: str, arguments: tuple, seconds: float) -> str:
        with (options.output / f"{name}.log").open("w") as log:
            try:
                command = [sys.executable, "-u", *arguments]
                status = subprocess.run(
                    command, cwd=ROOT, env=environment, stdout=log, stderr=log, timeout=seconds
                ).returncode
            except subprocess.TimeoutExpired:
                return "out of time"
        return "FAILED" if status else "passed"

    checks = {"selftest": CHECKS["selftest"]} if options.tiny else CHECKS
    with ThreadPoolExecutor(len(checks)) as pool:
        outcomes = dict(
            zip(checks, pool.map(lambda name: part(name, checks[name], CHECK_SECONDS), checks), strict=True)
        )
    outcomes["benchmarks"] = part(
        "benchmarks", ("-m", "scripts.speed.gpu", *["--tiny"] * options.tiny), BENCHMARK_SECONDS
    )
    lines = (options.output / "benchmarks.log").read_text(encoding="utf-8").splitlines(keepends=True)
    (options.output / "table.md").write_text(
        table := "".join(line for line in lines if line.startswith("|")), "utf-8"
    )
    print(*(f"{name}: {outcome}" for name, outcome in outcomes.items()), table, sep="\n")
    sys.exit(set(outcomes.values()) != {"passed"})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    actions = {action.__name__: action for action in (pack, run)}
    parser.add_argument("action", choices=actions)
    parser.add_argument("--python", default="3.12", help="the version on the GPU's machine")
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-results"))
    parser.add_argument("--tiny", action="store_true", help="the selftest, and benchmarks of a few atoms")
    options = parser.parse_args()
    actions[options.action](options)


if __name__ == "__main__":
    main()
