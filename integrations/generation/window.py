"""A sliding window's keys and values, in a form that a CUDA graph can replay."""

from typing import Any

import torch
from transformers.cache_utils import StaticLayer


class WindowLayer(StaticLayer):  # type: ignore[no-untyped-call]
    """The latest `max_cache_len` tokens. transformers' own counts them in Python, which a replay skips."""

    is_sliding = True
    is_croppable = False

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_args: Any, **_kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        count, first = key_states.shape[-2], self._first()
        places = torch.arange(count, device=first.device) + (self.cumulative_length - first)
        self.cumulative_length.add_(count)
        kept = torch.arange(self.max_cache_len, device=first.device) + (self._first() - first)

        def slide(held: Any, new: torch.Tensor) -> torch.Tensor:
            seen = torch.cat([held, new], dim=2).index_copy_(2, places, new)  # the mask hides what follows
            held.copy_(seen.index_select(2, kept))
            return seen

        return slide(self.keys, key_states), slide(self.values, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        return self.max_cache_len + query_length, self._first() if self.is_initialized else 0

    def _first(self) -> torch.Tensor:
        """The position of the oldest token held."""
        return (self.cumulative_length - self.max_cache_len).clamp(min=0)
