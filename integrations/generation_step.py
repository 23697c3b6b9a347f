"""One sequence's KV cache, and the two ways to extend it: a prompt in chunks, and a step of one token."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from transformers import Cache, DynamicCache, PreTrainedModel, StaticCache
from transformers.cache_utils import LinearAttentionCacheLayerMixin, StaticSlidingWindowLayer

from strata_compile.formats.errors import InputError
from strata_compile.integrations.generation_rewind import rewind
from strata_compile.integrations.generation_window import WindowLayer

Replay = Callable[[], torch.Tensor]


class Stepper:
    """On one CUDA device, each step after the first is one replay of a graph.

    Where that cannot be, `uncaptured` says why, at the latest after the first step.
    """

    def __init__(
        self, lm: PreTrainedModel, capacity: int, chunk_tokens: int = 512, *, static: bool | None = None
    ) -> None:
        """`capacity` is in tokens. By default the cache is `static` only where a step may be captured."""
        if not cast(Any, lm)._supports_default_dynamic_cache():
            raise InputError(
                f"{lm.config.model_type} has a cache of its own, which only `load_model` can run."
            )
        self.capacity, self.length = capacity, 0
        self.uncaptured: str | None = None
        self._lm, self.chunk_tokens = lm, chunk_tokens if _takes_chunks(lm) else capacity
        self._token = torch.zeros((1, 1), dtype=torch.long, device=lm.device)
        self._replay: Replay | None = None
        # transformers is renaming this argument.
        self._cache_name = (
            "cache" if "cache" in inspect.signature(lm.forward).parameters else "past_key_values"
        )
        if lm.device.type == "cuda":
            self.uncaptured = _obstacle(lm)
        capturable = lm.device.type == "cuda" and not self.uncaptured
        self._static = capturable if static is None else static
        self._to_capture = capturable and self._static
        self._cache = _static_cache(lm, capacity) if self._static else DynamicCache(config=lm.config)

    @property
    def captured(self) -> bool:
        return self._replay is not None

    def reset(self) -> None:
        """Forgets the sequence, and keeps the graph."""
        self.length = 0
        if self._static:
            self._cache.reset()  # type: ignore[no-untyped-call]
        else:
            self._cache = DynamicCache(config=self._lm.config)

    def keep(self, tokens: int) -> None:
        """Forgets all but the first `tokens`, or everything where the cache cannot go back. See `length`."""
        if tokens and (tokens == self.length or rewind(self._lm, self._cache, self.length, tokens)):
            self.length = tokens
        else:
            self.reset()

    def extend(self, ids: Sequence[int]) -> torch.Tensor:
        """Appends at least one token, and gives the logits [vocabulary] after the last."""
        self._claim(len(ids))
        for chunk in torch.split(torch.tensor([ids], device=self._token.device), self.chunk_tokens, dim=1):
            logits = self._forward(chunk)
        return logits

    def step(self, token: int) -> torch.Tensor:
        """As `extend`, for one token after a prompt. The next step may overwrite the result."""
        self._claim(1)
        self._token.fill_(token)
        if self._replay:
            return self._replay()
        if not self._to_capture:
            return self._forward(self._token)
        self._to_capture = False
        logits, waited = _rehearse(lambda: self._forward(self._token))
        if waited:
            self.uncaptured = "a step needs the host, for an embedding table there or in transformers' code"
        else:
            self._replay = _capture(lambda: self._forward(self._token), self._token.device)
        return logits

    def _claim(self, tokens: int) -> None:
        if not 0 < tokens <= self.capacity - self.length:
            raise InputError(
                f"Cannot add {tokens:,} tokens to {self.length:,} in a cache of {self.capacity:,}."
            )
        self.length += tokens

    def _forward(self, ids: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            output = self._lm(
                input_ids=ids, use_cache=True, logits_to_keep=1, **{self._cache_name: self._cache}
            )
        logits: torch.Tensor = output.logits[0, -1].float()
        return logits


def _takes_chunks(lm: PreTrainedModel) -> bool:
    """Some recurrent layers, Jamba's among them, start afresh whenever they are given several tokens."""
    layers = DynamicCache(config=lm.config).layers
    recurrent = any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in layers)
    return not recurrent or lm.config.model_type.startswith("qwen4_exp")


def _static_cache(lm: PreTrainedModel, capacity: int) -> Cache:
    """It allocates nothing until it is used."""
    cache = StaticCache(config=lm.config, max_cache_len=capacity)
    layers: list[Any] = cache.layers
    for index, layer in enumerate(layers):
        if type(layer) is StaticSlidingWindowLayer:
            layers[index] = WindowLayer(layer.max_cache_len)
    return cache


def _obstacle(lm: PreTrainedModel) -> str | None:
    experts = getattr(lm, "routed_experts", None)
    if experts is not None and experts.handoffs:
        return "the plan splits the layers among cards"
    if not lm._can_compile_fullgraph:
        return "transformers has no static form of this architecture"
    cache = _static_cache(lm, 1)
    if not cache.is_compileable or any(isinstance(layer, StaticSlidingWindowLayer) for layer in cache.layers):
        return "transformers keeps part of this architecture's cache on the host"
    return None


def _rehearse(step: Replay) -> tuple[torch.Tensor, bool]:
    """Runs the step and tells whether it waited for the card, since a failed capture spoils torch's state."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            logits = step()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return logits, any("called a synchronizing" in str(each.message) for each in caught)


def _capture(step: Replay, device: torch.device) -> Replay:
    """A capture runs nothing, so the cache stays as it is."""
    graph = torch.cuda.CUDAGraph()
    # Relaxed, since the collector may free one of the runtime's buffers meanwhile.
    with (
        torch.cuda.device(device),
        torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="relaxed"),  # type: ignore[no-untyped-call]
    ):
        logits = step()

    def replay() -> torch.Tensor:
        graph.replay()
        return logits

    return replay
