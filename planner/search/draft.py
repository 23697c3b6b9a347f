"""A first placement for given assignments, made in milliseconds from heat alone."""

from dataclasses import dataclass, replace

import numpy as np

from strata_compile.formats.manifest import Card
from strata_compile.planner.arrays import Floats, Ints
from strata_compile.planner.memory.budgets import empty_card, room_of
from strata_compile.planner.memory.slots import FreeSpace, Queue, count_slots
from strata_compile.planner.placement import Assignments, Placement, layout_of, moe_rows, trunk_rows
from strata_compile.planner.problem import Problem
from strata_compile.planner.search.cpu_share import assigned

_OVERFLOW_SHARE = 1e-9  # a card that should do no work still takes what the others cannot hold
_MTP_STRIDE = 2  # where experts miss, a pass has one draft or none, and the other layers run two rows
_RUN_GROWTH = 8  # cold experts differ little, so they are dealt in runs, of an eighth of those before


@dataclass(frozen=True)
class Aim:
    """How a peer layout's work should be divided. Other layouts have one card to a layer."""

    hits: Floats  # [cards], shares that sum to one
    misses: Floats
    whole_layers: int = 0  # so many lie wholly on the primary, and thus need no hop

    # Each of these gives None where there is no further to go. A step below zero goes the other way.

    def with_more_hits(self, step: float, peer: int) -> "Aim | None":
        hits = _shifted(self.hits, peer, step)
        return None if hits is None else replace(self, hits=hits)

    def with_more_misses(self, step: float, peer: int) -> "Aim | None":
        misses = _shifted(self.misses, peer, step)
        return None if misses is None else replace(self, misses=misses)

    def with_more_whole_layers(self, step: float, layers: int) -> "Aim | None":
        whole_layers = self.whole_layers + int(np.sign(step)) * max(round(layers * abs(step)), 1)
        return replace(self, whole_layers=whole_layers) if 0 <= whole_layers < layers else None


