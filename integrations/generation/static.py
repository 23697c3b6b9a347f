"""The static cache of transformers, whose steps depend on no state in Python."""

from typing import Any

import torch
from transformers import Cache, PreTrainedModel, StaticCache
from transformers.cache_utils import DynamicLayer, StaticLayer, StaticSlidingWindowLayer

from strata_compile.integrations.generation.window import WindowLayer


def static_cache(lm: PreTrainedModel, capacity: int) -> Cache:
    """It allocates nothing until it is used."""
    cache = StaticCache(config=lm.config, max_cache_len=capacity)
    layers: list[Any] = cache.layers
    for index, layer in enumerate(layers):
        if type(layer) is StaticSlidingWindowLayer:
            layers[index] = WindowLayer(layer.max_cache_len)
    return cache


def filled_part(cache: Cache, length: int) -> Cache:
    """For a prompt, which then attends to no empty places, and needs no mask for its first chunk."""
    if any(type(layer) is not StaticLayer for layer in cache.layers):
        return cache
    return Cache(layers=[_FilledLayer(layer, length) for layer in cache.layers])


class _FilledLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    def __init__(self, whole: Any, length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._whole, self._length, self.is_initialized = whole, length, True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_args: Any, **_kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = self._whole.update(key_states, value_states)
        self._length += key_states.shape[2]
        return keys[:, :, : self._length], values[:, :, : self._length]

    def get_seq_length(self) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._length + query_length, 0
