"""Which blocks of one kind each sequence holds."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from strata_compile.formats.graph.caches import kept_tokens, sequence_blocks, table_places
from strata_compile.formats.kernels.batch import MOST_SEQUENCES, PAGE_TOKENS
from strata_compile.runtime.model.blocks import Blocks

Span = tuple[int, int, int]  # a sequence, and the start and end of its positions in a step

_NONE = -1


class Pages:
    """`table[position // PAGE_TOKENS, sequence]` is a block's number, and a state has place 0. During a
    prompt's step it may be ~n, for the n-th *passing* page: one that slides out of sight by the step's end,
    and lies among the values."""

    def __init__(self, kind: int, blocks: Blocks, context: int) -> None:
        self.kind, self._sliding_window, self._blocks = kind, max(kind, 0), blocks
        self.table = np.full((table_places(kind, context), MOST_SEQUENCES), _NONE, np.int32)
        self._ends = [0] * MOST_SEQUENCES  # from these places on, a sequence has nothing
        self._stale = range(0)  # places where the stages' tables lack an entry

    def owns(self, sequence: int, start: int, end: int) -> bool:
        """Whether these positions lie in one page that the sequence alone holds, as they mostly do."""
        place = start // PAGE_TOKENS
        return end <= (place + 1) * PAGE_TOKENS and self._is_own(self.table.item(place, sequence))

    def lacking(self, sequence: int, start: int, end: int) -> int:
        """How many blocks `extend` may take."""
        kept, first = self._first_kept(end), start // PAGE_TOKENS
        pages = enumerate(self.at(sequence, range(first, _places(end))), first)
        return sum(not self._is_own(page) and (page >= 0 or place >= kept) for place, page in pages)

    def claim(self, sequence: int, start: int, end: int) -> int:
        """The most blocks that it takes beyond those that it has, in any steps from start to end."""
        if end <= start:
            return 0
        first = start // PAGE_TOKENS
        new = _places(end) - first - self._is_own(self.table.item(first, sequence))
        if not self._sliding_window:
            return new
        own = sum(map(self._is_own, self.at(sequence, range(self._first_kept(start), first + 1))))
        return min(new, sequence_blocks(self.kind, end) - own)

    def extend(self, spans: Sequence[Span]) -> None:
        """Gives each sequence pages of its own for its span. A shared one is replaced by a copy."""
        passing = count()
        for sequence, start, end in spans:
            first, stop = start // PAGE_TOKENS, _places(end)
            if (old := self.table.item(first, sequence)) >= 0:
                if not self._is_own(old):
                    self._replace(sequence, first, old)
                first += 1
            kept = max(first, self._first_kept(end))
            gone = [~next(passing) for _ in range(first, kept)]
            self.put(sequence, first, gone + self._blocks.take(self.kind, stop - kept))

    def slide(self, sequence: int, start: int, end: int) -> None:
        """Lets go of what has left the sliding window while the sequence grew from start to end."""
        if places := range(self._first_kept(start), self._first_kept(end)):
            self._release(sequence, places)

    def needed(self, length: int) -> range:
        """The places of the pages that a token at position `length` sees."""
        return range(
            max(length + 1 - self._sliding_window, 0) // PAGE_TOKENS if self._sliding_window else 0,
            _places(length),
        )

    def cut(self, sequence: int, length: int) -> None:
        if places := range(_places(length), self._ends[sequence]):
            self._release(sequence, places)
            self._ends[sequence] = places.start

    def share(self, source: int, target: int) -> None:
        pages = self.at(source, range(self._ends[source]))
        self._blocks.hold(page for page in pages if page >= 0)
        self.put(target, 0, pages)

    def at(self, sequence: int, places: range) -> list[int]:
        pages: list[int] = self.table[places.start : places.stop, sequence].tolist()
        return pages

    def put(self, sequence: int, first: int, pages: Sequence[int]) -> None:
        """The table takes over a reference to each."""
        if pages:
            end, stale = first + len(pages), self._stale
            self.table[first:end, sequence], self._ends[sequence] = pages, max(self._ends[sequence], end)
            self._stale = range(min(first, stale.start), max(end, stale.stop)) if stale else range(first, end)

    def publish(self, *, whole: bool) -> None:
        """Brings the stages' tables up to date. `whole` is for when blocks have moved."""
        if places := range(max(self._ends)) if whole else self._stale:
            entries = self.table[places.start : places.stop].ravel().tolist()
            for heap in self._blocks.heaps:
                if self.kind in heap.store.layout.sizes:
                    addresses = np.array(list(map(heap.addresses.get, entries, entries)), np.int64)
                    heap.store.write_table(self.kind, places.start, addresses.reshape(-1, MOST_SEQUENCES))
        self._stale = range(0)

    def _is_own(self, page: int) -> bool:
        return self._blocks.holders.get(page) == 1

    def _replace(self, sequence: int, place: int, old: int) -> None:
        (new,) = self._blocks.take(self.kind, 1)
        try:
            self._blocks.copy(old, new)
        except BaseException:
            self._blocks.release([new])
            raise
        self.put(sequence, place, [new])
        self._blocks.release([old])

    def _first_kept(self, length: int) -> int:
        return (
            max(length - kept_tokens(self._sliding_window), 0) // PAGE_TOKENS if self._sliding_window else 0
        )

    def _release(self, sequence: int, places: range) -> None:
        self._blocks.release(page for page in self.at(sequence, places) if page >= 0)
        self.table[places.start : places.stop, sequence] = _NONE


def _places(length: int) -> int:
    return -(-length // PAGE_TOKENS)
