"""A token through the model by transformers' own code, which serves every family."""

import inspect
from typing import Any, cast

import torch
from transformers import Cache, DynamicCache, PreTrainedModel, StaticCache
from transformers.cache_utils import LinearAttentionCacheLayerMixin, StaticSlidingWindowLayer

from strata_compile.formats.errors import InputError
from strata_compile.integrations.generation_rewind import rewind
from strata_compile.integrations.generation_window import WindowLayer


class TransformersPass:
    def __init__(self, lm: PreTrainedModel, capacity: int, *, static: bool | None = None) -> None:
        """By default the cache is `static` only where a step may be captured."""
        self._lm = lm
        self._token = torch.zeros((1, 1), dtype=torch.long, device=lm.device)
        self.obstacle = _obstacle(lm) if lm.device.type == "cuda" else None
        capturable = lm.device.type == "cuda" and not self.obstacle
        self._static = capturable if static is None else static
        self.capturable = capturable and self._static
        self._cache = _static_cache(lm, capacity) if self._static else DynamicCache(config=lm.config)

    def reset(self) -> None:
        if self._static:
            self._cache.reset()  # type: ignore[no-untyped-call]
        else:
            self._cache = DynamicCache(config=self._lm.config)

    def rewind(self, length: int, kept: int) -> bool:
        return rewind(self._lm, self._cache, length, kept)

    def extend(self, ids: torch.Tensor) -> torch.Tensor:
        return last_logits(self._lm, ids, self._cache)

    def prepare(self, token: int, position: int) -> None:
        self._token.fill_(token)

    def step(self) -> torch.Tensor:
        return last_logits(self._lm, self._token, self._cache)


def last_logits(lm: PreTrainedModel, ids: torch.Tensor, cache: Cache, **options: Any) -> torch.Tensor:
    """From ids [1, tokens] to float32 logits [vocabulary]."""
    # transformers is renaming this argument.
    name = "cache" if "cache" in inspect.signature(lm.forward).parameters else "past_key_values"
    with torch.no_grad():
        output = lm(input_ids=ids, use_cache=True, logits_to_keep=1, **{name: cache}, **options)
    logits: torch.Tensor = output.logits[0, -1].float()
    return logits


def longest_chunk(lm: PreTrainedModel, wanted: int, capacity: int) -> int:
    """Some recurrent layers, Jamba's among them, start afresh whenever they are given several tokens."""
    if not cast(Any, lm)._supports_default_dynamic_cache():
        raise InputError(f"{lm.config.model_type} has a cache of its own, which only `load_model` can run.")
    layers = DynamicCache(config=lm.config).layers
    recurrent = any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in layers)
    return capacity if recurrent and not lm.config.model_type.startswith("qwen4_exp") else wanted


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
