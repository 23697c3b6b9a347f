"""The kernels that make drafts: look-up's search, and those that only a draft layer has."""

from strata_compile.codegen.dense.kernel import (
    BATCH,
    ONE,
    ROW_COUNT,
    ROWS,
    Bound,
    KernelSpec,
    Places,
    constants,
)
from strata_compile.codegen.kinds import MOST_THREADS
from strata_compile.codegen.limits import WARP
from strata_compile.formats.graph.caches import recent_rows
from strata_compile.formats.graph.draft import drafts_in_place
from strata_compile.formats.graph.operators import Centre, Draft, Join, Pair, Value
from strata_compile.formats.kernels.batch import MOST_SEQUENCES
from strata_compile.formats.kernels.matches import (
    LEAST_MATCHED,
    MATCH_WORDS,
    MOST_MATCHED,
    SEARCH_BLOCKS,
    TILE_TOKENS,
)
from strata_compile.formats.kernels.program import Extent
from strata_compile.formats.model import align

_THREADS, _ACCEPT_THREADS, _MATCH_THREADS = 128, 512, 512


def lower_match() -> Bound:
    return KernelSpec(
        "match",
        "What followed a text's ending where it stood before.",
        ("draft/accepted", "draft/match"),
        "match",
        (Extent(SEARCH_BLOCKS), ROWS, ONE),
        _MATCH_THREADS,
        constants(
            LEAST_MATCHED=LEAST_MATCHED,
            MOST_MATCHED=MOST_MATCHED,
            MATCH_WORDS=MATCH_WORDS,
            TILE_TOKENS=TILE_TOKENS,
            SEARCH_BLOCKS=SEARCH_BLOCKS,
        ),
    ).bind(
        {
            "const Batch* batch": BATCH,
            "const int* histories": ("histories", 0),
            "size_t history_tokens": ("history_tokens", 0),
            "int* matches": ("matches", 0),
        }
    )


def lower_previous(draft: Draft, at: Places) -> Bound:
    quads = at.graph.widths[draft.out] // 4
    return KernelSpec(
        "previous",
        f"The row of {4 * quads} before each.",
        ("draft/previous",),
        "previous",
        (Extent(-(-quads // _THREADS)), ROWS, ONE),
        _THREADS,
        constants(QUADS=quads, RECENT_ROWS=recent_rows(draft)),
    ).bind(
        {
            "const Batch* batch": BATCH,
            "const long long* states": ("states", 0),
            "size_t state_offset": ("cache", draft.out),
            "const float4* x": at.value(draft.x),
            "float4* y": at.value(draft.out),
        }
    )


def lower_accept(draft: Draft, x: Value, at: Places) -> Bound:
    quads, in_place = at.graph.widths[draft.out] // 4, drafts_in_place(at.graph)
    return KernelSpec(
        "accept",
        f"From chosen tokens to a draft's rows of {4 * quads}.",
        ("draft/accepted", "draft/accept", *(["draft/in_place"] if in_place else [])),
        "accept_in_place" if in_place else "accept",
        (ONE, ONE, ONE),
        _ACCEPT_THREADS,
        constants(QUADS=quads, MOST_SEQUENCES=MOST_SEQUENCES),
    ).bind(
        {
            "Batch* batch": BATCH,
            "size_t rows": ROW_COUNT,
            "const float4* x": at.value(x),
            "float4* y": at.value(draft.out),
        }
    )


def lower_pair(pair: Pair, at: Places) -> Bound:
    hidden = at.graph.widths[pair.embedded]
    streams = at.graph.widths[pair.hidden] // hidden
    return KernelSpec(
        "pair",
        f"An embedding of {hidden}, beside stream {pair.stream} of {streams}.",
        ("streams/stream", "draft/pair"),
        "pair",
        (ROWS, Extent(2), ONE),
        _row_threads(hidden),
        constants(HIDDEN=hidden, STREAMS=streams, STREAM=pair.stream, EPSILON=float(pair.epsilon)),
    ).bind(
        {
            "const float* embedded": at.value(pair.embedded),
            "const float* hidden": at.value(pair.hidden),
            "const float* embedded_norm": at.weight(pair.embedded_norm),
            "const float* hidden_norm": at.weight(pair.hidden_norm),
            "float* y": at.value(pair.out),
        }
    )


def lower_centre(centre: Centre, at: Places) -> Bound:
    hidden = at.graph.widths[centre.out]
    return KernelSpec(
        "centre",
        f"Rows of {hidden}, less their means.",
        ("streams/stream", "draft/centre"),
        "centre",
        (ROWS, ONE, ONE),
        _row_threads(hidden),
        constants(HIDDEN=hidden, EPSILON=0.0),
    ).bind({"const float* x": at.value(centre.x), "float* y": at.value(centre.out)})


def _row_threads(width: int) -> int:
    return min(align(-(-width // 8), WARP), MOST_THREADS)


def lower_join(join: Join, at: Places) -> Bound:
    quads, count = at.graph.widths[join.parts[0]] // 4, len(join.parts)
    return KernelSpec(
        "join",
        f"{count} rows of {4 * quads}, side by side.",
        ("draft/join",),
        "join",
        (Extent(-(-quads // _THREADS)), ROWS, ONE),
        _THREADS,
        constants(QUADS=quads, PARTS=count),
    ).bind({"const float4* parts": list(map(at.value, join.parts)), "float4* y": at.value(join.out)})
