"""The kernels of sparse attention that summarise blocks, and choose among them."""

from strata_compile.codegen.dense.attention import UNTURNED, head_constants, table_constants
from strata_compile.codegen.dense.kernel import (
    BATCH,
    ONE,
    ROW_COUNT,
    ROWS,
    Arguments,
    Bound,
    KernelSpec,
    Places,
    constants,
)
from strata_compile.codegen.limits import WARP
from strata_compile.formats.graph.caches import SCORE_RUN, SCORED_ROWS
from strata_compile.formats.graph.operators import Compress, Index
from strata_compile.formats.kernels.batch import MOST_SEQUENCES, PAGE_TOKENS
from strata_compile.formats.kernels.program import Extent, Regime
from strata_compile.formats.model import align

_THREADS, _MOST_APPEND_WARPS = 512, 17
_TOGETHER = 4  # as in templates/index/slots.cuh
_ROW_BLOCKS = 32  # that score for one row. Each of their warps has one run at a context of 32k


def lower_index(step: Index, at: Places, regime: Regime) -> list[Bound]:
    chosen = at.graph.widths[step.out]
    about = f"{step.heads} heads of {step.head_dim} and blocks of {step.block_tokens}"
    weighed, warps = step.weights is not None, min(step.heads + 1, _MOST_APPEND_WARPS)
    settings = table_constants(step)
    settings += constants(HEADS=step.heads, BLOCK_TOKENS=step.block_tokens, WEIGHED=weighed)
    epsilon = None if weighed else step.epsilon
    rotation = UNTURNED if step.rotation is None else at.graph.rotations[step.rotation]
    arguments: Arguments = {
        "const Batch* batch": BATCH,
        "const long long* pages": ("pages", 0),
        "size_t page_offset": ("cache", step.out),
        "uint4* queries": at.temporary(0),
    }
    append = KernelSpec(
        "index_append",
        f"Queries and keys for an index with {about}.",
        ("attention/table", "attention/heads", "index/pages", "index/append"),
        "index_append",
        (ROWS, Extent(-(-(step.heads + 1) // warps)), ONE),
        warps * WARP,
        settings + head_constants(step.head_dim**-0.5, epsilon, epsilon, rotation),
    ).bind(
        arguments
        | {
            "const float* q": at.value(step.query),
            "const float* k": at.value(step.key),
            "const float* query_norm": at.weight(step.query_norm),
            "const float* key_norm": at.weight(step.key_norm),
        }
    )
    name, grid = "index_rows", (Extent(_ROW_BLOCKS), ROWS, ONE)
    if regime == "prompt":
        name, grid = "index_prompt", (Extent(SCORED_ROWS // _TOGETHER), ONE, ONE)
    scorer = "index/weigh" if weighed else "index/score"
    select = KernelSpec(
        name,
        f"The best {chosen} by an index with {about}.",
        ("attention/table", "attention/halves", "index/pages", "index/slots", scorer, "index/select"),
        name,
        grid,
        _THREADS,
        settings + constants(CHOSEN=chosen, SCORED_ROWS=SCORED_ROWS, SCORE_RUN=SCORE_RUN),
    ).bind(
        arguments
        | {
            "size_t rows": ROW_COUNT,
            "size_t scores_offset": ("scores", 0),
            "unsigned* tickets": ("tickets", 0),
            "const float* weights": at.value(step.weights),
            "int* blocks": at.value(step.out),
        }
    )
    return [append, select]


def lower_compress(step: Compress, at: Places) -> Bound:
    """The kernel that makes the summaries of blocks."""
    width = at.graph.widths[step.out]
    frequencies = () if step.rotation is None else at.graph.rotations[step.rotation].frequencies
    return KernelSpec(
        "compress",
        f"Summaries of {width} for blocks of {step.block_tokens}.",
        ("attention/table", "index/compress"),
        "compress",
        (ROWS, ONE, ONE),
        align(width // 4, WARP),
        constants(
            CACHED_DIM=width,
            TURNED_DIM=0,
            PAGE_TOKENS=PAGE_TOKENS,
            MOST_SEQUENCES=MOST_SEQUENCES,
            BLOCK_TOKENS=step.block_tokens,
            OVERLAPS=step.overlaps,
            LAYER_NORM=step.norm_bias is not None,
            EPSILON=float(step.epsilon),
            TURNING_PAIRS=len(frequencies),
            FREQUENCIES=frequencies,
        ),
    ).bind(
        {
            "const Batch* batch": BATCH,
            "const long long* pages": ("pages", step.sliding_window),
            "size_t page_offset": ("cache", step.out),
            "const float4* x": at.value(step.x),
            "const float4* gates": at.value(step.gates),
            "const float4* bias": at.weight(step.bias),
            "const float4* norm": at.weight(step.norm),
            "const float4* norm_bias": at.weight(step.norm_bias),
            "float4* y": at.value(step.out),
        }
    )
