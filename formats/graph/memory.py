"""Where a graph's weights, KV cache and values lie. The planner reserves what the runtime takes.

`layers` is a stage's range of the model's layers. The last stage also runs the head.

A sequence keeps *blocks*, each with a part for every layer of the stage that has its *kind*: pages of full
attention, pages of a sliding window, whose kind is the window's length, and one recurrent state.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate

from strata_compile.formats import reserves
from strata_compile.formats.batch import BATCH, MOST_ROWS, MOST_SEQUENCES, PAGE_TOKENS
from strata_compile.formats.graph.fusion import (
    Attention,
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
    Embed,
    Graph,
    Index,
    Ngrams,
    Operator,
    Paged,
    Recall,
    Recurrent,
    Value,
    Weight,
    weights_of,
)
from strata_compile.formats.kv_types import kv_bytes, kv_type_named
from strata_compile.formats.model import Model, align
from strata_compile.formats.quant import TYPES_BY_NAME
from strata_compile.formats.scratch import WINDOW_TOKENS, input_bytes, scratch_for, workspace_row_bytes

WARP_ROWS = 32  # a matrix's rows and a value's width are padded to whole warps
HEAD_ALIGNMENT = 64  # and a cached head to what eight lanes load at once
BLOCK_HEADS, SPARSE_HEADS = 8, 16  # query heads that share one pass over the cache, and over chosen blocks
SCORED_ROWS, SCORE_RUN = 512, 16  # an Index scores so many rows at a time, and keeps the scores in such runs
DELTA_TILE_TOKENS = 32  # of a prompt, which a recurrent state takes in together
TICKET_BYTES = 256  # counters by which the last of some blocks knows that it is the last
FULL, STATE = 0, -1  # kinds of block
_ATTENTION_BLOCKS = 128
_ROW_ALIGNMENT = 32  # a pool's rows are a multiple of 8, so every buffer starts on 256 bytes


def operators_of(graph: Graph, layers: range) -> list[Operator]:
    end = layers.stop + (layers.stop == graph.layer_count)
    return [each for each in graph.operators if layers.start <= each.layer < end] if layers else []


def all_weights(operators: Iterable[Operator]) -> list[Weight]:
    return list(dict.fromkeys(weight for each in operators for weight in weights_of(each)))


def stage_weights(graph: Graph, layers: range) -> tuple[list[Weight], list[Weight]]:
    """Those on the card, and those in pinned host memory: a table of which a token reads just one row.

    An n-gram table is in neither.
    """
    operators = operators_of(graph, layers)
    on_card = all_weights(each for each in operators if not isinstance(each, Embed | Ngrams))
    tables = all_weights(each for each in operators if isinstance(each, Embed))
    return on_card, [table for table in tables if table not in on_card]


def weight_bytes(weight: Weight) -> int:
    rows, *columns = weight.shape
    row_bytes = TYPES_BY_NAME[weight.type].size_bytes(*columns) if columns else 4
    return align(align(rows, WARP_ROWS) * row_bytes)


def ngrams_of(graph: Graph, layers: range | None = None) -> Ngrams | None:
    operators = graph.operators if layers is None else operators_of(graph, layers)
    return next((each for each in operators if isinstance(each, Ngrams)), None)


def ngram_row_bytes(ngrams: Ngrams) -> int:
    """A token's rows of the table, as the host hands them over."""
    return align(TYPES_BY_NAME[ngrams.table.type].size_bytes(len(ngrams.sizes) * ngrams.table.shape[1]), 16)


def pinned_bytes(graph: Graph, layers: range) -> int:
    """The embedding, unless the same card needs it as the head, and a step's n-gram rows."""
    ngrams = ngrams_of(graph, layers)
    rows_bytes = MOST_ROWS * ngram_row_bytes(ngrams) if ngrams else 0
    return rows_bytes + sum(map(weight_bytes, stage_weights(graph, layers)[1]))


def paged_of(graph: Graph, layers: range) -> list[Paged]:
    return [each for each in operators_of(graph, layers) if isinstance(each, Paged)]


def cached_head_dim(paged: Paged) -> int:
    return align(paged.head_dim, HEAD_ALIGNMENT)


def with_kv_type(graph: Graph, name: str) -> Graph:
    """For all of its attention. An Index's own keys stay float16."""
    kv_type = kv_type_named(name)
    operators = (
        replace(each, kv_type=kv_type) if isinstance(each, Attend) else each for each in graph.operators
    )
    return replace(graph, operators=tuple(operators))


