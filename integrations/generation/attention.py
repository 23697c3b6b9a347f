"""One token's attention over a static cache, with no copy of the cache and no wait for the card."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, Cache, PreTrainedModel
from transformers.cache_utils import StaticLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, eager_mask, sdpa_mask

from strata_compile.integrations.attention import choose_attention, choose_for_grouped_heads
from strata_compile.integrations.generation.window import WindowLayer

_GROUPED, _ADDED_MASK = "strata_grouped", "strata_added_mask"


def attend_once(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, seen: torch.Tensor, scale: float
) -> torch.Tensor:
    """Query and result are [heads, width], keys and values [kv heads, places, width], and `seen` [places].

    The heads that share keys are the rows of one product.
    """
    scores = torch.unflatten(query * scale, 0, (len(keys), -1)) @ keys.mT
    shares = scores.masked_fill(~seen, -torch.inf).softmax(-1, dtype=torch.float32)
    return (shares.to(values.dtype) @ values).flatten(0, 1)


def adapt_attention(lm: PreTrainedModel, cache: Cache) -> None:
    """Changes an alias, which can then run only single tokens."""
    implementation = lm.config._attn_implementation
    if ALL_MASK_ATTENTION_FUNCTIONS.get(implementation or "") is eager_mask:
        choose_attention(lm.base_model, _ADDED_MASK)
    if implementation == "sdpa" and all(type(layer) in (StaticLayer, WindowLayer) for layer in cache.layers):
        choose_for_grouped_heads(lm, _GROUPED)


def _grouped(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    **options: Any,
) -> Any:
    mask = attention_mask
    is_plain = mask is not None and mask.dtype == torch.bool and mask.numel() == key.shape[2]
    if mask is None or not is_plain or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, mask, scaling=scaling, **options)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return attend_once(query[0, :, 0], key[0], value[0], mask.flatten(), scale)[None, None], None


def _added_mask(*, dtype: torch.dtype, **options: Any) -> torch.Tensor:
    """As `eager_mask`, which in transformers 5.17 copies a zero to the card."""
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    seen: Any = sdpa_mask(**options)
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)


AttentionInterface.register(_GROUPED, _grouped)
AttentionMaskInterface.register(_ADDED_MASK, _added_mask)
