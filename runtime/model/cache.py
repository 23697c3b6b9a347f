"""All that the sequences keep from step to step, and what has been promised to them."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.caches import FULL, STATE
from strata_compile.formats.kernels.batch import PAGE_TOKENS
from strata_compile.runtime.host.interrupts import allow_interrupt
from strata_compile.runtime.model.blocks import Blocks
from strata_compile.runtime.model.pages import Pages, Span

_HEADER_BYTES = 64  # of a snapshot. It begins with the sequence's length, as int64
_NOBODY = -1  # in place of a sequence


class Cache:
    """A snapshot has its header, the state, and then room for the most pages of each sliding window."""

    def __init__(self, blocks: Blocks, context: int) -> None:
        self.lengths: dict[int, int] = {}
        self._blocks, self._reserved = blocks, dict[int, int]()  # the length that a sequence may count on
        self._tables = {kind: Pages(kind, blocks, context) for kind in blocks.kinds}
        self._paged = [pages for kind, pages in self._tables.items() if kind != STATE]
        self._sliding = [pages for pages in self._paged if pages.kind != FULL]
        self._is_published = True
        self._starts, end = dict[int, int](), _HEADER_BYTES  # by kind, in a snapshot
        for kind in (kind for kind in blocks.kinds if kind != FULL):
            count = 1 if kind == STATE else -(-(kind - 1) // PAGE_TOKENS) + 1
            self._starts[kind], end = end, end + count * blocks.saved_bytes(kind)
        self.snapshot_bytes = end if self._starts else 0

    def open(self, sequence: int) -> None:
        if states := self._tables.get(STATE):
            self._make_room({(STATE, sequence): 1})
            states.put(sequence, 0, self._blocks.take(STATE, 1))
        self.lengths[sequence] = 0

    def close(self, sequence: int) -> None:
        for pages in self._tables.values():
            pages.cut(sequence, 0)
        del self.lengths[sequence]
        self._reserved.pop(sequence, None)

    def fork(self, sequence: int, twin: int) -> None:
        self.open(twin)
        try:
            if states := self._tables.get(STATE):
                self._blocks.copy(*states.at(sequence, range(1)), *states.at(twin, range(1)))
        except BaseException:
            self.close(twin)
            raise
        self.lengths[twin], self._is_published = self.lengths[sequence], False
        for pages in self._paged:
            pages.share(sequence, twin)

    def reaches(self, sequence: int, length: int) -> bool:
        """Whether the pages are still there that a token at position `length` sees."""
        return all(page >= 0 for pages in self._sliding for page in pages.at(sequence, pages.needed(length)))

    def cut(self, sequence: int, length: int) -> None:
        for pages in self._paged:
            pages.cut(sequence, length)
        self.lengths[sequence] = length

    def reserve(self, sequence: int, length: int) -> None:
        reserved = self._reserved | {sequence: length}
        self._is_published = False
        self._blocks.make_room(self._wanted(reserved, {}))
        self._reserved = reserved

    def trim(self) -> None:
        self._is_published = False
        self._blocks.trim(self._wanted(self._reserved, {}))

    # A step

    def owns(self, spans: Sequence[Span]) -> bool:
        """Whether it needs neither `make_room` nor `extend`."""
        return all(pages.owns(*span) for pages in self._paged for span in spans)

    def make_room(self, spans: Sequence[Span]) -> None:
        self._make_room(
            {(pages.kind, span[0]): pages.lacking(*span) for pages in self._paged for span in spans}
        )

    def extend(self, spans: Sequence[Span]) -> None:
        for pages in self._paged:
            pages.extend(spans)

    def publish(self) -> None:
        if not self._is_published:
            whole = any(heap.has_moved for heap in self._blocks.heaps)
            for pages in self._tables.values():
                pages.publish(whole=whole)
            for heap in self._blocks.heaps:
                heap.has_moved = False
            self._is_published = True

    def advance(self, spans: Sequence[Span]) -> None:
        for sequence, start, end in spans:
            self.lengths[sequence] = end
            for pages in self._sliding:
                pages.slide(sequence, start, end)

    # Keeping and resuming

    def hold(self, sequence: int, first: int, end: int) -> list[int]:
        pages = self._tables[FULL].at(sequence, range(first, end))
        self._blocks.hold(pages)
        return pages

    def load_pages(self, arrays: Sequence[NDArray[np.uint8]]) -> list[int]:
        arrays = [_checked(array, self._blocks.saved_bytes(FULL), "page") for array in arrays]
        self._make_room({(FULL, _NOBODY): len(arrays)})
        pages = self._blocks.take(FULL, len(arrays))
        try:
            self._blocks.write(pages, arrays)
            allow_interrupt()  # now, or nobody would hold them
        except BaseException:
            self._blocks.release(pages)
            raise
        return pages

    def snapshot(self, sequence: int) -> NDArray[np.uint8]:
        snapshot = np.zeros(self.snapshot_bytes, np.uint8)
        snapshot[:_HEADER_BYTES].view(np.int64)[0] = self.lengths[sequence]
        self._blocks.read(*self._parts(sequence, self.lengths[sequence], snapshot))
        return snapshot

    def resume(
        self, sequence: int, length: int, pages: Sequence[int], snapshot: NDArray[np.uint8] | None
    ) -> None:
        full = list(pages[: len(self._tables[FULL].needed(length))])
        if len(full) * PAGE_TOKENS < length:
            raise InputError(f"{len(full):,} pages do not hold {length:,} tokens.")
        self._blocks.require_pages(set(full))
        if self.snapshot_bytes:
            self._restore(sequence, length, _checked(snapshot, self.snapshot_bytes, "snapshot"))
        self._blocks.hold(full)
        self._tables[FULL].put(sequence, 0, full)
        self.lengths[sequence], self._is_published = length, False

    def _restore(self, sequence: int, length: int, snapshot: NDArray[np.uint8]) -> None:
        if (taken_at := snapshot[:_HEADER_BYTES].view(np.int64)[0]) != length:
            raise InputError(f"A snapshot after {taken_at:,} tokens cannot resume {length:,}.")
        self._make_room({(pages.kind, sequence): len(pages.needed(length)) for pages in self._sliding})
        try:
            for pages in self._sliding:
                places = pages.needed(length)
                pages.put(sequence, places.start, self._blocks.take(pages.kind, len(places)))
            self._blocks.write(*self._parts(sequence, length, snapshot))
        except BaseException:
            self.cut(sequence, 0)
            raise

    def _parts(
        self, sequence: int, length: int, snapshot: NDArray[np.uint8]
    ) -> tuple[list[int], list[NDArray[np.uint8]]]:
        """The blocks of a snapshot, and where it has each."""
        blocks, parts = [], []
        for kind, start in self._starts.items():
            pages, size = self._tables[kind], self._blocks.saved_bytes(kind)
            for n, block in enumerate(
                pages.at(sequence, range(1) if kind == STATE else pages.needed(length))
            ):
                blocks.append(block)
                parts.append(snapshot[start + n * size :][:size])
        return blocks, parts

    def _make_room(self, needs: Mapping[tuple[int, int], int]) -> None:
        self._is_published = False
        if any(needs.values()):
            self._blocks.make_room(self._wanted(self._reserved, needs))

    def _wanted(self, reserved: Mapping[int, int], needs: Mapping[tuple[int, int], int]) -> Counter[int]:
        """The blocks that are held, promised or needed. `needs` is by kind and sequence, and what a sequence
        needs comes out of its promise."""
        more, wanted = dict(needs), self._blocks.counts.copy()
        for sequence, length in reserved.items():
            for pages in self._paged:
                claim = pages.claim(sequence, self.lengths[sequence], length)
                more[pages.kind, sequence] = max(claim, needs.get((pages.kind, sequence), 0))
        for (kind, _), count in more.items():
            wanted[kind] += count
        return wanted


def _checked(array: NDArray[np.uint8] | None, size_bytes: int, name: str) -> NDArray[np.uint8]:
    if array is None or array.dtype != np.uint8 or array.shape != (size_bytes,):
        raise InputError(f"A {name} of this model is an array of {size_bytes:,} bytes.")
    return np.ascontiguousarray(array)