class FirstPlacer:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        heat = problem.workload.heat
        self._by_heat = np.argsort(-heat, axis=1, kind="stable")
        self._heat = np.take_along_axis(heat, self._by_heat, axis=1)
        strides = np.where(np.arange(len(heat)) < trunk_rows(problem.model), 1, _MTP_STRIDE)
        # A miss costs in proportion to its bytes. So heat is worth per byte, and heat × bytes per slot.
        self._queue_for_bytes = self._queue_for_slots = Queue.by(self._heat, strides)
        if problem.workload.basis != "uniform":
            self._queue_for_slots = Queue.by(self._heat * problem.slot_bytes[:, None], strides)

    def aim(self, assignments: Assignments) -> Aim:
        """Shares with which the cards would finish a typical layer together."""
        if layout_of(assignments) == "split":  # whose stages share no layer
            return Aim(*np.full((2, len(assignments)), 1 / len(assignments)))
        problem, top_k = assigned(self._problem, assignments), self._problem.model.top_k
        room = room_of(self._problem, self._cards(assignments, np.zeros(len(assignments), bool)))
        queue = self._queue_for_bytes
        fitting = np.searchsorted(problem.slot_bytes[queue.layer].cumsum(), room.free_bytes.sum(), "right")
        absent = slice(min(fitting, room.free_slots.sum()), None)
        misses = self._heat[queue.layer[absent], queue.depth[absent]].sum() / len(self._heat)
        tables = [
            problem.costs.card_us(assignment.gpu, is_peer=assignment.role == "peer")
            for assignment in assignments
        ]
        typical = np.stack([table.sum(axis=0).mean(axis=0) for table in tables])
        # Misses come in bunches, so it is worth having a link for one more than their mean.
        return Aim(_level(typical[:, 1:, 0], top_k), _level(typical[:, 0, 1:], min(int(misses) + 2, top_k)))

    def draft(self, assignments: Assignments, aim: Aim) -> Placement | None:
        """None if a card cannot play its part, or a peer would get no expert."""
        is_split = layout_of(assignments) == "split"
        cards = self._cards(assignments, np.zeros(len(assignments), bool))
        slots = self._slots(cards, aim, is_split)
        if slots is not None and (short := slots.sum(axis=1) < self._problem.model.experts).any():
            # Misses need spare slots, and those come out of the budgets.
            if is_split:
                fetching = np.array(
                    [short[moe_rows(self._problem.model, s.layers)].any() for s in assignments]
                )
            else:
                aim = replace(aim, misses=self._affordable(assignments, aim.misses))
                fetching = aim.misses > 0
            cards = self._cards(assignments, fetching)
            slots = self._slots(cards, aim, is_split)
        if slots is None:
            return None
        spots = self._deal(assignments, slots, aim)
        homes = np.bincount(spots.ravel() // 2, minlength=len(assignments))
        return Placement(cards, spots) if is_split or homes[1:].all() else None

    def _cards(self, assignments: Assignments, fetching: Ints) -> tuple[Card, ...]:
        return tuple(
            empty_card(self._problem, assignment, alone=len(assignments) == 1, fetches=bool(fetches))
            for assignment, fetches in zip(assignments, fetching, strict=True)
        )

    def _affordable(self, assignments: Assignments, shares: Floats) -> Floats:
        """The shares of the misses, without the cards that have no room for spare slots."""
        able = (
            room_of(self._problem, self._cards(assignments, np.ones(len(assignments), bool))).free_bytes >= 0
        )
        for choice in (shares * able, able):
            if choice.any():
                return np.asarray(choice / choice.sum())
        return shares

    def _slots(self, cards: tuple[Card, ...], aim: Aim, is_split: bool) -> Ints | None:
        """[layers, cards]"""
        model, slot_bytes = self._problem.model, self._problem.slot_bytes
        room = room_of(self._problem, cards)
        if (room.free_bytes < 0).any():
            return None
        slots = np.zeros((len(slot_bytes), len(cards)), np.int64)
        if is_split:
            for index, card in enumerate(cards):
                rows = moe_rows(model, range(card.first_layer, card.end_layer))
                slots[:, [index]] = self._count(rows, room_of(self._problem, (card,)), np.ones(1))
            return slots
        smallest_first = np.argsort(slot_bytes, kind="stable")
        slots[smallest_first[: aim.whole_layers], 0] = model.experts
        room = room.less(slots, slot_bytes)
        if min(room.free_bytes[0], room.free_slots[0]) < 0:
            return None
        slots += self._count(smallest_first[aim.whole_layers :], room, aim.hits + _OVERFLOW_SHARE)
        _employ_idle_peers(slots, slot_bytes, room)
        return slots

    def _count(self, rows: Ints, room: FreeSpace, shares: Floats) -> Ints:
        slot_bytes = self._problem.slot_bytes
        short_of_slots = (room.free_slots < room.free_bytes / slot_bytes.mean()).all()
        queue = self._queue_for_slots if short_of_slots else self._queue_for_bytes
        return count_slots(queue.of(rows), slot_bytes, room, shares)

    def _deal(self, assignments: Assignments, slots: Ints, aim: Aim) -> Ints:
        """Spots [layers, experts]."""
        model = self._problem.model
        held = slots.sum(axis=1)
        resident = np.arange(model.experts) < held[:, None]
        ordered = np.where(resident, 0, 1)
        if layout_of(assignments) == "peer":
            ends = np.rint((model.experts - held)[:, None] * aim.misses.cumsum()).astype(np.int64)
            ordered[resident] += 2 * deal(self._heat, np.zeros_like(held), slots, aim.hits)
            ordered[~resident] += 2 * deal(self._heat, held, np.diff(ends, prepend=0), aim.misses)
        else:
            for index, assignment in enumerate(assignments):
                ordered[moe_rows(model, assignment.layers)] += 2 * index
        spots = np.empty_like(ordered)
        np.put_along_axis(spots, self._by_heat, ordered, axis=1)
        return spots


def _shifted(shares: Floats, peer: int, step: float) -> Floats | None:
    """The shares with a step moved from the primary to a peer."""
    moved = min(max(step, -shares[peer]), shares[0])
    shifted = shares.copy()
    shifted[[0, peer]] += -moved, moved
    return shifted if moved else None


def _level(times_us: Floats, count: int) -> Floats:
    """Shares [cards] of `count` experts, where `times_us` [cards, n] is a card's time for n + 1 of them."""
    level_us = np.sort(times_us, axis=None)[count - 1]
    able = np.array([np.interp(level_us, row, np.arange(1, len(row) + 1), left=0) for row in times_us])
    return np.asarray(able / able.sum())


def _employ_idle_peers(slots: Ints, slot_bytes: Ints, room: FreeSpace) -> None:
    """An assigned card must be used, so a peer without slots takes the smallest from another card."""
    for peer in range(1, slots.shape[1]):
        if slots[:, peer].any() or not room.free_slots[peer]:
            continue
        can_give = (slots.sum(axis=0) > 1) | (np.arange(slots.shape[1]) == 0)
        rows, givers = np.nonzero((slots > 0) & can_give & (slot_bytes <= room.free_bytes[peer])[:, None])
        if len(rows):
            smallest = slot_bytes[rows].argmin()
            slots[rows[smallest], givers[smallest]] -= 1
            slots[rows[smallest], peer] = 1


def deal(heat: Floats, start: Ints, counts: Ints, shares: Floats) -> Ints:
    """Deals `counts` [layers, cards] experts, so that each card's heat comes near its share [cards].

    `heat` [layers, experts] falls along each row, and a row is dealt from `start` [layers] on. The hottest
    expert left goes to the card that needs the most heat for each place that it has left. Returns a card for
    each expert that was dealt, by layer and then in the order of `heat`.
    """
    rows = np.arange(len(heat))
    before = np.pad(heat.cumsum(axis=1), ((0, 0), (1, 0)))
    need = (before[rows, start + counts.sum(axis=1)] - before[rows, start])[:, None] * shares
    left, at = counts.copy(), start.copy()
    cards, runs = [np.zeros_like(rows)], [np.zeros_like(rows)]
    while left.any():
        hottest = heat[rows, np.minimum(at, heat.shape[1] - 1)][:, None]
        # A card that this expert would take far past its share comes after all that it would not.
        claim = np.where(need >= hottest / 2, need / np.maximum(left, 1), need - hottest)
        card = np.where(left > 0, claim, -np.inf).argmax(axis=1)
        run = np.minimum(1 + (at - start) // _RUN_GROWTH, left[rows, card])
        need[rows, card] -= before[rows, at + run] - before[rows, at]
        left[rows, card] -= run
        at += run
        cards.append(card)
        runs.append(run)
    return np.repeat(np.stack(cards, axis=1), np.stack(runs, axis=1).ravel())
