"""The kernels of Gated DeltaNet, in each regime."""

from dataclasses import replace

from strata_compile.codegen.dense.kernel import (
    BATCH,
    ONE,
    ROW_COUNT,
    ROWS,
    Bound,
    Constant,
    KernelSpec,
    Places,
    constants,
)
from strata_compile.codegen.limits import WARP
from strata_compile.formats.graph.memory import recent_row_floats, recent_rows, state_bytes
from strata_compile.formats.graph.operators import DELTA_EPSILON, Delta
from strata_compile.formats.program import Argument, Extent, Regime

_PARTS = 4  # threads to a row of the state, as in templates/delta/state.cuh
_WARPS, _RUN_ROWS = 4, 8
_SEGMENTS = Extent(quantity="segments")


def lower_delta(delta: Delta, at: Places, regime: Regime) -> list[Bound]:
    heads, threads = delta.value_heads, _WARPS * WARP
    if regime != "prompt":
        specs = [_step(delta, ROWS, new_rows=True)]
    else:
        vectors, runs = delta.channels // delta.head_dim + 1, Extent(1, "longest segment", _RUN_ROWS)
        convolve = _spec(delta, "convolve", (Extent(-(-vectors // _WARPS)), runs, _SEGMENTS), threads)
        blocks = Extent(heads * _PARTS * delta.head_dim // threads)
        each_row = Extent(-(-heads // _WARPS)), Extent(quantity="longest segment"), _SEGMENTS
        specs = [
            _step(delta, _SEGMENTS, new_rows=False),
            replace(convolve, constants=convolve.constants + constants(RUN_ROWS=_RUN_ROWS)),
            _spec(delta, "scan", (blocks, _SEGMENTS, ONE), threads),
            _spec(delta, "finish", each_row, threads),
        ]
    return [spec.bind(_arguments(delta, at)) for spec in specs]


def _step(delta: Delta, sequences: Extent, *, new_rows: bool) -> KernelSpec:
    spec = _spec(delta, "step", (Extent(delta.value_heads), sequences, ONE), _PARTS * delta.head_dim)
    return replace(spec, constants=spec.constants + constants(NEW_ROWS=new_rows))


def _spec(delta: Delta, part: str, grid: tuple[Extent, Extent, Extent], threads: int) -> KernelSpec:
    title = f"Gated DeltaNet with {delta.key_heads} and {delta.value_heads} heads of {delta.head_dim}."
    name, headers = f"delta_{part}", ("delta/state", f"delta/{part}")
    return KernelSpec(name, title, headers, name, grid, threads, _constants(delta))


def _constants(delta: Delta) -> tuple[tuple[str, Constant], ...]:
    return constants(
        KEY_HEADS=delta.key_heads,
        VALUE_HEADS=delta.value_heads,
        HEAD_DIM=delta.head_dim,
        TILED=delta.tiled,
        TAPS=delta.tap_count,
        RECENT_ROWS=recent_rows(delta),
        ROW_FLOATS=recent_row_floats(delta),
        STATE_BYTES=state_bytes(delta),
        QUERY_SCALE=float(delta.head_dim**-0.5),
        DELTA_EPSILON=DELTA_EPSILON,
        EPSILON=float(delta.epsilon),
    )


def _arguments(delta: Delta, at: Places) -> dict[str, Argument | list[Argument]]:
    return {
        "const Batch* batch": BATCH,
        "size_t rows": ROW_COUNT,
        "char* states": ("cache", delta.out),
        "const float* mixed": at.value(delta.mixed),
        "const float* gate": at.value(delta.gate),
        "const float* alpha": at.value(delta.alpha),
        "const float* beta": at.value(delta.beta),
        "const float* taps": at.weight(delta.taps),
        "const float* rate": at.weight(delta.rate),
        "const float* alpha_bias": at.weight(delta.alpha_bias),
        "const float* norm": at.weight(delta.norm),
        "float* convolved": at.temporary(0),
        "float* y": at.value(delta.out),
    }
