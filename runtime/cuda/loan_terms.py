"""What a prompt's step may borrow of a card's arena, and where its buffers then lie."""

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from strata_compile.formats.batch import MOST_ROWS
from strata_compile.formats.manifest import Card, Manifest
from strata_compile.formats.model import Model, align
from strata_compile.formats.scratch import WINDOW_TOKENS, scratch_for, spare_slots
from strata_compile.runtime.backend import Key

LEAST_STAGING_PAIRS = 64  # of an average expert. With fewer, too many would be fetched and then not used
# A borrowed slot costs the link twice: its expert streams, and is fetched back. So the staging ring is no
# larger than the least of these.
RING_LAYERS = 2  # times the misses of the layer that has most: one is multiplied while the next arrives
RING_POOLS = 1  # times the step's pool, which grows with the rows as the attention that hides a fill does
RING_SHARE = 1 / 8  # of all that the step streams, not counting what the card's own pool has room for


@dataclass(frozen=True)
class Layout:
    """The addresses of one step's buffers."""

    lent: range  # of the arena
    pool: int
    spares: range  # empty where the card has its own
    jobs: range  # a `Jobs` for each layer
    ring: tuple[int, ...]  # slots


@dataclass(frozen=True)
class Terms:
    """Of one stage."""

    model: Model
    card: Card
    row_bytes: int
    own: range  # the addresses of the card's own pool
    run: range  # and of the slots that it can lend, since their experts are pinned
    streamed_bytes: int  # by a step that borrows nothing
    most_misses: int  # of those, in one layer

    @classmethod
    def of(
        cls, model: Model, card: Card, row_bytes: int, own: range, arena: int, pinned: Container[Key]
    ) -> "Terms":
        """A slot holds either pinned experts or one that never moves, so swapping changes none of this."""
        runs = [range(0)]
        for lendable, group in groupby(_slots(model, card, arena).items(), lambda slot: slot[0] in pinned):
            spans = [span for _, span in group]
            runs.append(range(spans[0].start, spans[-1].stop) if lendable else range(0))
        slot_bytes = {layer.index: layer.slot_bytes for layer in model.layers}
        misses = {held.layer: sum((held.layer, e) in pinned for e in held.on_host) for held in card.layers}
        streamed_bytes = sum(count * slot_bytes[layer] for layer, count in misses.items())
        longest = max(reversed(runs), key=len)
        return cls(model, card, row_bytes, own, longest, streamed_bytes, max(misses.values(), default=0))

    @property
    def own_rows(self) -> int:
        return self._rows_in(len(self.own))

    @property
    def most_rows(self) -> int:
        return max(self.own_rows, self._rows_in(len(self.run) - self._spare_bytes))

    def pool_bytes(self, rows: int) -> int:
        return align(rows, WINDOW_TOKENS) * self.row_bytes

    def lay_out(self, rows: int) -> Layout | None:
        """None if the step is best left to the card's own pool and spare slots."""
        is_large = rows > self.own_rows
        uses_nearly_all = rows * self.model.top_k >= LEAST_STAGING_PAIRS * self.model.experts
        if not is_large and not (uses_nearly_all and self.streamed_bytes):
            return None
        own, lent, slot_bytes = _Space(self.own), _Space(self.run), self.model.largest_slot_bytes
        pool = (lent if is_large else own).take(self.pool_bytes(rows)).start
        spares = lent.take(self._spare_bytes * is_large, slot_bytes)

        jobs, ring = range(0), list[int]()
        job_bytes = scratch_for(self.model, WINDOW_TOKENS).jobs
        all_job_bytes = job_bytes * len(self.card.layers)
        home = own if all_job_bytes <= own.free_bytes else lent
        if uses_nearly_all and all_job_bytes <= home.free_bytes:
            jobs = home.take(all_job_bytes, job_bytes)
            ring += own.take_slots(own.free_bytes, slot_bytes)
            wanted_bytes = min(
                RING_LAYERS * self.most_misses * slot_bytes, RING_POOLS * self.pool_bytes(rows)
            )
            more_bytes = min(wanted_bytes - len(ring) * slot_bytes, RING_SHARE * self.streamed_bytes)
            ring += lent.take_slots(int(more_bytes), slot_bytes)
        return Layout(lent.taken, pool, spares, jobs, tuple(ring)) if is_large or ring[1:] else None

    @property
    def _spare_bytes(self) -> int:
        """A stage that holds all its experts has no spare slots, and needs some once it lends."""
        return 0 if self.card.spare_slots else spare_slots(self.model) * self.model.largest_slot_bytes

    def _rows_in(self, size_bytes: int) -> int:
        return size_bytes // self.pool_bytes(WINDOW_TOKENS) * WINDOW_TOKENS


def most_rows(manifest: Manifest, stages: Collection[Terms]) -> int:
    """Of a step. More than the plan's, if the smaller steps would stream more than the loans cost."""
    planned = manifest.settings.chunk_tokens
    rows = min(MOST_ROWS, manifest.settings.context, *(terms.most_rows for terms in stages))
    saved_bytes = (rows / planned - 1) * sum(terms.streamed_bytes for terms in stages)
    cost_bytes = 2 * sum(terms.pool_bytes(rows) for terms in stages if rows > terms.own_rows)
    return rows if saved_bytes > cost_bytes else planned


def pins_to_lend(
    manifest: Manifest, row_bytes: int, own: Mapping[int, range], pinned: Collection[Key]
) -> list[Key]:
    """The residents to pin beyond `pinned`, so that the stages in `own` can lend all that they want to."""
    model, wanted = manifest.model, list[Key]()
    stages = [
        replace(Terms.of(model, card, row_bytes, own[card.gpu], 0, pinned), run=range(card.arena_bytes))
        for card in manifest.cards
    ]
    rows = most_rows(manifest, stages)
    for terms in stages:
        layouts = terms.lay_out(rows), terms.lay_out(min(rows, terms.own_rows))
        if size_bytes := max((len(layout.lent) for layout in layouts if layout), default=0):
            wanted += _fewest_pins(_slots(model, terms.card, 0), size_bytes, pinned)
    return wanted


def _fewest_pins(slots: Mapping[Key, range], size_bytes: int, pinned: Container[Key]) -> list[Key]:
    """For a run of that size, from its end backwards, so that any first part of them is of use."""
    keys, (starts, stops) = list(slots), np.array([(span.start, span.stop) for span in slots.values()]).T
    firsts = np.searchsorted(starts, stops - size_bytes, "right") - 1  # of the run that ends with each slot
    unpinned = np.cumsum([0, *(key not in pinned for key in keys)])
    last = min(reversed(np.flatnonzero(firsts >= 0)), key=lambda n: unpinned[n + 1] - unpinned[firsts[n]])
    return [key for key in reversed(keys[firsts[last] : last + 1]) if key not in pinned]


def _slots(model: Model, card: Card, arena: int) -> dict[Key, range]:
    """By the expert that each holds first, in the arena's order."""
    slot_bytes, slots = {layer.index: layer.slot_bytes for layer in model.layers}, {}
    for held in card.layers:
        for n, expert in enumerate(held.residents):
            start = arena + held.offset + n * slot_bytes[held.layer]
            slots[held.layer, expert] = range(start, start + slot_bytes[held.layer])
    return slots


class _Space:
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
