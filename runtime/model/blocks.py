"""The blocks that sequences keep, and who holds them. A block has the same number on every stage."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.caches import FULL
from strata_compile.runtime.model.copying import Move
from strata_compile.runtime.model.heap import Counts, Heap
from strata_compile.runtime.residency import NoRoomError


class CacheFullError(InputError):
    """There is no memory for more blocks. Nothing has changed."""


class Blocks:
    def __init__(self, heaps: Sequence[Heap], smaller_kv_types: Sequence[str] = ()) -> None:
        self.heaps, self._smaller_kv_types = heaps, smaller_kv_types
        self.kinds = sorted({FULL, *(kind for heap in heaps for kind in heap.store.layout.sizes)})
        self.counts = Counter[int]()  # by kind
        self.holders: dict[int, int] = {}
        self._kind_of: dict[int, int] = {}
        self._unused: list[int] = []  # numbers

    @property
    def displace_experts(self) -> bool:
        return any(heap.has_ceded for heap in self.heaps)

    def saved_bytes(self, kind: int) -> int:
        return sum(heap.store.layout.kept_bytes.get(kind, 0) for heap in self.heaps)

    def make_room(self, wanted: Counts) -> None:
        """For so many in all. Stages may have grown when a later one fails, and then they shrink again."""
        before = [len(heap) for heap in self.heaps]
        try:
            if any(sum(heap.room.slabs_for(wanted).values()) > heap.room.slabs for heap in self.heaps):
                raise NoRoomError("All the memory that it may take is in use.")
            for heap in self.heaps:
                heap.make_room(self.counts, wanted)
        except NoRoomError as error:
            for heap, count in zip(self.heaps, before, strict=True):
                heap.trim(self.counts, count)
            smaller = "".join(f", or start with --kv-type {name}" for name in self._smaller_kv_types[:1])
            cause = str(error).splitlines()[0]
            raise CacheFullError(
                f"The KV cache is full. {cause}\nRun fewer or shorter sequences{smaller}."
            ) from error

    def trim(self, wanted: Counts) -> None:
        for heap in self.heaps:
            heap.trim(self.counts, sum(heap.room.slabs_for(wanted).values()))

    def take(self, kind: int, count: int) -> list[int]:
        """After `make_room`. Each has one holder."""
        blocks = []
        for _ in range(count):
            blocks.append(block := self._unused.pop() if self._unused else len(self.holders))
            self.holders[block], self._kind_of[block] = 1, kind
        self.counts[kind] += count
        for heap in self.heaps:
            heap.place(kind, blocks)
        return blocks

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.holders[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.holders[block] -= 1
            if not self.holders[block]:
                del self.holders[block]
                self.counts[self._kind_of.pop(block)] -= 1
                self._unused.append(block)
                for heap in self.heaps:
                    heap.remove(block)

    def require_pages(self, pages: Iterable[int]) -> None:
        """Each must be held as often as it is named."""
        for page, times in Counter(pages).items():
            if self._kind_of.get(page) != FULL or self.holders[page] < times:
                raise InputError(f"Page {page!r} is not held.")

    def copy(self, source: int, target: int) -> None:
        for heap in self.heaps:
            if size := heap.store.layout.kept_bytes.get(self._kind_of[source]):
                heap.store.copy(heap.addresses[target], heap.addresses[source], size)

    def read(self, blocks: Sequence[int], arrays: Sequence[NDArray[np.uint8]]) -> None:
        for heap, moves in zip(self.heaps, self._moves_out(blocks, arrays), strict=True):
            heap.store.read(moves)

    def write(self, blocks: Sequence[int], arrays: Sequence[NDArray[np.uint8]]) -> None:
        for heap, moves in zip(self.heaps, self._moves_out(blocks, arrays), strict=True):
            heap.store.write([(block, host, size) for host, block, size in moves])

    def _moves_out(self, blocks: Sequence[int], arrays: Sequence[NDArray[np.uint8]]) -> list[list[Move]]:
        """By stage. An array has a block's parts from all stages, one after another."""
        moves: list[list[Move]] = [[] for _ in self.heaps]
        for block, array in zip(blocks, arrays, strict=True):
            at = array.ctypes.data
            for heap, own in zip(self.heaps, moves, strict=True):
                if size := heap.store.layout.kept_bytes.get(self._kind_of[block]):
                    own.append((at, heap.addresses[block], size))
                    at += size
        return moves
