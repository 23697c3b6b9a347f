"""What a sequence keeps of its tokens, and the tables that find it.

It keeps *blocks*, each with a part for every layer of the stage that has its *kind*: pages of full
attention, pages of a sliding window, whose kind is the window's length, and one recurrent state.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod

from strata_compile.formats.dtypes.kv_types import kv_bytes, kv_type_named
from strata_compile.formats.graph.operators import (
    Attend,
    Compress,
    Delta,
    Draft,
    Index,
    Keep,
    ModelGraph,
    Paged,
    Recall,
    Recurrent,
    Scan,
    Value,
    borrows,
)
from strata_compile.formats.graph.weights import WARP_ROWS, operators_of
from strata_compile.formats.kernels.batch import MOST_SEQUENCES, PAGE_TOKENS
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS
from strata_compile.formats.model import align

HEAD_ALIGNMENT = 64  # and a cached head to what eight lanes load at once
SCORED_ROWS, SCORE_RUN = 512, 16  # an Index scores so many rows at a time, and keeps the scores in such runs
_MOST_PART_DIM = 256  # for more, a warp has too few registers
FULL, STATE = 0, -1  # kinds of block


def paged_of(graph: ModelGraph, layers: range) -> list[Paged]:
    return [each for each in operators_of(graph, layers) if isinstance(each, Paged) and not borrows(each)]


def cached_head_dim(paged: Attend | Index) -> int:
    return align(paged.head_dim, HEAD_ALIGNMENT * head_parts(paged)) + paged.turned_dim


def head_parts(paged: Attend | Index) -> int:
    """So many warps share the sums of a head's values."""
    return -(-paged.head_dim // _MOST_PART_DIM)


def with_kv_type(graph: ModelGraph, name: str) -> ModelGraph:
    """For all of its attention. An Index's own keys stay float16."""
    kv_type = kv_type_named(name)
    operators = (
        replace(each, kv_type=kv_type) if isinstance(each, Attend | Keep) else each
        for each in graph.operators
    )
    return replace(graph, operators=tuple(operators))


def page_blocks(paged: Index | Keep) -> int:
    """The most that end in one page, which is where a block's key or summary lies."""
    return -(-PAGE_TOKENS // paged.block_tokens)


def page_bytes(paged: Paged) -> int:
    """Attention's page is [kv_heads, keys and values, PAGE_TOKENS] heads in its KV type, or if it is
    latent, just the keys. An Index has the blocks' keys as float16, and the tokens' if it takes their
    mean. A Compress has each token's two inputs as they are."""
    if isinstance(paged, Index):
        return (PAGE_TOKENS * (paged.weights is None) + page_blocks(paged)) * cached_head_dim(paged) * 2
    if isinstance(paged, Compress):
        return PAGE_TOKENS * 2 * paged.input_width * 4
    if isinstance(paged, Keep):
        return align(page_blocks(paged) * kv_bytes(paged.kv_type, paged.head_dim))
    return (
        paged.kv_heads
        * (1 if paged.value is None else 2)
        * PAGE_TOKENS
        * kv_bytes(paged.kv_type, cached_head_dim(paged))
    )


def scores_bytes(paged: Paged) -> int:
    """Of a page's blocks of tokens: float32 [runs, SCORED_ROWS, SCORE_RUN], which all layers share."""
    runs = -(-PAGE_TOKENS // (paged.block_tokens * SCORE_RUN)) if isinstance(paged, Index) else 0
    return runs * SCORED_ROWS * SCORE_RUN * 4


def kept_tokens(sliding_window: int) -> int:
    """So that a window of drafts can be taken back."""
    return sliding_window + WINDOW_TOKENS


def kind_of(operator: Paged | Recurrent) -> int:
    return STATE if isinstance(operator, Recurrent) else operator.sliding_window or FULL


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


def recurrent_of(graph: ModelGraph, layers: range) -> list[Recurrent]:
    return [each for each in operators_of(graph, layers) if isinstance(each, Recurrent)]


def recent_rows(recurrent: Recurrent) -> int:
    """Those whose inputs a sequence keeps: a window, beside a state two, and what the convolution sees."""
    if isinstance(recurrent, Draft):
        return WINDOW_TOKENS + 1
    if isinstance(recurrent, Recall):
        return WINDOW_TOKENS + (recurrent.tap_count - 1) * recurrent.dilation
    return 2 * WINDOW_TOKENS + recurrent.tap_count - 1


def recent_row_floats(operator: Delta | Scan) -> int:
    """The channels, and room for each head's alpha and beta."""
    heads = operator.state_shape[0]
    alphas = operator.alpha_bias.shape[0] if isinstance(operator, Delta) else heads
    return align(operator.channels + alphas + heads, WARP_ROWS)


def state_bytes(graph: ModelGraph, recurrent: Recurrent) -> int:
    """Of one sequence: the recent rows. A Delta or a Scan has each head's state before them, and after them
    how many tokens each head has taken in."""
    if not isinstance(recurrent, Delta | Scan):
        return align(4 * recent_rows(recurrent) * graph.widths[recurrent.out])
    states = prod(recurrent.state_shape) + recurrent.state_shape[0]
    return align(4 * (states + recent_rows(recurrent) * recent_row_floats(recurrent)))


def part_bytes(graph: ModelGraph, layers: range) -> dict[Paged | Recurrent, int]:
    pages: dict[Paged | Recurrent, int] = {each: page_bytes(each) for each in paged_of(graph, layers)}
    return pages | {each: state_bytes(graph, each) for each in recurrent_of(graph, layers)}


@dataclass(frozen=True)
class BlockLayout:
    """Of a stage. Parts follow one another in the order of their layers, and the room for scores is last."""

    offsets: Mapping[Value, int]  # of each part, by its operator's output
    kept_bytes: Mapping[int, int]  # by kind: the parts, which outlast a step
    sizes: Mapping[int, int]  # likewise, with the room for scores

    @classmethod
    def of(cls, graph: ModelGraph, layers: range) -> "BlockLayout":
        offsets, kept = dict[Value, int](), dict[int, int]()
        for operator, size in part_bytes(graph, layers).items():
            offsets[operator.out] = kept.get(kind_of(operator), 0)
            kept[kind_of(operator)] = offsets[operator.out] + size
        scores = max(map(scores_bytes, paged_of(graph, layers)), default=0)
        return cls(offsets, kept, {kind: size + scores * (kind == FULL) for kind, size in kept.items()})

    def reserve_bytes(self, context: int) -> int:
        return sum(sequence_blocks(kind, context) * size for kind, size in self.sizes.items())


def sequence_bytes(graph: ModelGraph, layers: range, context: int) -> int:
    """What the layers keep of one sequence."""
    parts = part_bytes(graph, layers)
    return sum(sequence_blocks(kind_of(each), context) * size for each, size in parts.items())


def context_bytes(graph: ModelGraph, layers: range, context: int) -> dict[tuple[str, int], int]:
    """What a stage's layers share, as a program names it."""
    tables = {
        table_name(kind): table_bytes(kind, context) for kind in map(kind_of, part_bytes(graph, layers))
    }
    scores = max(map(scores_bytes, paged_of(graph, layers)), default=0)
    return tables | {("scores", 0): sequence_blocks(FULL, context) * scores}


def cache_bytes(graph: ModelGraph, layers: range, context: int) -> int:
    """The reserve, which holds one sequence, and the tables."""
    return sequence_bytes(graph, layers, context) + sum(context_bytes(graph, layers, context).values())
