"""Where a step's values lie, and all that a stage takes. The planner reserves what the runtime takes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from strata_compile.formats.graph.caches import (
    cache_bytes,
    cached_head_dim,
    head_parts,
    page_bytes,
)
from strata_compile.formats.graph.draft import draft_of
from strata_compile.formats.graph.fusion import (
    AttentionStep,
    Blending,
    Connection,
    Mixture,
    Projection,
    Step,
    beside_experts,
    fuse,
    reads,
    writes,
)
from strata_compile.formats.graph.operators import (
    Attend,
    Delta,
    Draft,
    Index,
    ModelGraph,
    Recall,
    Value,
    borrows,
)
from strata_compile.formats.graph.weights import (
    WARP_ROWS,
    operators_of,
    stage_weights,
    weight_bytes,
)
from strata_compile.formats.kernels.batch import BATCH, PAGE_TOKENS
from strata_compile.formats.kernels.scratch import (
    WINDOW_TOKENS,
    input_bytes,
    scratch_for,
    workspace_row_bytes,
)
from strata_compile.formats.model import Model, align
from strata_compile.formats.plans import reserves

BLOCK_HEADS, GATHERING_HEADS = 8, 16  # query heads that share one pass over the cache, and one that gathers
DELTA_TILE_TOKENS = 32  # of a prompt, which a recurrent state takes in together
BLEND_COLUMNS = 128  # of each stream, whose share of a row's logits one block sums
TICKET_BYTES = 256  # counters by which the last of some blocks knows that it is the last
SAMPLING_TICKETS_AT = TICKET_BYTES // 2  # apart, since sampling may run beside a draft layer
_ATTENTION_BLOCKS = 128
_ROW_ALIGNMENT = 32  # a pool's rows are a multiple of 8, so every buffer starts on 256 bytes


def prepared_row_bytes(delta: Delta) -> int:
    """Of a prompt: float16 queries and keys, and for each value head three rows of a tile and four floats.
    Where channels fade on their own, the keys are there twice."""
    vectors = (2 + delta.by_channel) * delta.key_heads
    return vectors * delta.head_dim * 2 + delta.value_heads * (3 * DELTA_TILE_TOKENS * 2 + 16)


def gathers(attend: Attend) -> bool:
    """Whether a few rows take their tokens through shared memory, and not straight into registers."""
    return attend.blocks is not None or attend.value is None or head_parts(attend) > 1 or borrows(attend)


def head_blocks(attend: Attend) -> int:
    """For each KV head."""
    return -(-attend.heads // attend.kv_heads // (GATHERING_HEADS if gathers(attend) else BLOCK_HEADS))


def attention_slices(attend: Attend) -> int:
    """The most blocks that share one row's pass over the cache. It fixes the order of sums."""
    return max(1, min(_ATTENTION_BLOCKS // (attend.kv_heads * head_blocks(attend)), 64))


def partial_bytes(attend: Attend) -> int:
    """Each slice's sums, peak and total for each head, for the rows of a window."""
    return align(WINDOW_TOKENS * attend.heads * attention_slices(attend) * (cached_head_dim(attend) + 4) * 4)


def sampling_bytes(vocabulary: int) -> int:
    """What the sampler's kernels hand to each other, for all outputs: 8 bytes for each 128 tokens."""
    return align(WINDOW_TOKENS * -(-vocabulary // 128) * 8)


def value_row_bytes(graph: ModelGraph, value: Value) -> int:
    return align(graph.widths[value], WARP_ROWS) * 4


def input_types(step: Projection) -> list[str]:
    return sorted({product.weight.type for product in step.products})


@dataclass(frozen=True)
class Pool:
    """Buffers that share memory as far as their lifetimes allow. All figures are bytes for each row, so in a
    pool with room for n rows, a buffer starts n times its offset from the pool's start."""

    values: Mapping[Value, int]
    temporaries: Sequence[Sequence[int]]  # by step
    row_bytes: int

    def size_bytes(self, rows: int) -> int:
        return align(rows, WINDOW_TOKENS) * self.row_bytes


@dataclass(frozen=True)
class Pools:
    body_steps: tuple[Step, ...]
    head_steps: tuple[Step, ...]
    body: Pool  # a row for each token
    head: Pool  # a row for each output


@lru_cache(maxsize=4)
def pools(graph: ModelGraph, experts_row_bytes: int) -> Pools:
    """The same on every card, so a value keeps its offset from stage to stage."""
    body = tuple(step for step in fuse(graph) if step.layer < graph.layer_count)
    head = tuple(step for step in fuse(graph) if step.layer == graph.layer_count)
    ends, again = dict.fromkeys(crossing(graph, graph.layer_count), len(body)), []
    if draft := draft_of(graph):
        # The model's head and the first draft's input are taken before the rest of the draft layer runs.
        earlier = {value for step in body[: body.index(draft)] for value in writes(step)}
        ends |= dict.fromkeys(earlier & {*ends, draft.x}, steps_without_drafting(graph, body))
        ends[draft.result], again = len(body), [draft.out]
    body_pool = _pool(graph, body, ends, experts_row_bytes, again)
    return Pools(body, head, body_pool, _pool(graph, head, {graph.logits: len(head)}, experts_row_bytes))


def steps_without_drafting(graph: ModelGraph, body: Sequence[Step]) -> int:
    """How many of the body's steps always run. A draft layer then goes only as far as its cache."""
    if not draft_of(graph):
        return len(body)
    keeps = (
        isinstance(step, Draft) or (isinstance(step, AttentionStep) and not borrows(step.attend))
        for step in body
    )
    return max(n + 1 for n, does in enumerate(keeps) if does)


def crossing(graph: ModelGraph, layer: int) -> list[Value]:
    """The values that earlier layers hand to this one and to those after it."""
    made = {value for step in fuse(graph) if step.layer < layer for value in writes(step)}
    return sorted({value for step in fuse(graph) if step.layer >= layer for value in reads(step)} & made)


def fixed_bytes(graph: ModelGraph, layers: range, experts_row_bytes: int) -> dict[str, int]:
    """A stage's buffers whose sizes depend neither on the rows of a step nor on the context."""
    attends = (each for each in operators_of(graph, layers) if isinstance(each, Attend))
    sizes = {
        "batch": align(BATCH.itemsize),
        "tickets": TICKET_BYTES,
        "partials": max(map(partial_bytes, attends), default=0),
    }
    if layers.stop == graph.layer_count:
        sizes["head"] = pools(graph, experts_row_bytes).head.size_bytes(WINDOW_TOKENS)
        sizes["sampling"] = sampling_bytes(graph.vocabulary)
    return sizes


def stage_reserves(
    model: Model, graph: ModelGraph, layers: range, chunk_tokens: int, context: int
) -> dict[str, int]:
    """All that a card takes for the dense part. The body's pool is the experts' scratch, made larger."""
    if not layers:
        return dict.fromkeys(reserves.OF_THE_DENSE_PART, 0)
    row_bytes = workspace_row_bytes(model)
    more_bytes = (
        pools(graph, row_bytes).body.size_bytes(chunk_tokens) - scratch_for(model, chunk_tokens).pool_bytes
    )
    return {
        reserves.DENSE_WEIGHTS: sum(map(weight_bytes, stage_weights(graph, layers)[0])),
        reserves.KV_CACHE: cache_bytes(graph, layers, context),
        reserves.ACTIVATIONS: max(more_bytes, 0) + sum(fixed_bytes(graph, layers, row_bytes).values()),
    }


def _temporaries(graph: ModelGraph, step: Step, experts_row_bytes: int) -> list[int]:
    match step:
        case Projection():  # the norm's factor, and the input in each type's form
            return [4, *(input_bytes([name], graph.widths[step.x]) for name in input_types(step))]
        case AttentionStep():  # the queries, and a prompt's pages that slide out of sight by its end
            passing = page_bytes(step.attend) // PAGE_TOKENS if step.attend.sliding_window else 0
            return [step.attend.heads * cached_head_dim(step.attend) * 2, passing]
        case Delta():  # and what outlasts a tile, of each channel
            return [prepared_row_bytes(step), 4 * graph.widths[step.out] * step.by_channel]
        case Blending():  # each block's sums
            return [-(-graph.widths[step.mix.out] // BLEND_COLUMNS) * WARP_ROWS * 4]
        case Index():  # the queries
            return [step.heads * cached_head_dim(step) * 2]
        case Connection():
            return _connection_temporaries(graph, step)
        case Recall():  # the convolution's input
            return [4 * step.channels]
        case Mixture():
            return [experts_row_bytes]
        case _:
            return []


def _connection_temporaries(graph: ModelGraph, step: Connection) -> list[int]:
    """What each stream adds to the sums; then, for a prompt, the results of `down`, the input of `up`, and
    room that serves first for the input of `down` and then for the results of `up`."""
    mix, wide = step.mix, graph.widths[step.mix.x]
    streams = wide // graph.widths[mix.out]
    sums = streams * (mix.rank + WARP_ROWS) * 4
    return [sums, 4 * mix.rank, input_bytes([mix.up.type], mix.rank), 4 * wide]


def _pool(
    graph: ModelGraph,
    steps: Sequence[Step],
    ends: Mapping[Value, int],
    experts_row_bytes: int,
    again: Collection[Value] = (),
) -> Pool:
    """Values in `ends` outlast so many steps. Those in `again` are then refilled from the last result."""
    lives: dict[Value, range] = {}
    for time, step in enumerate(steps):
        lives |= {value: range(time, time + 1) for value in writes(step)}
        lives |= {value: range(lives.get(value, range(0)).start, time + 1) for value in sorted(reads(step))}
    lives |= {value: range(lives[value].start, end) for value, end in ends.items()}
    sizes = [
        [align(size, _ROW_ALIGNMENT) for size in _temporaries(graph, step, experts_row_bytes)]
        for step in steps
    ]
    buffers = [(value_row_bytes(graph, value), life) for value, life in lives.items()]
    buffers += [(sum(each), range(time, time + 1)) for time, each in enumerate(sizes)]
    together = {
        time: range(before.start, place + 1)
        for place, before in beside_experts(steps).items()
        for time in (*before, place)
    }
    needs = [
        (size, [*range(together.get(life[0], life).start, together.get(life[-1], life).stop)])
        for size, life in buffers
    ]
    for value in again:
        needs[list(lives).index(value)][1].append(len(steps) - 1)
    offsets = _first_fit(needs, len(steps))
    starts = offsets[len(lives) :]
    return Pool(
        dict(zip(lives, offsets, strict=False)),
        [list(accumulate(each[:-1], initial=start)) for start, each in zip(starts, sizes, strict=True)],
        max(offset + size for offset, (size, _) in zip(offsets, buffers, strict=True)),
    )


def _first_fit(buffers: Sequence[tuple[int, Sequence[int]]], times: int) -> list[int]:
    """An offset for each size and lifetime. The largest go first."""
    taken: list[list[tuple[int, int]]] = [[] for _ in range(times)]
    offsets = [0] * len(buffers)
    for index, (size, life) in sorted(enumerate(buffers), key=lambda each: -each[1][0]):
        for start, end in sorted(span for time in life for span in taken[time]):
            if start >= offsets[index] + size:
                break
            offsets[index] = max(offsets[index], end)
        for time in life:
            taken[time].append((offsets[index], offsets[index] + size))
    return offsets
