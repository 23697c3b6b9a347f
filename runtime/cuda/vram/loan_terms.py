"""What a prompt's step may borrow of a card's arena, and where its buffers then lie."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.kernels.batch import MOST_ROWS
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS, scratch_for, spare_slots
from strata_compile.formats.manifest import Manifest
from strata_compile.formats.model import Model, align
from strata_compile.formats.plans.flow import LEAST_STAGING_PAIRS

# A borrowed slot costs the link twice: its expert streams, and is fetched back. So the staging ring is no
# larger than the least of these.
RING_LAYERS = 2  # times the misses of the layer that has most: one is multiplied while the next arrives
RING_POOLS = 1  # times the step's pool, which grows with the rows as the attention that hides a fill does
RING_SHARE = 1 / 8  # of all that the step streams, not counting what the card's own pool has room for
_STREAMING_ROUNDS = 8  # of a layer. With many more, the host takes longer to launch them than the link does


@dataclass(frozen=True)
class Layout:
    """The addresses of one step's buffers."""

    lent: range  # of the arena
    pool: int
    spares: range  # empty where the card has its own
    jobs: range  # a `Jobs` for each layer
    ring: tuple[int, ...]  # slots


@dataclass(frozen=True)
class Stock:
    """What one stage's arena has, and lacks. Arrays are by layer."""

    run: range  # the addresses of its last slots, as far as it can lend them since their experts are pinned
    misses: NDArray[np.int64]  # pinned experts that are not resident
    slot_bytes: NDArray[np.int64]
    has_spares: bool
    has_ceded: bool = False

    @cached_property
    def streamed_bytes(self) -> int:
        """By a step that borrows nothing."""
        return int(self.misses @ self.slot_bytes)


@dataclass(frozen=True)
class LoanTerms:
    """Of one stage."""

    model: Model
    row_bytes: int
    own: range  # the addresses of the card's own pool
    stock: Stock

    @property
    def own_rows(self) -> int:
        return self._rows_in(len(self.own))

    @property
    def most_rows(self) -> int:
        return max(self.own_rows, self._rows_in(len(self.stock.run) - self._spare_bytes))

    def pool_bytes(self, rows: int) -> int:
        return align(rows, WINDOW_TOKENS) * self.row_bytes

    def lay_out(self, rows: int) -> Layout | None:
        """None if the step is best left to the card's own pool and spare slots."""
        is_large = rows > self.own_rows
        uses_nearly_all = rows * self.model.top_k >= LEAST_STAGING_PAIRS * self.model.experts
        if not is_large and not (uses_nearly_all and self.stock.streamed_bytes):
            return None
        own, lent, slot_bytes = _TopDown(self.own), _TopDown(self.stock.run), self.model.largest_slot_bytes
        pool = (lent if is_large else own).take(self.pool_bytes(rows)).start
        spares = lent.take(self._spare_bytes * is_large, slot_bytes)

        jobs, ring = range(0), list[int]()
        job_bytes = scratch_for(self.model, WINDOW_TOKENS).jobs
        all_job_bytes = job_bytes * len(self.stock.misses)
        home = own if all_job_bytes <= own.free_bytes else lent
        if uses_nearly_all and all_job_bytes <= home.free_bytes:
            jobs = home.take(all_job_bytes, job_bytes)
            ring += own.take_slots(own.free_bytes, slot_bytes)
            wanted_bytes = min(
                RING_LAYERS * int(self.stock.misses.max(initial=0)) * slot_bytes,
                RING_POOLS * self.pool_bytes(rows),
            )
            more_bytes = min(wanted_bytes - len(ring) * slot_bytes, RING_SHARE * self.stock.streamed_bytes)
            ring += lent.take_slots(int(more_bytes), slot_bytes)
        return Layout(lent.taken, pool, spares, jobs, tuple(ring)) if is_large or ring[1:] else None

    def idle_slots(self, rows: int) -> range:
        """Spare slots in what a step without a layout leaves of the card's own pool. They cost nothing."""
        slot_bytes = self.model.largest_slot_bytes
        wanted = 2 * -(-int(self.stock.misses.max(initial=0)) // _STREAMING_ROUNDS)
        return self.own[self.pool_bytes(rows) : max(len(self.own) - slot_bytes + 1, 0) : slot_bytes][:wanted]

    @property
    def _spare_bytes(self) -> int:
        """A stage that holds all its experts has no spare slots, and needs some once it lends."""
        return 0 if self.stock.has_spares else spare_slots(self.model) * self.model.largest_slot_bytes

    def _rows_in(self, size_bytes: int) -> int:
        return size_bytes // self.pool_bytes(WINDOW_TOKENS) * WINDOW_TOKENS


def most_rows(manifest: Manifest, stages: Collection[LoanTerms]) -> int:
    """Of a step. More than the plan's, if the smaller steps would stream more than the loans cost."""
    planned = manifest.settings.chunk_tokens
    longest = MOST_ROWS if any(terms.stock.has_ceded for terms in stages) else manifest.settings.context
    rows = min(MOST_ROWS, longest, *(terms.most_rows for terms in stages))
    saved_bytes = (rows / planned - 1) * sum(terms.stock.streamed_bytes for terms in stages)
    cost_bytes = 2 * sum(terms.pool_bytes(rows) for terms in stages if rows > terms.own_rows)
    return rows if saved_bytes > cost_bytes else planned


def loan_bytes(manifest: Manifest, stages: Sequence[LoanTerms]) -> list[int]:
    """The most that any step borrows on each."""
    rows = most_rows(manifest, stages)
    layouts = [(terms.lay_out(rows), terms.lay_out(min(rows, terms.own_rows))) for terms in stages]
    return [max((len(layout.lent) for layout in pair if layout), default=0) for pair in layouts]


class _TopDown:
    """Hands out addresses from the top down, so a smaller loan lies within a larger one."""

    def __init__(self, addresses: range) -> None:
        self._start, self.taken = addresses.start, range(addresses.stop, addresses.stop)

    @property
    def free_bytes(self) -> int:
        return self.taken.start - self._start

    def take(self, size_bytes: int, step: int = 1) -> range:
        self.taken = range(self.taken.start - size_bytes, self.taken.stop)
        return range(self.taken.start, self.taken.start + size_bytes, step)

    def take_slots(self, most_bytes: int, slot_bytes: int) -> range:
        return self.take(max(min(most_bytes, self.free_bytes), 0) // slot_bytes * slot_bytes, slot_bytes)
