"""Flash-Next's n-gram look-up, done on the host before a step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


class Ngrams:
    def __init__(self, module: Any) -> None:
        """`module` is transformers' n-gram embedding."""
        self._table, self._end = module.ngram_embedding, module.eos_token_id
        self._multipliers = module.layer_multipliers.cpu().numpy()
        self._sizes = module.ngram_heads_vocab_sizes.cpu().numpy()
        self._offsets = module.ngram_heads_offsets.cpu().numpy()
        self._heads_each = module.heads_per_ngram
        self._device = "cpu" if self._table.weight.is_meta else self._table.weight.device
        self.reset()

    def reset(self) -> None:
        self._latest = np.full(len(self._multipliers) - 1, self._end, np.int64)

    def append(self, ids: Sequence[int]) -> torch.Tensor:
        """The rows of these tokens, [tokens, width], on the table's device."""
        count, history = len(ids), np.concatenate([self._latest, ids])
        self._latest = history[count:]
        mixed, ended, hashes = history[-count:] * self._multipliers[0], np.zeros(count, bool), []
        for back, multiplier in enumerate(self._multipliers[1:], start=1):
            earlier = history[-count - back : -back]
            ended |= earlier == self._end  # no n-gram reaches past the end of a text
            mixed = mixed ^ np.where(ended, self._end, earlier) * multiplier
            hashes.append(mixed)
        places = np.stack(hashes, axis=1).repeat(self._heads_each, axis=1) % self._sizes + self._offsets
        rows: torch.Tensor = self._table(torch.from_numpy(places).to(self._device))
        return rows.flatten(1)
