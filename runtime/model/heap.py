"""Where one stage's blocks lie: in the plan's reserve, then in slabs of unused memory, then in ceded slots.

All slabs have one size, and each holds blocks of one kind at a time. So no hole is ever too small, and counts
alone say what fits.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from strata_compile.formats.graph.caches import FULL, BlockLayout, sequence_blocks
from strata_compile.formats.model import align
from strata_compile.formats.units import MIB
from strata_compile.runtime.model.store import Store

Counts = Mapping[int, int]  # of blocks, by kind

_SLAB_BYTES, _LEAST_SLABS = 32 * MIB, 32
_GRAIN_BYTES = 2 * MIB  # a driver rounds all but small allocations up to this


@dataclass(frozen=True)
class Room:
    """What a stage can hold."""

    layout: BlockLayout
    reserved: int  # the tokens of the sequence that the reserve holds
    allocated_bytes: int
    ceded_bytes: int

    @cached_property
    def slab_bytes(self) -> int:
        """It is a whole number of the blocks that there are most of."""
        largest = max(self.layout.sizes.values(), default=1)
        wanted = min(_SLAB_BYTES, (self.allocated_bytes + self.ceded_bytes) // _LEAST_SLABS)
        return align(max(wanted, largest), self.layout.sizes.get(FULL, largest))

    @cached_property
    def allocated_slabs(self) -> int:
        size = self.slab_bytes
        return self.allocated_bytes // (align(size, _GRAIN_BYTES) if size > MIB else size)

    @cached_property
    def slabs(self) -> int:
        return self.allocated_slabs + self.ceded_bytes // self.slab_bytes

    def slabs_for(self, counts: Counts) -> dict[int, int]:
        """By kind."""
        beyond = {
            kind: counts.get(kind, 0) - sequence_blocks(kind, self.reserved) for kind in self.layout.sizes
        }
        return {
            kind: -(-max(n, 0) // (self.slab_bytes // self.layout.sizes[kind])) for kind, n in beyond.items()
        }

    def slabs_for_sequence(self, tokens: int) -> int:
        return sum(
            self.slabs_for({kind: sequence_blocks(kind, tokens) for kind in self.layout.sizes}).values()
        )


@dataclass(eq=False)
class _Slab:
    address: int
    kind: int | None = None  # None while it is empty
    free: list[int] = field(default_factory=list)  # addresses
    blocks: set[int] = field(default_factory=set)

    def divide(self, kind: int, count: int, size_bytes: int) -> "_Slab":
        self.kind, self.free = kind, [self.address + n * size_bytes for n in reversed(range(count))]
        return self


class Heap:
    """Blocks are known by their numbers. It passes over those of a kind that its stage does not have."""

    def __init__(self, store: Store) -> None:
        self.store, self._sizes = store, store.layout.sizes
        self.room = Room(
            store.layout, store.bounds.reserved, store.most_allocated_bytes(), store.most_ceded_bytes()
        )
        self.addresses: dict[int, int] = {}
        self.has_moved = False  # whether an address has changed, until someone resets this
        self._homes: dict[int, _Slab] = {}
        self._reserves: dict[int, _Slab] = {}
        address = store.reserve
        for kind, size in self._sizes.items():
            count = sequence_blocks(kind, self.room.reserved)
            self._reserves[kind], address = _Slab(address).divide(kind, count, size), address + count * size
        self._slabs: list[_Slab] = []  # the allocated ones, and then the ceded ones from the top down
        self._ceded = self._guaranteed = 0  # so many of the last, and of the first

    def __len__(self) -> int:
        return len(self._slabs)

    @property
    def has_ceded(self) -> bool:
        return self._ceded > 0

    def guarantee(self, tokens: int) -> None:
        """Takes for good the unused memory that such a sequence needs, or raises NoRoomError."""
        count = self.room.slabs_for_sequence(tokens)
        self._allocate(count)
        self._guaranteed = len(self)
        if count > len(self):
            self.store.prepare_to_cede((count - len(self)) * self.room.slab_bytes)

    def make_room(self, held: Counts, wanted: Counts) -> None:
        """So that `place` can bring the counts up to `wanted`, or NoRoomError."""
        needed = self.room.slabs_for(wanted)
        count, kinds = sum(needed.values()), [slab.kind for slab in self._slabs]
        if sum(max(n, kinds.count(kind)) for kind, n in needed.items()) <= len(self):
            return
        self._compact(held, len(self))
        self._allocate(count)
        if count > len(self):
            self._cede(self._ceded + count - len(self))

    def trim(self, held: Counts, count: int) -> None:
        """Down to so many slabs, which must be enough for the blocks that are held."""
        count = max(count, self._guaranteed)
        if count >= len(self):
            return
        self._compact(held, count)
        if self._ceded:
            self._cede(max(self._ceded - (len(self) - count), 0))
        while len(self) > count:
            self.store.free(self._slabs.pop().address)

    def place(self, kind: int, blocks: Sequence[int]) -> None:
        if kind in self._sizes:
            self._place(kind, blocks, self._slabs)

    def remove(self, block: int) -> None:
        if slab := self._homes.pop(block, None):
            slab.blocks.remove(block)
            slab.free.append(self.addresses.pop(block))
            if not slab.blocks and slab not in self._reserves.values():
                slab.kind = None

    def _place(self, kind: int, blocks: Iterable[int], slabs: Sequence[_Slab]) -> None:
        """An empty slab is begun only when the others of the kind are full."""
        size, slab = self._sizes[kind], self._reserves[kind]
        begun = (each for each in slabs if each.kind == kind and each.free)
        empty = (each.divide(kind, self.room.slab_bytes // size, size) for each in slabs if each.kind is None)
        for block in blocks:
            if not slab.free:
                slab = next(begun, None) or next(empty)
            slab.blocks.add(block)
            self._homes[block], self.addresses[block] = slab, slab.free.pop()

    def _compact(self, held: Counts, count: int) -> None:
        """Into the first so many slabs, and as few of them as can be."""
        low = self._slabs[:count]
        for kind, needed in self.room.slabs_for(held).items():
            own = [slab for slab in low if slab.kind == kind]
            self._move_out(kind, own[needed:], own[:needed])
        for kind in self._sizes:
            self._move_out(kind, [slab for slab in self._slabs[count:] if slab.kind == kind], low)

    def _move_out(self, kind: int, sources: Iterable[_Slab], targets: Sequence[_Slab]) -> None:
        old = {block: self.addresses[block] for slab in sources for block in sorted(slab.blocks)}
        for block in old:
            self.remove(block)
        self._place(kind, old, targets)
        for block, address in old.items():
            self.has_moved = True
            self.store.copy(self.addresses[block], address, self.store.layout.kept_bytes[kind])

    def _allocate(self, count: int) -> None:
        """Towards so many slabs in all, as far as there is unused memory."""
        while len(self) < count and (place := len(self) - self._ceded) < self.room.allocated_slabs:
            if (address := self.store.allocate(self.room.slab_bytes)) is None:
                return
            self._slabs.insert(place, _Slab(address))

    def _cede(self, count: int) -> None:
        size = self.room.slab_bytes
        top = self.store.cede(count * size)
        del self._slabs[len(self) - self._ceded + count :]
        self._slabs += [_Slab(top - (n + 1) * size) for n in range(self._ceded, count)]
        self._ceded = count
