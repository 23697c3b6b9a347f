"""Times one token through a graph of layers, the way that decoding runs them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import StrataError
from strata_compile.formats.manifest import Manifest
from strata_compile.formats.models.weights import Weights
from strata_compile.runtime.experts import Experts
from strata_compile.runtime.verify import check_outputs, random_tokens, sample_experts

_LEAST_REPLAYS, _MOST_REPLAYS, _SECONDS = 3, 200, 2.0


@dataclass(frozen=True)
class DecodeTiming:
    layers: int
    replays: int
    layer_us: float
    token_us: float
    weights_gb_per_s: float
    miss_rate: float


class DecodeGraph:
    """One call for each of `layers`, which may repeat. Each call has its own ids and its own result."""

    def __init__(
        self, experts: Experts, layers: Sequence[int], x: NDArray[np.float32], routing: NDArray[np.float32]
    ) -> None:
        self._experts = experts
        self._ids = [experts.buffer(np.zeros(routing.shape, np.int32)) for _ in layers]
        self._results = [experts.buffer(np.full_like(x, np.nan)) for _ in layers]
        inputs = experts.buffer(x), experts.buffer(routing)
        with experts.capture() as self._graph:
            for layer, ids, result in zip(layers, self._ids, self._results, strict=True):
                experts.forward(layer, inputs[0], ids, inputs[1], out=result)

    def run(self, ids: NDArray[np.int32]) -> float:
        """Microseconds per call for ids [calls, top_k], by the host's clock from launch to completion."""
        for buffer, row in zip(self._ids, ids, strict=True):
            buffer.write(row[None])
        start = time.perf_counter()
        self._graph.replay()
        self._experts.check()
        return (time.perf_counter() - start) * 1e6 / len(ids)

    def results(self) -> NDArray[np.float32]:
        """[calls, hidden], from the last run."""
        return np.concatenate([buffer.read() for buffer in self._results])


def time_decode(experts: Experts, manifest: Manifest, weights: Weights) -> DecodeTiming:
    """The median over replays with uniform routing. An artifact that computes wrongly is not timed."""
    model, rng = manifest.model, np.random.default_rng(0)
    x, _, routing = random_tokens(model, 1, np.arange(model.experts), rng)
    graph = DecodeGraph(experts, experts.layers, x, routing)

    def draw_ids() -> NDArray[np.int32]:
        return random_tokens(model, len(model.layers), np.arange(model.experts), rng)[1]

    places = list(manifest.places())
    for layer in {(layer.gate, layer.up, layer.down, layer.ffn): layer for layer in model.layers}.values():
        among = sample_experts(model, [place for place in places if place.layer is layer])
        if faults := check_outputs(experts, weights, layer, among)[1]:
            raise StrataError(f"Layer {layer.index} is wrong, so nothing was timed: {faults[0]}.")
    ids = draw_ids()
    graph.run(ids)
    direct = [
        experts.forward(layer, x, row[None], routing) for layer, row in zip(experts.layers, ids, strict=True)
    ]
    if not np.array_equal(graph.results(), np.concatenate(direct)):
        raise StrataError("The graph gives other results than direct calls do, so nothing was timed.")

    times: list[float] = []
    deadline = time.monotonic() + _SECONDS
    while len(times) < _LEAST_REPLAYS or (len(times) < _MOST_REPLAYS and time.monotonic() < deadline):
        times.append(graph.run(draw_ids()))
    layer_us = float(np.median(times))
    token_us = layer_us * len(model.layers)
    token_bytes = model.top_k * sum(layer.blob_bytes for layer in model.layers)
    miss_rate = sum(place.gpu is None for place in places) / len(places)
    return DecodeTiming(
        len(model.layers), len(times), layer_us, token_us, token_bytes / token_us / 1e3, miss_rate
    )
