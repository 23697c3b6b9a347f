"""The sequences' histories in pinned memory, where a card searches them, and the matches that it leaves."""

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.kernels.matches import MATCH_WORDS, SEARCH_BLOCKS, TILE_TOKENS
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS
from strata_compile.formats.model import align
from strata_compile.runtime.cuda.device.context import Context
from strata_compile.runtime.cuda.record import pinned_array
from strata_compile.runtime.model.steps import Batch
from strata_compile.runtime.model.store import Bounds

_LINE_TOKENS = 32  # a warp's load then crosses the link in whole lines


class Histories:
    """A step goes through memory views, since NumPy is slower for a few numbers."""

    def __init__(self, context: Context, bounds: Bounds) -> None:
        int32, width = np.dtype(np.int32), align(bounds.longest, _LINE_TOKENS)
        self._tokens = pinned_array(context, (bounds.sequences, width), int32)
        matches = pinned_array(context, (WINDOW_TOKENS, SEARCH_BLOCKS * MATCH_WORDS), int32)
        self._by_sequence = [each.data for each in self._tokens]
        self._by_row = [each.data for each in matches]
        self.arguments = {
            ("histories", 0): self._tokens.ctypes.data,
            ("history_tokens", 0): width,
            ("matches", 0): matches.ctypes.data,
        }

    def write(self, sequence: int, tokens: NDArray[np.int32]) -> None:
        self._tokens[sequence, : len(tokens)] = tokens

    def append(self, batch: Batch) -> None:
        for n, feed in enumerate(batch.feeds):
            history = self._by_sequence[feed.sequence]
            for position, token in enumerate(feed.tokens, batch.positions[n]):
                history[position] = token

    def matches(self, batch: Batch) -> list[int]:
        """Each feed's, one after another."""
        words: list[int] = []
        row = 0
        for n, feed in enumerate(batch.feeds):
            reports, first = self._by_row[row], 0
            if (end := batch.positions[n] + len(feed.tokens)) > TILE_TOKENS:
                lengths = reports[: -(-end // TILE_TOKENS) * MATCH_WORDS : MATCH_WORDS].tolist()[::-1]
                first = (len(lengths) - 1 - lengths.index(max(lengths))) * MATCH_WORDS
            words += reports[first : first + MATCH_WORDS].tolist()
            row += len(feed.tokens)
        return words
