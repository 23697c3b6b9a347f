"""Takes a KV cache back to the state that it had at an earlier length."""

from typing import Any

from transformers import Cache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

from strata_compile.integrations.generation.window import WindowLayer


def rewind(cache: Cache, length: int, kept: int) -> bool:
    """From `length` tokens to the first `kept`. False, with nothing changed, where that state is lost."""
    layers: list[Any] = cache.layers
    if not all(_holds_every_token(layer, length) for layer in layers):
        return False
    for layer in layers:
        if not layer.is_initialized:
            continue
        if isinstance(layer, StaticLayer):  # in place, since a graph has the addresses
            _blank(layer, kept)
        else:
            layer.crop(kept - length)
    return True


def _holds_every_token(layer: Any, length: int) -> bool:
    """By exact type, since subclasses add state of their own, such as a recurrence or an index."""
    if type(layer) is WindowLayer:
        return bool(length <= layer.max_cache_len)
    if type(layer) is DynamicSlidingWindowLayer:
        return bool(length < layer.sliding_window)
    return type(layer) in (DynamicLayer, StaticLayer)


def _blank(layer: Any, kept: int) -> None:
    """The mask alone would not do: it gives later places a weight of 0, and 0 times NaN is NaN."""
    layer.keys[:, :, kept:].zero_()
    layer.values[:, :, kept:].zero_()
    layer.cumulative_length.fill_(kept)
