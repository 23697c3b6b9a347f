"""Which attention a prompt gets. Without a fused one, a long prompt's scores would fill a card."""

import copy
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask

from strata_compile.integrations.anatomy import decoder_layers

_IMPLEMENTATION, _REPEATED = "strata_blocks", "strata_repeated"
_MOST_SCORES = 1 << 24  # at once; with their copies they take some 200 MiB


def for_any_length() -> AbstractContextManager[object]:
    """Leaves cuDNN's attention out, which makes a plan for every new length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def bound_attention(lm: PreTrainedModel) -> None:
    if lm.config._attn_implementation == "eager" and _own_attention(lm):
        lm.config._attn_implementation = _IMPLEMENTATION


def suit_cards(lm: PreTrainedModel, devices: Sequence[torch.device], dtype: torch.dtype) -> None:
    """Has every layer attend by a fused kernel that its own card can run. `devices` is by layer."""
    mixed = len({torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}) > 1
    for layer, device in zip(decoder_layers(lm)[1], devices, strict=True):
        if mixed:
            current = _CurrentCard(device)
            layer.register_forward_pre_hook(current.enter)
            layer.register_forward_hook(current.leave, always_call=True)
        if lm.config._attn_implementation == "sdpa" and not _has_flash_attention(device, dtype):
            _choose_for_grouped_heads(layer, _REPEATED)


def _choose_for_grouped_heads(within: torch.nn.Module, implementation: str) -> None:
    """For these modules alone, although others share their config."""
    modules: Iterable[Any] = within.modules()
    for module in modules:
        if getattr(module, "num_key_value_groups", 1) > 1 and hasattr(module, "config"):
            module.config = copy.copy(module.config)
            module.config._attn_implementation_internal = implementation


class _CurrentCard:
    """torch chooses attention's kernel by the current card's architecture, wherever the tensors lie."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._before = device, dict[int, int]()  # by thread

    def enter(self, *_call: object) -> None:
        if not torch.compiler.is_compiling():
            self._before[threading.get_ident()] = torch.cuda.current_device()
            torch.cuda.set_device(self._device)

    def leave(self, *_call: object) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() in self._before:
            torch.cuda.set_device(self._before.pop(threading.get_ident()))


def _has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """torch for Windows is built without it."""
    is_ampere_or_later = torch.cuda.get_device_capability(device)[0] >= 8
    return (
        is_ampere_or_later and dtype != torch.float32 and torch.backends.cuda.is_flash_attention_available()
    )


def _own_attention(module: torch.nn.Module) -> Any:
    return getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)


class _Ungrouped:
    """An attention module whose keys and values have been repeated for each head already."""

    num_key_value_groups = 1

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _repeated(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> Any:
    """Of torch's fused kernels only flash attention takes grouped heads, so each head gets its own keys."""
    if query.shape[2] > 1:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
        module = _Ungrouped(module)
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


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
AttentionInterface.register(_REPEATED, _repeated)
AttentionMaskInterface.register(_IMPLEMENTATION, eager_mask)