def page_bytes(paged: Paged) -> int:
    """Attention's page is [kv_heads, keys and values, PAGE_TOKENS] heads in its KV type. An Index has the
    tokens' keys and then the blocks', as float16."""
    if isinstance(paged, Index):
        return (PAGE_TOKENS + PAGE_TOKENS // paged.block_tokens) * cached_head_dim(paged) * 2
    return paged.kv_heads * 2 * PAGE_TOKENS * kv_bytes(paged.kv_type, cached_head_dim(paged))


def scores_bytes(paged: Paged) -> int:
    """Of a page's blocks of tokens: float32 [runs, SCORED_ROWS, SCORE_RUN], which all layers share."""
    runs = -(-PAGE_TOKENS // (paged.block_tokens * SCORE_RUN)) if isinstance(paged, Index) else 0
    return runs * SCORED_ROWS * SCORE_RUN * 4


def kept_tokens(window: int) -> int:
    """So that a window of drafts can be taken back."""
    return window + WINDOW_TOKENS


def kind_of(operator: Paged | Recurrent) -> int:
    return STATE if isinstance(operator, Recurrent) else operator.window or FULL


def table_places(kind: int, context: int) -> int:
    return 1 if kind == STATE else -(-context // PAGE_TOKENS)


def table_bytes(kind: int, context: int) -> int:
    """The blocks' addresses, as int64 [places, MOST_SEQUENCES]."""
    return align(table_places(kind, context) * MOST_SEQUENCES * 8)


def table_name(kind: int) -> tuple[str, int]:
    """As a program has it."""
    return ("states", 0) if kind == STATE else ("pages", kind)


def sequence_blocks(kind: int, context: int) -> int:
    """The most that a sequence holds. During a step, a sliding window has its old pages and its new ones."""
    places = table_places(kind, context)
    return places if kind in (FULL, STATE) else min(places, 2 * (-(-kept_tokens(kind) // PAGE_TOKENS) + 1))


def recurrent_of(graph: Graph, layers: range) -> list[Recurrent]:
    return [each for each in operators_of(graph, layers) if isinstance(each, Recurrent)]


def recent_rows(recurrent: Recurrent) -> int:
    """Those whose inputs a sequence keeps: a window, for a Delta two, and what the convolution sees too."""
    if isinstance(recurrent, Recall):
        return WINDOW_TOKENS + (recurrent.tap_count - 1) * recurrent.dilation
    return 2 * WINDOW_TOKENS + recurrent.tap_count - 1


def recent_row_floats(delta: Delta) -> int:
    """`mixed`, `alpha` and `beta`."""
    return align(delta.channels + 2 * delta.value_heads, WARP_ROWS)


def prepared_row_bytes(delta: Delta) -> int:
    """Of a prompt: float16 queries and keys, and for each value head three rows of a tile and four floats."""
    return 2 * delta.key_heads * delta.head_dim * 2 + delta.value_heads * (3 * DELTA_TILE_TOKENS * 2 + 16)


def state_bytes(recurrent: Recurrent) -> int:
    """Of one sequence: the recent rows. A Delta has each head's state before them, and after them how many
    tokens each head has taken in."""
    if isinstance(recurrent, Recall):
        return align(4 * recent_rows(recurrent) * recurrent.channels)
    states = recurrent.value_heads * (recurrent.head_dim**2 + 1)
    return align(4 * (states + recent_rows(recurrent) * recent_row_floats(recurrent)))


def part_bytes(graph: Graph, layers: range) -> dict[Paged | Recurrent, int]:
    pages: dict[Paged | Recurrent, int] = {each: page_bytes(each) for each in paged_of(graph, layers)}
    return pages | {each: state_bytes(each) for each in recurrent_of(graph, layers)}


@dataclass(frozen=True)
class BlockLayout:
    """Of a stage. Parts follow one another in the order of their layers, and the room for scores is last."""

    offsets: Mapping[Value, int]  # of each part, by its operator's output
    kept_bytes: Mapping[int, int]  # by kind: the parts, which outlast a step
    sizes: Mapping[int, int]  # likewise, with the room for scores

    @classmethod
    def of(cls, graph: Graph, layers: range) -> "BlockLayout":
        offsets, kept = dict[Value, int](), dict[int, int]()
        for operator, size in part_bytes(graph, layers).items():
            offsets[operator.out] = kept.get(kind_of(operator), 0)
            kept[kind_of(operator)] = offsets[operator.out] + size
        scores = max(map(scores_bytes, paged_of(graph, layers)), default=0)
        return cls(offsets, kept, {kind: size + scores * (kind == FULL) for kind, size in kept.items()})

    def reserve_bytes(self, context: int) -> int:
        return sum(sequence_blocks(kind, context) * size for kind, size in self.sizes.items())


def sequence_bytes(graph: Graph, layers: range, context: int) -> int:
    """What the layers keep of one sequence."""
    parts = part_bytes(graph, layers)
    return sum(sequence_blocks(kind_of(each), context) * size for each, size in parts.items())


def context_bytes(graph: Graph, layers: range, context: int) -> dict[tuple[str, int], int]:
    """What a stage's layers share, as a program names it."""
    tables = {
        table_name(kind): table_bytes(kind, context) for kind in map(kind_of, part_bytes(graph, layers))
    }
    scores = max(map(scores_bytes, paged_of(graph, layers)), default=0)
    return tables | {("scores", 0): sequence_blocks(FULL, context) * scores}


def cache_bytes(graph: Graph, layers: range, context: int) -> int:
    """The reserve, which holds one sequence, and the tables."""
    return sequence_bytes(graph, layers, context) + sum(context_bytes(graph, layers, context).values())


def head_blocks(attend: Attend) -> int:
    """For each KV head."""
    return -(-attend.heads // attend.kv_heads // (BLOCK_HEADS if attend.blocks is None else SPARSE_HEADS))


def attention_slices(attend: Attend) -> int:
    """The most blocks that share one row's pass over the cache. It fixes the order of sums."""
    return max(1, min(_ATTENTION_BLOCKS // (attend.kv_heads * head_blocks(attend)), 64))


def partial_bytes(attend: Attend) -> int:
    """Each slice's sums, peak and total for each head, for the rows of a window."""
    return align(WINDOW_TOKENS * attend.heads * attention_slices(attend) * (cached_head_dim(attend) + 4) * 4)


def sampling_bytes(vocabulary: int) -> int:
    """What the sampler's kernels hand to each other, for all outputs: 8 bytes for each 128 tokens."""
    return align(WINDOW_TOKENS * -(-vocabulary // 128) * 8)


def value_row_bytes(graph: Graph, value: Value) -> int:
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
def pools(graph: Graph, experts_row_bytes: int) -> Pools:
    """The same on every card, so a value keeps its offset from stage to stage."""
    body = tuple(step for step in fuse(graph) if step.layer < graph.layer_count)
    head = tuple(step for step in fuse(graph) if step.layer == graph.layer_count)
    body_pool = _pool(graph, body, crossing(graph, graph.layer_count), experts_row_bytes)
    return Pools(body, head, body_pool, _pool(graph, head, [graph.logits], experts_row_bytes))


def crossing(graph: Graph, layer: int) -> list[Value]:
    """The values that earlier layers hand to this one and to those after it."""
    made = {value for step in fuse(graph) if step.layer < layer for value in writes(step)}
    return sorted({value for step in fuse(graph) if step.layer >= layer for value in reads(step)} & made)


def fixed_bytes(graph: Graph, layers: range, experts_row_bytes: int) -> dict[str, int]:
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
    model: Model, graph: Graph, layers: range, chunk_tokens: int, context: int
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


def _temporaries(graph: Graph, step: Step, experts_row_bytes: int) -> list[int]:
    match step:
        case Projection():  # the norm's factor, and the input in each type's form
            return [4, *(input_bytes([name], graph.widths[step.x]) for name in input_types(step))]
        case Attention():  # the queries, and the pages of a prompt that are out of the window by its end
            passing = page_bytes(step.attend) // PAGE_TOKENS if step.attend.window else 0
            return [step.attend.heads * cached_head_dim(step.attend) * 2, passing]
        case Delta():
            return [prepared_row_bytes(step)]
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


def _connection_temporaries(graph: Graph, step: Connection) -> list[int]:
    """What each stream adds to the sums; then, for a prompt, the results of `down`, the input of `up`, and
    room that serves first for the input of `down` and then for the results of `up`."""
    mix, wide = step.mix, graph.widths[step.mix.x]
    streams = wide // graph.widths[mix.out]
    sums = streams * (mix.rank + WARP_ROWS) * 4
    return [sums, 4 * mix.rank, input_bytes([mix.up.type], mix.rank), 4 * wide]


def _pool(graph: Graph, steps: Sequence[Step], kept: Iterable[Value], experts_row_bytes: int) -> Pool:
    lives: dict[Value, range] = {}
    for time, step in enumerate(steps):
        lives |= {value: range(time, time + 1) for value in writes(step)}
        lives |= {value: range(lives.get(value, range(0)).start, time + 1) for value in sorted(reads(step))}
    lives |= {value: range(lives[value].start, len(steps)) for value in kept}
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
    buffers = [
        (size, range(together.get(life[0], life).start, together.get(life[-1], life).stop))
        for size, life in buffers
    ]
    offsets = _first_fit(buffers, len(steps))
    starts = offsets[len(lives) :]
    return Pool(
        dict(zip(lives, offsets, strict=False)),
        [list(accumulate(each[:-1], initial=start)) for start, each in zip(starts, sizes, strict=True)],
        max(offset + size for offset, (size, _) in zip(offsets, buffers, strict=True)),
    )


def _first_fit(buffers: Sequence[tuple[int, range]], times: int) -> list[int]:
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
