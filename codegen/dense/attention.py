"""The kernels of attention, in each regime."""

from dataclasses import dataclass, replace

from strata_compile.codegen.dense.kernel import (
    BATCH,
    NULL,
    ONE,
    ROWS,
    Arguments,
    Bound,
    Constant,
    KernelSpec,
    Places,
    constants,
)
from strata_compile.codegen.limits import WARP, Limits, most_registers
from strata_compile.formats.dtypes.kv_types import KV_BITS
from strata_compile.formats.graph.caches import cached_head_dim, head_parts
from strata_compile.formats.graph.fusion import AttentionStep
from strata_compile.formats.graph.memory import GATHERING_HEADS, attention_slices, gathers, head_blocks
from strata_compile.formats.graph.operators import Attend, Index, Linear, Rotation, Weight
from strata_compile.formats.graph.weights import weight_bytes
from strata_compile.formats.kernels.batch import MOST_SEQUENCES, PAGE_TOKENS
from strata_compile.formats.kernels.program import Extent, Regime
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS

_APPEND_WARPS, _WARP_HEADS = 4, 4
_MERGE_SHARES = 8
_MOST_PREFETCHED_BYTES = 2 << 20  # about what arrives in the time, and what any card's L2 holds
_PARTIALS: Arguments = {"float* partials": ("partials", 0)}
_MOST_GATHERING_WARPS = 2  # for each part of a latent, in a prompt. More leave room for just one block
UNTURNED = Rotation((), adjacent=True)


@dataclass(frozen=True)
class PromptTiling:
    """As in templates/attention/prompt.cuh."""

    warps: int  # for each part of a head
    warp_tiles: int
    keys: int
    stages: int = 2  # tiles in shared memory: of keys and values, or of latents

    @property
    def lines(self) -> int:
        return self.warps * self.warp_tiles * 16

    def shared_bytes(self, attend: Attend) -> int:
        return (self.lines + self.stages * self.keys) * cached_head_dim(attend) * 2

    def constants(self, attend: Attend) -> tuple[tuple[str, Constant], ...]:
        return constants(
            WARP_TILES=self.warp_tiles, KEYS=self.keys, PARTS=head_parts(attend), STAGES=self.stages
        )


def tile_prompt(attend: Attend, limits: Limits) -> PromptTiling:
    """As many lines as a warp has registers for, and as many keys as leave room for a second block."""
    tiling = PromptTiling(4, 2 if cached_head_dim(attend) <= 128 else 1, PAGE_TOKENS)
    if tiling.shared_bytes(attend) > limits.shared_bytes(2):
        tiling = replace(tiling, keys=32)
    if limits.number < 75:  # its products are long runs of code
        tiling = PromptTiling(4, 1, 16)
    return _fitted(tiling, attend, limits)


