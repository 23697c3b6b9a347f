"""Which pages of the KV cache each sequence holds. All layers with one window use the same numbers."""

from collections.abc import Iterable
from itertools import count

import numpy as np

from strata_compile.formats.batch import MOST_SEQUENCES, PAGE_TOKENS
from strata_compile.formats.graph.memory import kept_tokens, sequence_pages

_NONE = -1


class Pages:
    """`table[position // PAGE_TOKENS, sequence]` is a page's number. During a prompt's step it may be ~n, for
    the n-th *passing* page: one that is out of the window by the step's end, and lies among the values."""

    def __init__(self, window: int | None, context: int, sequences: int) -> None:
        self.window, self.count = window, sequences * sequence_pages(window, context)
        self.table = np.full((sequence_pages(None, context), MOST_SEQUENCES), _NONE, np.int32)
        self.version = 0  # rises whenever the table names a page that it did not
        self._holders = [0] * self.count
        self._free = list(reversed(range(self.count)))

    @property
    def free_count(self) -> int:
        return len(self._free)

    def extend(self, spans: list[tuple[int, int, int]]) -> list[tuple[int, int]]:
        """Gives each sequence pages of its own for its positions from start to end. The result lists shared
        pages with their replacements, which must become copies of them."""
        copies, passing = [], count()
        for sequence, start, end in spans:
            for place in range(start // PAGE_TOKENS, -(-end // PAGE_TOKENS)):
                old = int(self.table[place, sequence])
                if old >= 0 and self._holders[old] == 1:
                    continue
                self.version += 1
                if old < 0 and place < self._first_kept(end):
                    self.table[place, sequence] = ~next(passing)
                    continue
                self.table[place, sequence] = new = self._free.pop()
                self._holders[new] = 1
                if old >= 0:
                    self._holders[old] -= 1
                    copies.append((old, new))
        return copies

    def slide(self, sequence: int, start: int, end: int) -> None:
        """Lets go of what has left the window while the sequence grew from start to end."""
        self._release(sequence, range(self._first_kept(start), self._first_kept(end)))

    def reaches(self, sequence: int, length: int) -> bool:
        """Whether the pages are still there that a token at position `length` needs."""
        first = max(length + 1 - self.window, 0) // PAGE_TOKENS if self.window else 0
        return bool((self.table[first : -(-length // PAGE_TOKENS), sequence] >= 0).all())

    def cut(self, sequence: int, length: int) -> None:
        first = -(-length // PAGE_TOKENS)
        self._release(sequence, (first + np.flatnonzero(self.table[first:, sequence] >= 0)).tolist())

    def share(self, source: int, target: int) -> None:
        self.table[:, target] = pages = self.table[:, source]
        for page in pages[pages >= 0]:
            self._holders[page] += 1
        self.version += 1

    def _first_kept(self, length: int) -> int:
        return max(length - kept_tokens(self.window), 0) // PAGE_TOKENS if self.window else 0

    def _release(self, sequence: int, places: Iterable[int]) -> None:
        for place in places:
            page, self.table[place, sequence] = int(self.table[place, sequence]), _NONE
            if page >= 0:
                self._holders[page] -= 1
                if not self._holders[page]:
                    self._free.append(page)
