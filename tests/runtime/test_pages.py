"""Pages of the KV cache, against a model that remembers what each page was given to hold."""

import numpy as np
import pytest

from strata_compile.formats.batch import PAGE_TOKENS
from strata_compile.runtime.model.pages import Pages

CONTEXT, SEQUENCES = 700, 3


class _Cache:
    def __init__(self, window):
        self.pages, self.window = Pages(window, CONTEXT, SEQUENCES), window or CONTEXT
        self.stored = np.full((self.pages.count + CONTEXT, PAGE_TOKENS), -1)  # passing pages at the end
        self.tokens = [[] for _ in range(SEQUENCES)]

    def _places(self, sequence, start, end):
        positions = np.arange(start, end)
        return self.pages.table[positions // PAGE_TOKENS, sequence], positions % PAGE_TOKENS

    def extend(self, sequence, new):
        start, end = len(self.tokens[sequence]), len(self.tokens[sequence]) + len(new)
        self.stored[self.pages.count :] = -1
        for source, target in self.pages.extend([(sequence, start, end)]):
            self.stored[target] = self.stored[source]
        self.stored[self._places(sequence, start, end)] = new
        self.tokens[sequence] += new
        oldest = max(start + 1 - self.window, 0)
        assert self.stored[self._places(sequence, oldest, end)].tolist() == self.tokens[sequence][oldest:]
        assert -self._places(sequence, start, end)[0].min() <= len(new) // PAGE_TOKENS
        self.pages.slide(sequence, start, end)

    def cut(self, sequence, length):
        kept = length if self.pages.reaches(sequence, length) else 0
        self.pages.cut(sequence, kept)
        del self.tokens[sequence][kept:]
        return kept


@pytest.mark.parametrize("window", [None, 1, 20, 64, 128])
@pytest.mark.parametrize("seed", range(3))
def test_a_sequence_reads_back_its_own_tokens_and_no_page_leaks(window, seed):
    cache, rng = _Cache(window), np.random.default_rng(seed)
    for _ in range(400):
        sequence, other = rng.permutation(SEQUENCES)[:2].tolist()
        length, action = len(cache.tokens[sequence]), rng.random()
        count = min(int(rng.choice([1, 5, 8, 64, 300])), CONTEXT - length)
        if action < 0.7 and count:
            cache.extend(sequence, rng.integers(10**6, size=count).tolist())
            if count <= 8 and action < 0.2:
                assert cache.cut(sequence, length) == length
        elif action < 0.85:
            cache.cut(sequence, int(rng.integers(length + 1)))
        else:
            cache.cut(other, 0)
            cache.pages.share(sequence, other)
            cache.tokens[other] = list(cache.tokens[sequence])
    for sequence in range(SEQUENCES):
        cache.cut(sequence, 0)
    assert cache.pages.free_count == cache.pages.count
