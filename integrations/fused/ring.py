"""One layer's keys and values, as both the attention kernel and transformers' prompts use them."""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer


class RingLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    """Position p lies at p % places. Nothing past `length` is ever read, so lowering it forgets."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, *, is_sliding: bool) -> None:
        """Both are [1, heads, places, width]."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.rings, self.places, self.length = (keys, values), keys.shape[2], 0
        self.is_sliding, self.is_initialized = is_sliding, True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_args: Any, **_kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        seen = self._append(self.rings[0], key_states), self._append(self.rings[1], value_states)
        self.length += key_states.shape[2]
        return seen

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._held + query_length, self.length - self._held

    @property
    def _held(self) -> int:
        return min(self.length, self.places)

    def _append(self, ring: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        """What was held and then the new, in order."""
        end = self.length + new.shape[2]
        if end <= self.places:
            ring[:, :, self.length : end] = new
            return ring[:, :, :end]
        oldest_first = ring[:, :, : self._held].roll(self._held - self.length, dims=2)
        seen = torch.cat([oldest_first, new], dim=2)
        ring.copy_(seen[:, :, -self.places :].roll(end, dims=2))
        return seen
