"""How many slots each layer gets on each of some cards."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from strata_compile.planner.arrays import Floats, Ints, capped_shares


@dataclass(frozen=True)
class FreeSpace:
    """What each card has free, [cards]."""

    free_bytes: Ints
    free_slots: Ints

    def less(self, slots: Ints, slot_bytes: Ints) -> "FreeSpace":
        """What is left after `slots` [layers, cards]."""
        taken_bytes = (slots * slot_bytes[:, None]).sum(axis=0)
        return FreeSpace(self.free_bytes - taken_bytes, self.free_slots - slots.sum(axis=0))


@dataclass(frozen=True)
class Queue:
    """Experts in the order in which they deserve a slot, [experts in all layers]."""

    layer: Ints
    depth: Ints  # how many of its own layer come before it

    @classmethod
    def by(cls, worth: Floats, strides: Ints) -> "Queue":
        """`worth` [layers, experts] falls along each row. Ties go round the layers, which keeps them even.
        With a stride of 2, a layer's n-th expert queues where its 2n-th would, so it gets half the slots."""
        places = np.arange(worth.shape[1]) * strides[:, None]
        worth = np.take_along_axis(worth, places.clip(max=worth.shape[1] - 1), axis=1)
        depth, layer = np.divmod(np.lexsort((places.T.ravel(), -worth.T.ravel())), len(worth))
        return cls(layer, depth)

    def of(self, rows: Ints) -> "Queue":
        kept = np.isin(self.layer, rows, kind="table")
        return Queue(self.layer[kept], self.depth[kept])


def count_slots(queue: Queue, slot_bytes: Ints, room: FreeSpace, shares: Floats) -> Ints:
    """[layers, cards]: the head of the queue, each layer divided by `shares` [cards] where room allows."""
    ends = np.cumsum(slot_bytes[queue.layer])

    def caps(count: int) -> Floats:
        """The largest share of the first `count` experts that each card could take."""
        return np.asarray(np.minimum(room.free_bytes / ends[count - 1], room.free_slots / count))

    count = bisect_left(range(1, len(ends) + 1), True, key=lambda count: caps(count).sum() < 1)
    ideal = np.zeros((len(slot_bytes), len(shares)))
    if count:
        residents = np.bincount(queue.layer[:count], minlength=len(slot_bytes))
        ideal = residents[:, None] * capped_shares(shares, caps(count), 1)
    slots = ideal.astype(np.int64)
    waiting = queue.layer[queue.depth >= slots.sum(axis=1)[queue.layer]]
    if count == len(ends):  # all may fit, so packing matters and merit does not
        waiting = waiting[np.argsort(-slot_bytes[waiting], kind="stable")]
    return slots + _top_up(waiting, slot_bytes, room.less(slots, slot_bytes), ideal - slots)


def _top_up(waiting: Ints, slot_bytes: Ints, room: FreeSpace, owed: Floats) -> Ints:
    """[layers, cards]: what rounding left over, each to the card with room that is owed most of its layer."""
    added = np.zeros(owed.shape, np.int64)
    free_bytes, free_slots, sizes = room.free_bytes.tolist(), room.free_slots.tolist(), slot_bytes.tolist()
    while len(waiting):
        layer, waiting = waiting[0], waiting[1:]
        roomy = [card for card, free in enumerate(free_bytes) if free >= sizes[layer] and free_slots[card]]
        if not roomy:
            waiting = waiting[slot_bytes[waiting] < sizes[layer]]
            continue
        card = roomy[int(np.argmax((owed[layer] - added[layer])[roomy]))]
        added[layer, card] += 1
        free_bytes[card] -= sizes[layer]
        free_slots[card] -= 1
    return added
