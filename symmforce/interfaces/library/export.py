"""Writing a model's kernels, its weights and library.c into one shared library."""

import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np

from symmforce.backends.cpu.batches import FusedModel
from symmforce.backends.cpu.compiler.grids import size_of
from symmforce.backends.cpu.compiler.kernel import object_code, object_with_data, table_entries
from symmforce.backends.cpu.compiler.machine import machines_of_a_cluster
from symmforce.backends.cpu.kernels.edges import CHUNK
from symmforce.backends.cpu.kernels.messages import message_row_size, message_shapes, reply_shapes
from symmforce.backends.cpu.kernels.mlp import BLOCK
from symmforce.backends.cpu.kernels.sites import SiteForm, curvature_passes, passes, sites
from symmforce.compute import Compute
from symmforce.files import FilePath, replacing
from symmforce.inference.guard import limit_of_data
from symmforce.interfaces.library.compiler import link_shared
from symmforce.model.architecture import Architecture
from symmforce.model.coulomb import own_potential
from symmforce.model.sharing import READOUTS
from symmforce.model.uncertainty import DEFICIT_ONSET, TINY, UncertaintyFormula
from symmforce.potential import Potential
from symmforce.threads import side_by_side

SOURCES = Path(__file__).parent
HEADER = SOURCES / "symmforce.h"
# The kernels' arguments that library.c gives, as passes.h lists them.
ARGUMENTS = {
    *("atoms", "element", "first", "site", "far_site", "reply_row", "pair"),
    *("vectors", "vectors_bar", "energy", "novelty", "lever"),
    *("messages", "replies", "next_messages", "next_replies", "readouts", "readouts_bar"),
    *("workspace", "member_size", "wants_novelty"),
}


def write_library(model: Potential, path: FilePath, dtype: str) -> None:
    compute = Compute.choose(device="cpu", dtype=dtype)
    fused = FusedModel(model.frozen(compute), threads=1)
    machines = machines_of_a_cluster()
    has_dual = model.sizes.messages and not model.charges  # It is for the heat that messages carry.
    forms = {"PLAIN": passes(model.sizes, parts=1), "DUAL": curvature_passes(model.sizes) if has_dual else []}
    kernels = {f"{kind.lower()}{index}": form for kind in forms for index, form in enumerate(forms[kind])}
    weights = bytearray()
    lines = [*_constants(model, fused)]
    for name, form in kernels.items():
        lines += _caller(name, form, fused, weights, len(machines))
    for kind, own in forms.items():
        lines += _form(kind, own, model)

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)

        def compile_one(task: tuple[str, int], _: int) -> None:
            name, machine = task
            code = object_code(sites, kernels[name], fused.dtype, machines[machine], f"{name}_{machine}")
            (folder / f"{name}_{machine}.o").write_bytes(code)

        side_by_side(compile_one, list(product(kernels, range(len(machines)))), compute.threads)
        (folder / "weights.o").write_bytes(object_with_data("weights", bytes(weights), machines[0]))
        (folder / "model.h").write_text("\n".join(lines), "utf-8")
        # Two models in one process must each keep their own symbols.
        flags = ["-Wl,-Bsymbolic", "-Wl,-z,noexecstack"] if sys.platform == "linux" else []
        with replacing(path) as output:
            link_shared(
                "CC",
                "cc",
                [
                    SOURCES / "library.c",
                    *sorted(folder.glob("*.o")),
                    "-I",
                    folder,
                    "-I",
                    SOURCES,
                    *flags,
                    "-lm",
                ],
                output,
            )


