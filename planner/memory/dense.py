"""What a card needs, besides experts, to run a range of the model's layers.

With a graph, that is the program's exact memory plan. Without one, it is estimated for transformers. `layers`
counts all of the model's layers, MoE or not: a card that runs everything has `range(layer_count)`.
"""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from strata_compile.formats.graph import memory
from strata_compile.formats.graph.caches import context_bytes, paged_of, sequence_bytes
from strata_compile.formats.graph.operators import Attend, Embed, ModelGraph, Ngrams, Receive, Send
from strata_compile.formats.graph.weights import host_bytes, stage_weights, weight_bytes
from strata_compile.formats.model import Model
from strata_compile.formats.plans.dense_estimates import (
    dense_bytes,
    estimated_reserves,
    kv_cache_bytes,
)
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
    partials = [memory.partial_bytes(each) for each in paged_of(graph, layer) if isinstance(each, Attend)]
    kinds = [("partials", *partials), *context_bytes(graph, layer, context).items(), *ends]
    own_bytes = _card_bytes(graph, layer) + sequence_bytes(graph, layer, context)
    return own_bytes, frozenset(kinds)


def pinned_bytes(model: Model, layers: range) -> int:
    if not (graph := model.graph) or not any(layer in layers for layer in _pinning_layers(graph)):
        return 0
    return _host_bytes(graph, layers)


_host_bytes = lru_cache(maxsize=1 << 11)(host_bytes)


@lru_cache(maxsize=8)
def _pinning_layers(graph: ModelGraph) -> set[int]:
    """The search asks about many ranges, and most of them need no look at their weights."""
    pinning = (each for each in graph.operators if isinstance(each, Embed | Ngrams | Receive | Send))
    return {min(each.layer, graph.layer_count - 1) for each in pinning}


@lru_cache(maxsize=1 << 11)
def _card_bytes(graph: ModelGraph, layers: range) -> int:
    return sum(map(weight_bytes, stage_weights(graph, layers)[0]))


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
