"""Which attention a prompt gets. Without a fused one, a long prompt's scores would fill a card."""

import sys
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

_IMPLEMENTATION = "strata_blocks"
_MOST_SCORES = 1 << 24  # at once; with their copies they take some 200 MiB


def for_any_length() -> AbstractContextManager[object]:
    """Leaves cuDNN's attention out, which makes a plan for every new length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def bound_attention(lm: PreTrainedModel) -> None:
    if lm.config._attn_implementation == "eager" and _own_attention(lm):
        lm.config._attn_implementation = _IMPLEMENTATION


def _own_attention(module: torch.nn.Module) -> Any:
    return getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)


class _Ungrouped:
    """An attention module whose keys and values have been repeated for each head already."""

    num_key_value_groups = 1

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _in_blocks(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> Any:
    """The family's own attention, on a few queries at a time. Tensors are [batch, heads, tokens, width]."""
    attend, (batch, heads, tokens, _) = _own_attention(module), query.shape
    step = max(_MOST_SCORES // (batch * heads * key.shape[2]), 1)
    if tokens <= step or any(_is_by_query(each, tokens, key.shape[2]) for each in options.values()):
        return attend(module, query, key, value, attention_mask, **options)
    key, value = (each.repeat_interleave(heads // each.shape[1], dim=1) for each in (key, value))
    blocks = []
    for first in range(0, tokens, step):
        rows = slice(first, first + step)
        mask = None if attention_mask is None else attention_mask[..., rows, :]
        blocks.append(attend(_Ungrouped(module), query[:, :, rows], key, value, mask, **options)[0])
    return torch.cat(blocks, dim=1), None


def _is_by_query(option: object, queries: int, keys: int) -> bool:
    """Such as a bias for each score, which would have to be cut up too."""
    return isinstance(option, torch.Tensor) and option.dim() > 2 and option.shape[-2:] == (queries, keys)


AttentionInterface.register(_IMPLEMENTATION, _in_blocks)
AttentionMaskInterface.register(_IMPLEMENTATION, eager_mask)
