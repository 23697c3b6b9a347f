"""Finds each token's rows in the n-gram table, which stays in the model's files."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.graph.operators import MappedTable, Ngrams
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS
from strata_compile.runtime.model.steps import Batch

_THREADS = 16  # each waits for one page at a time, and an SSD serves many at once
_TASK_TOKENS = 256


class NgramReader:
    def __init__(self, ngrams: Ngrams, table: MappedTable) -> None:
        self._table, self._boundary = table, np.uint64(ngrams.boundary)
        self._multipliers, self._sizes, self._offsets = (
            np.array(each, np.uint64) for each in (ngrams.multipliers, ngrams.sizes, ngrams.offsets)
        )
        self._reach = len(ngrams.multipliers) - 1
        self._backwards = np.arange(self._reach, -1, -1)
        self._head_reaches = np.arange(1, self._reach + 1).repeat(len(self._sizes) // self._reach)
        # By sequence, after `_reach` boundaries. What lies beyond a sequence's length is left over.
        self._tokens = defaultdict[int, list[int]](lambda: [ngrams.boundary] * self._reach)
        self._threads = ThreadPoolExecutor(_THREADS, "strata-ngrams")
        self._ahead: dict[int, list[Future[None]]] = {}  # by sequence

    def with_rows(self, batch: Batch) -> Batch:
        """Its feeds join their sequences now. Their rows are read only once the executor asks for them."""
        runs = []
        for feed, position in zip(batch.feeds, batch.positions, strict=True):
            tokens = self._tokens[feed.sequence]
            tokens[self._reach + position :] = feed.tokens
            runs.append(tokens[position:])
        read = self._table.read if batch.rows <= WINDOW_TOKENS else self._table.gather
        return batch._replace(read_ngrams=lambda: read(np.concatenate([self._numbers(run) for run in runs])))

    def read_ahead(self, sequence: int, position: int, tokens: Sequence[int]) -> None:
        """Brings those rows' pages into memory in the background, in place of its earlier ones."""
        self.stop_reading(sequence)
        tokens = [*self._tokens[sequence][position : position + self._reach], *tokens]
        self._ahead[sequence] = [
            self._threads.submit(self._touch, tokens[first : first + self._reach + _TASK_TOKENS])
            for first in range(0, len(tokens) - self._reach, _TASK_TOKENS)
        ]

    def stop_reading(self, sequence: int) -> None:
        for task in self._ahead.pop(sequence, ()):
            task.cancel()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def resume(self, sequence: int, tokens: Sequence[int]) -> None:
        self._tokens[sequence][self._reach :] = tokens

    def copy(self, source: int, target: int) -> None:
        self._tokens[target] = self._tokens[source].copy()

    def _touch(self, tokens: Sequence[int]) -> None:
        self._table.gather(self._numbers(tokens))

    def _numbers(self, tokens: Sequence[int]) -> NDArray[np.int64]:
        """[tokens, heads], for all but the first `_reach` of them."""
        ids = np.array(tokens, np.uint64)
        latest = ids[np.arange(len(ids) - self._reach)[:, None] + self._backwards]
        earlier = latest[:, 1:]
        earlier[np.logical_or.accumulate(earlier == self._boundary, axis=1)] = self._boundary
        mixed = np.bitwise_xor.accumulate(latest * self._multipliers, axis=1)
        numbers: NDArray[np.uint64] = mixed.take(self._head_reaches, axis=1) % self._sizes + self._offsets
        return numbers.view(np.int64)
