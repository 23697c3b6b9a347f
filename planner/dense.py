"""What a card needs, besides experts, to run a range of the model's layers.

With a graph, that is the program's exact memory plan. Without one, it is estimated for transformers. `layers`
counts all of the model's layers, MoE or not: a card that runs everything has `range(layer_count)`.
"""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from strata_compile.formats.dense_estimates import (
    dense_bytes,
    dense_read_bytes,
    estimated_reserves,
    kv_cache_bytes,
)
from strata_compile.formats.graph import memory
from strata_compile.formats.graph.operators import Graph
from strata_compile.formats.model import Model
from strata_compile.formats.units import format_size
from strata_compile.planner.arrays import Ints


@lru_cache(maxsize=256)
def dense_reserves(model: Model, layers: range, chunk_tokens: int, context: int) -> Mapping[str, int]:
    if model.graph is None:
        return estimated_reserves(model, layers, chunk_tokens, context)
    return memory.stage_reserves(model, model.graph, layers, chunk_tokens, context)


@lru_cache(maxsize=8)
def stage_bytes(model: Model, chunk_tokens: int, context: int) -> Ints:
    """[first layer, end layer]: the sum of `dense_reserves`, for every range that is not empty.

    Weights and caches add up by layer. The rest is paid once, and depends only on which kinds of layer the
    stage has. So the memory plan is asked about each layer, and about one range for each set of kinds.
    """
    count = model.layer_count
    own, kinds = zip(*(_layer(model, range(n, n + 1), context) for n in range(count)), strict=True)
    before = np.cumsum([0, *own])
    table: Ints = before - before[:, None]
    once: dict[frozenset[object], int] = {}
    for first in range(count):
        held: frozenset[object] = frozenset()
        for end in range(first + 1, count + 1):
            held |= kinds[end - 1]
            if held not in once:
                sizes = dense_reserves(model, range(first, end), chunk_tokens, context)
                once[held] = sum(sizes.values()) - table[first, end]
            table[first, end] += once[held]
    table.flags.writeable = False
    return table


def _layer(model: Model, layer: range, context: int) -> tuple[int, frozenset[object]]:
    """The bytes that are its alone, and all that decides what it shares with other layers."""
    ends = {0, model.layer_count} & {layer.start, layer.stop}
    if (graph := model.graph) is None:
        return dense_bytes(model, layer) + kv_cache_bytes(model, layer, context), frozenset(ends)
    attends = memory.attends_of(graph, layer)
    pages_bytes = sum(
        memory.sequence_pages(each.window, context) * memory.page_bytes(each) for each in attends
    )
    state_bytes = sum(map(memory.state_bytes, memory.deltas_of(graph, layer)))
    kinds = [(each.window, memory.partial_bytes(each)) for each in attends]
    return _weight_bytes(graph, layer)[0] + pages_bytes + state_bytes, frozenset([*kinds, *ends])


def read_bytes(model: Model, layers: range) -> int:
    """What a token reads of the dense weights: not the embedding, unless it serves as the head."""
    return _weight_bytes(model.graph, layers)[0] if model.graph else dense_read_bytes(model, layers)


def pinned_bytes(model: Model, layers: range) -> int:
    """The embedding stays in host memory, unless the same card needs it as the head."""
    return _weight_bytes(model.graph, layers)[1] if model.graph else 0


@lru_cache(maxsize=1 << 11)
def _weight_bytes(graph: Graph, layers: range) -> tuple[int, ...]:
    """On the card, and on the host."""
    return tuple(sum(map(memory.weight_bytes, each)) for each in memory.stage_weights(graph, layers))


def dense_assumptions(model: Model, context: int) -> tuple[str, ...]:
    """Sentences on what the sizes above take for granted. None where the model's files tell all."""
    sentences = []
    if model.graph is None and model.dense is None and model.dense_bytes:
        sentences.append(
            f"Only the total of the dense weights is known, {format_size(model.dense_bytes)}. They are "
            "assumed to keep that size once loaded, and to be spread evenly over the layers."
        )
    if model.graph is None and not model.attention and context:
        token_bytes = kv_cache_bytes(model, range(model.layer_count), 1)
        sentences.append(
            "The model's attention is not known. Every layer is assumed to cache 16-bit keys and values, "
            f"each a quarter of the hidden size: {format_size(token_bytes)} a token in all."
        )
    if model.trained_context and context > model.trained_context:
        sentences.append(
            f"The context of {context:,} tokens is longer than the {model.trained_context:,} that the model "
            "states. The KV cache is reserved for all of it."
        )
    return tuple(sentences)
