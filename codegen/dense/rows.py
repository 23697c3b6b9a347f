"""The kernels that only move rows, or map their numbers."""

from dataclasses import replace

from strata_compile.codegen.dense.kernel import (
    BATCH,
    NULL,
    ONE,
    ROWS,
    Bound,
    KernelSpec,
    Places,
    constants,
    matrix_of,
    matrix_type,
)
from strata_compile.codegen.limits import WARP
from strata_compile.formats.graph.fusion import Lookup
from strata_compile.formats.graph.memory import value_row_bytes
from strata_compile.formats.graph.operators import Map, Ngrams, Value
from strata_compile.formats.graph.weights import ngram_row_bytes
from strata_compile.formats.model import align
from strata_compile.formats.program import LAY_OUT_FIELDS, Extent

_THREADS = 128


def lower_lookup(step: Lookup, at: Places) -> Bound:
    table = matrix_of(step.table)
    return KernelSpec(
        "embed",
        f"The embedding, of {table.rows} by {table.columns} in {step.table.type}.",
        ("rows/unpack", "rows/embed"),
        f"embed<{matrix_type(table)}>",
        (ROWS, ONE, ONE),
        min(align(table.row_blocks, WARP), _THREADS),
        constants(SCALE=float(step.scale)),
        (step.table.type,),
    ).bind(
        {
            "const Batch* batch": BATCH,
            "const char* table": at.weight(step.table),
            "float* y": at.value(step.out),
        }
    )


def lower_ngrams(step: Ngrams, at: Places) -> Bound:
    joined = replace(matrix_of(step.table), rows=WARP, columns=at.graph.widths[step.out])
    return KernelSpec(
        "ngrams",
        f"A token's n-grams, {joined.columns} in {step.table.type}.",
        ("rows/unpack", "rows/ngrams"),
        f"ngrams<{matrix_type(joined)}>",
        (ROWS, ONE, ONE),
        _THREADS,
        constants(ROW_CHUNKS=ngram_row_bytes(step) // 16),
        (step.table.type,),
    ).bind({"const uint4* gathered": ("ngrams", 0), "float* y": at.value(step.out)})


def lower_map(step: Map, at: Places) -> Bound:
    quads, (x, *others) = value_row_bytes(at.graph, step.out) // 16, step.inputs
    spreads = any(at.graph.widths[each] < at.graph.widths[x] for each in others)
    return KernelSpec(
        "map",
        f"{step.function.capitalize()}, over rows of {4 * quads}.",
        ("rows/map",),
        f"map<{step.function.upper()}>",
        (Extent(-(-quads // _THREADS)), ROWS, ONE),
        _THREADS,
        constants(QUADS=quads, CONSTANT=float(step.constant), SPREADS=spreads),
    ).bind(
        {
            "const float4* x": at.value(x),
            "const float4* other": at.value(others[0]) if others else NULL,
            "float4* y": at.value(step.out),
        }
    )


def gather(value: Value, body: Places, head: Places) -> Bound:
    quads = value_row_bytes(body.graph, value) // 16
    return KernelSpec(
        "gather",
        f"The outputs' rows of {4 * quads}.",
        ("rows/gather",),
        "gather",
        (Extent(-(-quads // _THREADS)), ROWS, ONE),
        _THREADS,
        constants(QUADS=quads),
    ).bind(
        {"const Batch* batch": BATCH, "const float4* x": body.value(value), "float4* y": head.value(value)}
    )


def lay_out() -> KernelSpec:
    title, grid = "A matrix of any type, on its way to the card.", (Extent(1024), ONE, ONE)
    return KernelSpec("lay_out", title, ("rows/lay_out",), "lay_out", grid, 256, fields=LAY_OUT_FIELDS)
