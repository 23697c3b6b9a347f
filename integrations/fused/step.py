"""A token through the model in eight kernels a layer. Prompts take transformers' code, on the same cache."""

from itertools import pairwise

import torch
from transformers import Cache, PreTrainedModel

from strata_compile.formats.errors import InputError
from strata_compile.integrations import ops
from strata_compile.integrations.fused.ring import RingLayer
from strata_compile.integrations.fused.stage import Stage
from strata_compile.integrations.fused.weights import DenseWeights, Layer, dense_weights
from strata_compile.integrations.generation.transformers_pass import last_logits
from strata_compile.runtime import Experts
from strata_compile.runtime.experts import session_of


class FusedPass:
    """A split's stages fork from the first one's stream and join it again, so they are one graph too."""

    capturable = True
    obstacle: str | None = None

    def __init__(self, lm: PreTrainedModel, capacity: int) -> None:
        self._lm, weights = lm, dense_weights(lm)
        self._experts: Experts = vars(lm)["routed_experts"]
        self._rings = [_ring(weights, layer, capacity) for layer in weights.layers]
        self._cache = Cache(layers=list(self._rings))
        bounds = [0, *(handoff.layer for handoff in self._experts.handoffs), len(weights.layers)]
        self._stages = [Stage(self._experts, weights, range(*pair)) for pair in pairwise(bounds)]
        self._streams = [torch.cuda.Stream(stage.device) for stage in self._stages]  # type: ignore[no-untyped-call]
        self._input = torch.zeros((), dtype=torch.long, device=lm.device)
        # Any card can write to pinned memory, with or without peer access.
        self._logits = torch.empty(len(weights.head.weights), dtype=torch.float32, device=lm.device)
        self._written = self._logits.cpu().pin_memory() if self._experts.handoffs else self._logits

    def reset(self) -> None:
        self._set_length(0)

    def rewind(self, length: int, kept: int) -> bool:
        if possible := all(length <= ring.places for ring in self._rings):
            self._set_length(kept)
        return possible

    def extend(self, ids: torch.Tensor) -> torch.Tensor:
        return last_logits(self._lm, ids, self._cache)

    def prepare(self, token: int, position: int) -> None:
        if not 0 <= token < len(self._logits):
            raise InputError(f"Token {token:,} is not among the model's {len(self._logits):,}.")
        session_of(self._experts).require_open()
        self._input.fill_(position << 32 | token)
        self._set_length(position + 1)

    def step(self) -> torch.Tensor:
        callers, streams = torch.cuda.current_stream(self._input.device), self._streams
        for number, (stage, stream) in enumerate(zip(self._stages, streams, strict=True)):
            stream.wait_stream(callers)
            if number:
                source, target = ops.view_of(self._stages[number - 1].carried), ops.view_of(stage.carried)
                self._experts.handoffs[number - 1].send(
                    source, target, stream=streams[number - 1].cuda_stream, target_stream=stream.cuda_stream
                )
            with torch.cuda.stream(stream):
                if not number:
                    stage.embed(self._input)
                stage.run_layers(self._rings)
                if stage is self._stages[-1]:
                    stage.write_logits(self._written)
        for stream in streams:
            callers.wait_stream(stream)
        if self._written is not self._logits:
            self._logits.copy_(self._written, non_blocking=True)
        return self._logits

    def _set_length(self, length: int) -> None:
        for ring in self._rings:
            ring.length = length


def _ring(weights: DenseWeights, layer: Layer, capacity: int) -> RingLayer:
    shape = 1, weights.kv_heads, min(layer.window_tokens or capacity, capacity), weights.width
    keys = torch.zeros(shape, dtype=weights.embedding.dtype, device=layer.output.weights.device)
    return RingLayer(keys, keys.clone(), is_sliding=layer.window_tokens is not None)
