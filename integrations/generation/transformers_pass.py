"""A token through the model by transformers' own modules, which serve every family."""

import inspect
from typing import Any, cast

import torch
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.cache_utils import LinearAttentionCacheLayerMixin, StaticSlidingWindowLayer

from strata_compile.formats.errors import InputError
from strata_compile.integrations.attention import for_any_length
from strata_compile.integrations.flash_next.step import FlashNext, is_flash_next
from strata_compile.integrations.generation.alias import alias
from strata_compile.integrations.generation.attention import adapt_attention
from strata_compile.integrations.generation.compiling import compile_layers, compile_now, uncompilable
from strata_compile.integrations.generation.rewind import rewind
from strata_compile.integrations.generation.static import filled_part, static_cache
from strata_compile.integrations.rope import RopeScaling
from strata_compile.runtime.experts import session_of


class TransformersPass:
    def __init__(
        self, lm: PreTrainedModel, capacity: int, *, static: bool | None = None, compiled: bool = False
    ) -> None:
        """By default the cache is `static` only where a step gains by it. Compiling happens here."""
        self._experts = getattr(lm, "routed_experts", None)
        self._vocabulary = lm.config.get_text_config().vocab_size
        on_card = lm.device.type == "cuda"
        self.obstacle = _obstacle(lm) if on_card else None
        if compiled and (cause := "its cache is not static" if static is False else why_not_static(lm)):
            raise uncompilable(lm, cause)
        if static is None:
            static = compiled or (
                not why_not_static(lm) if is_flash_next(lm) else on_card and not self.obstacle
            )
        self.capturable = on_card and static and not self.obstacle
        self._model: FlashNext | _Forward
        if static and is_flash_next(lm):
            self._model = FlashNext(lm, capacity, compiled=compiled)
        else:
            self._model = _Forward(lm, capacity, static=static, compiled=compiled)
        if compiled and capacity > 1:
            self.extend(torch.zeros((1, 1), dtype=torch.long, device=lm.device))  # allocates the cache
            self.prepare(0, 1)
            compile_now(lm, self.step)
            self.reset()

    def reset(self) -> None:
        self._model.reset()

    def rewind(self, length: int, kept: int) -> bool:
        return self._model.rewind(length, kept)

    def extend(self, ids: torch.Tensor) -> torch.Tensor:
        return self._model.extend(ids)

    def prepare(self, token: int, position: int) -> None:
        if not 0 <= token < self._vocabulary:
            raise InputError(f"Token {token:,} is not among the model's {self._vocabulary:,}.")
        if self._experts:
            session_of(self._experts).require_open()
        self._model.prepare(token, position)

    def step(self) -> torch.Tensor:
        return self._model.step()


class _Forward:
    """The model's own forward."""

    def __init__(self, lm: PreTrainedModel, capacity: int, *, static: bool, compiled: bool) -> None:
        self._lm, self._static, self._length = lm, static, 0
        self._token = torch.zeros((1, 1), dtype=torch.long, device=lm.device)
        self._cache = static_cache(lm, capacity) if static else DynamicCache(config=lm.config)
        self._stepping = alias(lm) if static else lm
        if static:
            adapt_attention(self._stepping, self._cache)
        if compiled:
            compile_layers(self._stepping, self._cache)

    def reset(self) -> None:
        self._length = 0
        if self._static:
            self._cache.reset()  # type: ignore[no-untyped-call]
        else:
            self._cache = DynamicCache(config=self._lm.config)

    def rewind(self, length: int, kept: int) -> bool:
        if possible := rewind(self._cache, length, kept):
            self._length = kept
        return possible

    def extend(self, ids: torch.Tensor) -> torch.Tensor:
        cache = filled_part(self._cache, self._length) if self._static else self._cache
        self._length += ids.shape[1]
        return last_logits(self._lm, ids, cache)

    def prepare(self, token: int, position: int) -> None:
        self._length = position + 1
        self._token.fill_(token)

    def step(self) -> torch.Tensor:
        return last_logits(self._stepping, self._token, self._cache)


def last_logits(lm: PreTrainedModel, ids: torch.Tensor, cache: Cache, **options: Any) -> torch.Tensor:
    """From ids [1, tokens] to float32 logits [vocabulary]."""
    # transformers is renaming this argument.
    name = "cache" if "cache" in inspect.signature(lm.forward).parameters else "past_key_values"
    with torch.no_grad(), for_any_length():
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


def _obstacle(lm: PreTrainedModel) -> str | None:
    experts = getattr(lm, "routed_experts", None)
    if experts is not None and experts.handoffs:
        return "the plan splits the layers among cards"
    return why_not_static(lm)


def why_not_static(lm: PreTrainedModel) -> str | None:
    rope = RopeScaling(lm)
    if rope.grows or (rope.varies and is_flash_next(lm)):
        return "its rotary frequencies depend on the sequence's length"
    if is_flash_next(lm):
        return None
    if not lm._can_compile_fullgraph:
        return "transformers has no static form of this architecture"
    cache = static_cache(lm, 1)
    if not cache.is_compileable or any(isinstance(layer, StaticSlidingWindowLayer) for layer in cache.layers):
        return "transformers keeps part of this architecture's cache on the host"
    return None