def _fitted(tiling: PromptTiling, attend: Attend, limits: Limits) -> PromptTiling:
    while tiling.shared_bytes(attend) > limits.shared_bytes(1):
        if tiling.keys > 16:
            tiling = replace(tiling, keys=16)
        else:  # only the widest latents come to one stage
            tiling = (
                replace(tiling, warps=tiling.warps // 2) if tiling.warps > 1 else replace(tiling, stages=1)
            )
    return tiling


def decode_threads(attend: Attend) -> int:
    """A wide head leaves shared memory for fewer warps' sums. A narrow one's codes are few bytes a
    tile, so it gets more warps. On an H200, Granite's layer at 32k then takes 14 µs in q8_0, and not 20."""
    if gathers(attend):
        return WARP
    if cached_head_dim(attend) == 64 and attend.kv_type != "f16":
        return 512
    return 256 if cached_head_dim(attend) <= 128 else 128


def lower_attention(step: AttentionStep, at: Places, regime: Regime, limits: Limits) -> list[Bound]:
    if regime == "prompt":
        is_sparse = step.attend.blocks is not None or step.keep is not None
        return [
            _append(step, at),
            _gathering(step, at, limits, sliced=False) if is_sparse else _prompt(step, at, limits),
        ]
    if gathers(step.attend):
        first = _append if step.attend.lender is None else _ask
        return [first(step, at), _gathering(step, at, limits, sliced=True), _merge(step, at, limits)]
    return [_decode(step, at, regime), _merge(step, at, limits)]


def _append(step: AttentionStep, at: Places) -> Bound:
    heads = (
        step.attend.heads + (1 if step.attend.value is None and not step.keep else 2) * step.attend.kv_heads
    )
    return KernelSpec(
        "append",
        f"Queries, keys and values for {_described(step.attend)}.",
        _headers(step.attend, "heads", "{}_heads", "append"),
        "append",
        (Extent(-(-heads // (_APPEND_WARPS * _WARP_HEADS))), ROWS, ONE),
        _APPEND_WARPS * WARP,
        _cache_constants(step.attend, at) + _head_constants(step) + constants(WARP_HEADS=_WARP_HEADS),
    ).bind(_cache_arguments(step, at) | _head_arguments(step, at))


def _ask(step: AttentionStep, at: Places) -> Bound:
    return KernelSpec(
        "ask",
        f"Queries for a borrowed cache, with {_described(step.attend)}.",
        _headers(step.attend, "heads", "{}_heads", "ask"),
        "ask",
        (Extent(-(-step.attend.heads // _APPEND_WARPS)), ROWS, ONE),
        _APPEND_WARPS * WARP,
        _cache_constants(step.attend, at) + _head_constants(step),
    ).bind(_cache_arguments(step, at) | _head_arguments(step, at))


def _decode(step: AttentionStep, at: Places, regime: Regime) -> Bound:
    attend = step.attend
    return KernelSpec(
        f"attend_{regime}",
        f"Attention for {'one row' if regime == 'one' else 'a window'}, with {_described(attend)}.",
        _headers(attend, "heads", "{}_heads", "halves", "slices", "{}_tile", "decode"),
        "attend",
        (ROWS, Extent(attend.kv_heads * head_blocks(attend)), Extent(attention_slices(attend))),
        decode_threads(attend),
        _slice_constants(attend, at)
        + _head_constants(step)
        + constants(MOST_FRESH=1 if regime == "one" else WINDOW_TOKENS),
    ).bind(_cache_arguments(step, at) | _head_arguments(step, at) | _PARTIALS)


def _merge(step: AttentionStep, at: Places, limits: Limits) -> Bound:
    attend = step.attend
    following = prefetched(step, at, limits)
    return KernelSpec(
        "merge",
        f"The slices of {_described(attend)}.",
        _headers(attend, "slices", "gate", "merge"),
        "merge",
        (Extent(attend.heads), ROWS, ONE),
        _MERGE_SHARES * (cached_head_dim(attend) - attend.turned_dim) // 4,
        _slice_constants(attend, at)
        + _output_constants(attend, at)
        + constants(NEXT_BYTES=min(weight_bytes(following), _MOST_PREFETCHED_BYTES) if following else 0),
    ).bind(
        _cache_arguments(step, at)
        | _output_arguments(step, at)
        | _PARTIALS
        | {"const char* next": at.weight(following)}
    )


def prefetched(step: AttentionStep, at: Places, limits: Limits) -> Weight | None:
    """Where kernels cannot start early, memory would idle until the next one asks for its matrix."""
    linears = (each for each in at.graph.operators if isinstance(each, Linear) and each.x == step.attend.out)
    return None if limits.dependent_launch else next((each.weight for each in linears), None)


def _prompt(step: AttentionStep, at: Places, limits: Limits) -> Bound:
    attend, tiling = step.attend, tile_prompt(step.attend, limits)
    tiles = Extent(attend.heads // attend.kv_heads, "longest segment", tiling.lines)
    sides = (Extent(attend.kv_heads), tiles) if attend.kv_heads > 1 else (tiles, ONE)
    return KernelSpec(
        "attend_prompt",
        f"Attention for a prompt, with {_described(attend)}.",
        _headers(attend, "halves", "gate", "lines", "{}_copy", "latent", "prompt"),
        "attend_prompt",
        (*sides, Extent(quantity="segments")),
        threads := tiling.warps * head_parts(attend) * WARP,
        _cache_constants(attend, at) + _output_constants(attend, at) + tiling.constants(attend),
        shared_bytes=tiling.shared_bytes(attend),
        registers=most_registers(threads),
    ).bind(_cache_arguments(step, at) | _output_arguments(step, at))


def _gathering(step: AttentionStep, at: Places, limits: Limits, *, sliced: bool) -> Bound:
    attend, group = step.attend, step.attend.heads // step.attend.kv_heads
    warps = (
        1 if sliced or attend.value is not None else min(-(-group // GATHERING_HEADS), _MOST_GATHERING_WARPS)
    )
    tiling = _fitted(PromptTiling(warps, warp_tiles=1, keys=16), attend, limits)
    return KernelSpec(
        "attend_gathering",
        f"Attention that gathers each row's tokens, with {_described(attend)}.",
        _headers(attend, "halves", "slices", "gate", "lines", "{}_copy", "latent", "gathering"),
        "attend_gathering",
        (
            Extent(attention_slices(attend) if sliced else 1),
            Extent(attend.kv_heads * -(-group // tiling.lines)),
            ROWS,
        ),
        tiling.warps * head_parts(attend) * WARP,
        _slice_constants(attend, at)
        + _output_constants(attend, at)
        + tiling.constants(attend)
        + constants(SLICED=sliced),
        shared_bytes=tiling.shared_bytes(attend),
        registers=most_registers(WARP),
    ).bind(
        _cache_arguments(step, at)
        | _output_arguments(step, at)
        | _PARTIALS
        | {"const int* blocks": at.value(attend.blocks)}
    )


def _headers(attend: Attend, *names: str) -> tuple[str, ...]:
    """A name with braces has one header for float16, and one for codes."""
    form, codes = ("half", ()) if attend.kv_type == "f16" else ("code", ("codes",))
    return tuple(f"attention/{name.format(form)}" for name in ("table", "pages", *codes, *names))


def table_constants(paged: Attend | Index) -> tuple[tuple[str, Constant], ...]:
    return constants(
        HEAD_DIM=paged.head_dim,
        TURNED_DIM=paged.turned_dim,
        CACHED_DIM=cached_head_dim(paged),
        PAGE_TOKENS=PAGE_TOKENS,
        MOST_SEQUENCES=MOST_SEQUENCES,
    )


def _cache_constants(attend: Attend, at: Places) -> tuple[tuple[str, Constant], ...]:
    return table_constants(attend) + constants(
        HEADS=attend.heads,
        KV_HEADS=attend.kv_heads,
        LATENT=attend.value is None,
        SUMMARIES=attend.summaries is not None,
        KV_BITS=KV_BITS[attend.kv_type],
        GATES=0 if attend.gate is None else at.graph.widths[attend.gate],
        SOFTPLUS_GATE=attend.gating == "softplus",
        SLIDING_WINDOW=attend.sliding_window or 0,
        CHOSEN=0 if attend.blocks is None else at.graph.widths[attend.blocks],
        BLOCK_TOKENS=attend.block_tokens,
    )


def _output_constants(attend: Attend, at: Places) -> tuple[tuple[str, Constant], ...]:
    undone = () if attend.undone is None else at.graph.rotations[attend.undone].frequencies
    first = next((pair for pair, frequency in enumerate(undone) if frequency), 0)
    return constants(FIRST_UNDONE=first, UNDONE_PAIRS=len(undone), UNDONE_FREQUENCIES=undone)


def _slice_constants(attend: Attend, at: Places) -> tuple[tuple[str, Constant], ...]:
    slices = constants(SLICES=attention_slices(attend), PASS_TOKENS=decode_threads(attend) // WARP * 16)
    return _cache_constants(attend, at) + slices


def _head_constants(step: AttentionStep) -> tuple[tuple[str, Constant], ...]:
    of_queries, of_keys = (each.norm.epsilon if each.norm else None for each in (step.queries, step.keys))
    attend, rotation = step.attend, step.rotation or UNTURNED
    return head_constants(
        attend.scale, of_queries, of_keys, rotation, attend.value_epsilon, attend.query_epsilon
    )


def head_constants(
    scale: float,
    query_epsilon: float | None,
    key_epsilon: float | None,
    rotation: Rotation,
    value_epsilon: float | None = None,
    unit_epsilon: float | None = None,
) -> tuple[tuple[str, Constant], ...]:
    """For templates/attention/heads.cuh. Heads without an epsilon have no norm."""
    return constants(
        SCORE_SCALE=float(scale),
        QUERY_NORMED=query_epsilon is not None,
        QUERY_EPSILON=float(query_epsilon or 0),
        KEY_NORMED=key_epsilon is not None,
        KEY_EPSILON=float(key_epsilon or 0),
        VALUE_NORMED=value_epsilon is not None,
        VALUE_EPSILON=float(value_epsilon or 0),
        UNIT_QUERIES=unit_epsilon is not None,
        UNIT_EPSILON=float(unit_epsilon or 0),
        TURNING_PAIRS=len(rotation.frequencies),
        ADJACENT=rotation.adjacent,
        ROTARY_SCALE=float(rotation.scale),
        FREQUENCIES=rotation.frequencies,
    )


def _cache_arguments(step: AttentionStep, at: Places) -> Arguments:
    return {
        "const Batch* batch": BATCH,
        "const long long* pages": ("pages", step.attend.sliding_window or 0),
        "size_t page_offset": (
            "cache",
            step.attend.out if step.attend.lender is None else step.attend.lender,
        ),
        "const long long* full_pages": ("pages", 0) if step.keep else NULL,
        "size_t summaries_offset": ("cache", step.keep.out) if step.keep else NULL,
        "uint4* queries": at.temporary(0),
        "uint4* passing": at.temporary(1),
    }


def _head_arguments(step: AttentionStep, at: Places) -> Arguments:
    values = step.attend.value if step.attend.lender is None else None
    return {
        "const float* q": at.value(step.queries.x),
        "const float* k": at.value(step.keys.x),
        "const float* v": at.value(step.keep.x if step.keep else values),
        "const float* turned_q": at.value(step.turned[0] if step.turned else None),
        "const float* turned_k": at.value(step.turned[1] if step.turned else None),
        "const float* query_norm": at.weight(step.queries.norm.weight if step.queries.norm else None),
        "const float* key_norm": at.weight(step.keys.norm.weight if step.keys.norm else None),
    }


def _output_arguments(step: AttentionStep, at: Places) -> Arguments:
    return {
        "const float* sinks": at.weight(step.attend.sinks),
        "const float* gate": at.value(step.attend.gate),
        "float* y": at.value(step.attend.out),
    }


def _described(attend: Attend) -> str:
    sliding = f" and a sliding window of {attend.sliding_window}" if attend.sliding_window else ""
    return f"{attend.heads} and {attend.kv_heads} heads of {attend.head_dim} in {attend.kv_type}{sliding}"