def _constants(model: Potential, fused: FusedModel) -> Iterator[str]:
    sizes, elements = model.sizes, len(model.numbers)
    formula = model.uncertainty.formula() if model.uncertainty else UncertaintyFormula(np.ones(elements), 0.0)
    yield f"typedef {'float' if fused.dtype == np.float32 else 'double'} real;"
    yield '#include "passes.h"'
    yield "extern const char weights[];"
    integers = {
        "BLOCK": BLOCK,
        "CHUNK": CHUNK,
        "ELEMENTS": elements,
        "ROUNDS": sizes.messages,
        "READOUTS": READOUTS,
    }
    yield from (f"#define {name} {value}" for name, value in integers.items())
    reals = {"CUTOFF": model.cutoff, "OWN_POTENTIAL": own_potential(sizes.smearing), "TINY": TINY}
    reals |= {"DEFICIT_ONSET": DEFICIT_ONSET, "DEFICIT_SLOPE": formula.slope}
    yield from (f"#define {name} {float(value)!r}" for name, value in reals.items())
    for name, values in {"OFFSETS": fused.offsets, "SPARSEST": formula.sparsest}.items():
        yield f"static const double {name}[] = {{{', '.join(map(repr, values.tolist()))}}};"
    yield (
        "static const char *const SYMBOLS[] = {"
        + ", ".join(f'"{symbol}"' for symbol in model.elements)
        + "};"
    )
    described = model.cutoff, sizes.smearing * bool(sizes.charges), limit_of_data(model) or 0
    most = (max(_shared_widths(sizes, parts=2)) if sizes.messages else 1) * fused.dtype.itemsize
    numbers = ", ".join(repr(float(value)) for value in described)
    yield f"static const symmforce_model MODEL = {{ELEMENTS, SYMBOLS, {numbers}, {most}}};"


def _caller(name: str, form: SiteForm, fused: FusedModel, weights: bytearray, machines: int) -> Iterator[str]:
    """A function that fills the kernel's table. The arrays that it reads are appended to the `weights`."""
    fixed = dict(fused.networks[form.depth].arrays)
    if form.sends:
        fixed["next_radial"] = fused.networks[form.depth + 1].arrays["radial"]
    table = []
    for argument, places in table_entries(form.arguments()).items():
        if argument in ARGUMENTS:
            table += [f"(int64_t)given->{argument}{suffix}" for suffix in ("", "_tangent")[: len(places)]]
        elif isinstance(value := fixed.get(argument, 0), np.ndarray):
            table.append(f"(int64_t)(weights + {_place_of(value.tobytes(), weights)})")
        else:
            table.append(str(value))
    variants = ", ".join(f"{name}_{machine}" for machine in range(machines))
    yield f"Kernel {variants};"
    yield f"static void {name}(const Arguments *given, int64_t atoms, int machine) {{"
    yield f"  const int64_t table[] = {{{', '.join(table)}}};"
    yield f"  (Kernel *[]){{{variants}}}[machine](table, 0, atoms, 0, 0);"
    yield "}"


def _place_of(data: bytes, weights: bytearray) -> int:
    """On a cache line. Passes that read the same array share it."""
    if (place := weights.find(data)) % 64:
        weights += bytes(-len(weights) % 64)
        place = len(weights)
        weights += data
    return place


def _form(kind: str, forms: list[SiteForm], model: Potential) -> Iterator[str]:
    yield f"static const Pass {kind}_PASSES[] = {{"
    for index, form in enumerate(forms):
        member = form.member_size(0)
        chunk = form.member_size(CHUNK) - form.member_size(0)
        scratch = form.workspace_size(0) - BLOCK * member
        yield f"  {{{kind.lower()}{index}, {form.depth}, {form.only_sends:d}, {scratch}, {member}, {chunk}}},"
    yield "  {0}};"
    parts = 2 if kind == "DUAL" else 1
    message, reply = _shared_widths(model.sizes, parts)
    row = message_row_size(model.sizes, parts)
    yield f"static const Form {kind} = {{{kind}_PASSES, {row}, {message}, {reply}}};"


def _shared_widths(sizes: Architecture, parts: int) -> tuple[int, int]:
    """Return how many reals neighbours read at the start of a message, and at the start of a reply."""
    functions, density_bar = message_shapes(sizes).functions, reply_shapes(sizes).density_bar
    return size_of((functions,), parts), size_of((density_bar,), parts)
