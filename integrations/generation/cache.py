"""transformers' dynamic cache, and how far it can go back."""

from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer


class SequenceCache(DynamicCache):
    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A sliding window is a view that keeps a whole chunk alive, for which the plan has no room."""
        seen = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        layer: Any = self.layers[layer_idx]
        if isinstance(self.layers[layer_idx], DynamicSlidingWindowLayer) and key_states.shape[-2] > 1:
            layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
        return seen

    def rewind(self, length: int, kept: int) -> bool:
        """From `length` tokens to the first `kept`. False, with nothing changed, where that state is lost."""
        layers: list[Any] = self.layers
        if not all(_holds_every_token(layer, length) for layer in layers):
            return False
        for layer in layers:
            if layer.is_initialized:
                layer.crop(kept - length)
        return True


def _holds_every_token(layer: Any, length: int) -> bool:
    """By exact type, since subclasses add state of their own, such as a recurrence or an index."""
    if type(layer) is DynamicSlidingWindowLayer:
        return bool(length < layer.sliding_window)
    return type(layer) is DynamicLayer
