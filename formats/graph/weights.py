"""Which weights a stage holds, and where.

`layers` is a stage's range of the model's layers. The last stage also runs the head.
"""

from collections.abc import Iterable, Sequence

from strata_compile.formats.dtypes.quant import TYPES_BY_NAME
from strata_compile.formats.graph.operators import (
    Embed,
    ModelGraph,
    Ngrams,
    Operator,
    Receive,
    Send,
    Value,
    Weight,
    weights_of,
)
from strata_compile.formats.kernels.batch import MOST_ROWS
from strata_compile.formats.model import align

WARP_ROWS = 32  # a matrix's rows and a value's width are padded to whole warps


def operators_of(graph: ModelGraph, layers: range) -> list[Operator]:
    end = layers.stop + (layers.stop == graph.layer_count)
    return [each for each in graph.operators if layers.start <= each.layer < end] if layers else []


def all_weights(operators: Iterable[Operator]) -> list[Weight]:
    return list(dict.fromkeys(weight for each in operators for weight in weights_of(each)))


def stage_weights(graph: ModelGraph, layers: range) -> tuple[list[Weight], list[Weight]]:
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


def ngrams_of(graph: ModelGraph, layers: range | None = None) -> Ngrams | None:
    operators = graph.operators if layers is None else operators_of(graph, layers)
    return next((each for each in operators if isinstance(each, Ngrams)), None)


def ngram_row_bytes(ngrams: Ngrams) -> int:
    """A token's rows of the table, as the host hands them over."""
    return align(TYPES_BY_NAME[ngrams.table.type].size_bytes(len(ngrams.sizes) * ngrams.table.shape[1]), 16)


def relayed(operators: Sequence[Operator]) -> tuple[list[Value], list[Value]]:
    """The values that they receive from another host, and those that they send to one."""
    sent = [value for each in operators if isinstance(each, Send) for value in each.values]
    return [each.out for each in operators if isinstance(each, Receive)], sent


def relayed_row_bytes(graph: ModelGraph, values: Iterable[Value]) -> int:
    """Between hosts, all rows of one value come before those of the next, each padded as on a card."""
    return sum(4 * align(graph.widths[value], WARP_ROWS) for value in values)


def host_bytes(graph: ModelGraph, layers: range) -> int:
    """The embedding, unless the same card needs it as the head, a step's n-gram rows, and its values on their
    way from and to other hosts."""
    ngrams = ngrams_of(graph, layers)
    rows_bytes = MOST_ROWS * ngram_row_bytes(ngrams) if ngrams else 0
    rows_bytes += MOST_ROWS * sum(relayed_row_bytes(graph, n) for n in relayed(operators_of(graph, layers)))
    return rows_bytes + sum(map(weight_bytes, stage_weights(graph, layers)[1]))
