"""Local search over tokens: swaps within a layer, and trades of slots between layers.

This is what parts experts that tokens use together, so that they run on different cards at once.
"""

import numpy as np

from strata_compile.planner.arrays import Floats, Ints
from strata_compile.planner.memory.budgets import room_of
from strata_compile.planner.placement import Placement
from strata_compile.planner.problem import Problem
from strata_compile.planner.routing.tokens import count_uses
from strata_compile.planner.search.moves import LayerMoves, Moves
from strata_compile.planner.timing.cost import LayerTimes

_NOTICEABLE = 1e-5  # of a layer's time
_EXPERTS_PER_SWAP = 16  # a wide layer makes several swaps at once, since they seldom interfere
_CALL_WORK = 50_000  # what costing a layer's moves takes, however small it is

_Move = tuple[int, int, int]  # a layer, the spot to leave and the spot to take


def least_work(placement: Placement, tokens: Ints) -> int:
    """Enough to look at each layer twice. Refining with less is of no use."""
    return 2 * (tokens.size * int(tokens.shape[2]) + 4 * placement.spots.size * int(placement.spots.shape[1]))


def refine(problem: Problem, placement: Placement, tokens: Ints, work: int) -> tuple[Placement, int]:
    """A placement that is no slower on `tokens`, and what is left of `work`.

    Work is counted in array elements and never in seconds, so that the result depends on the inputs alone.
    """
    search = _Refinement(problem, placement, tokens, work)
    while search.swap_within_layers() | search.trade_between_layers():
        pass
    return Placement(placement.cards, search.spots), search.work


class _Refinement:
    def __init__(self, problem: Problem, placement: Placement, tokens: Ints, work: int) -> None:
        cards = placement.cards
        times = LayerTimes(problem.costs, placement.assignments)
        self.spots, self.work = placement.spots.copy(), work
        self._slot_bytes = problem.slot_bytes
        self._room = room_of(problem, cards)
        self._is_peer = np.array([card.role == "peer" for card in cards])
        self._layers = [
            LayerMoves(times, row, tokens[row], _allowed_spots(placement, layer.index))
            for row, layer in enumerate(problem.model.layers)
        ]
        self._batch = [max(problem.model.experts // _EXPERTS_PER_SWAP, 1)] * len(tokens)
        # With many cards even the first look may use up the work. Nothing then reads what is missing.
        self._moves = {row: self._look(row, spots) for row, spots in enumerate(self.spots) if self.work > 0}
        self._least_us = _NOTICEABLE * min(moves.layer_us for moves in self._moves.values())

    def swap_within_layers(self) -> bool:
        """One step in each layer. Says whether there may be more to gain."""
        stepped = False
        for row in self._moves:
            if self.work > 0 and (swaps := _best_swaps(self._moves[row], self._batch[row], self._least_us)):
                spots = self.spots[row].copy()
                for one, other in swaps:
                    spots[[one, other]] = spots[[other, one]]
                if not self._try({row: spots}):
                    self._batch[row] = len(swaps) // 2
                stepped = True
        return stepped

    def trade_between_layers(self) -> bool:
        """Up to a trade for each layer. Says whether there may be more to gain."""
        for count in range(len(self._layers)):
            trade = self._best_trade() if self.work > 0 else []
            if not trade or not self._try({move[0]: self._moved(*move) for move in trade}):
                return count > 0
        return True

    def _look(self, row: int, spots: Ints) -> Moves:
        moves = self._layers[row].moves(spots)
        self.work -= moves.work + _CALL_WORK
        return moves

    def _try(self, changed: dict[int, Ints]) -> bool:
        moves = {row: self._look(row, spots) for row, spots in changed.items()}
        if sum(moves[row].layer_us - self._moves[row].layer_us for row in changed) >= 0:
            return False
        self._moves.update(moves)
        self.spots[list(changed)] = list(changed.values())
        return True

    def _moved(self, row: int, source: int, target: int) -> Ints:
        spots = self.spots[row].copy()
        spots[np.where(spots == source, self._moves[row].move_us[:, target], np.inf).argmin()] = target
        return np.asarray(spots)

    def _best_trade(self) -> list[_Move]:
        """The best move into free room, or pair of opposite moves in two layers."""
        sizes = count_uses(self.spots, 2 * len(self._is_peer))
        room = self._room.less(sizes[:, ::2], self._slot_bytes)
        free_bytes = np.full(sizes.shape[1], np.inf)  # by spot; the host has no limit
        free_bytes[::2] = room.free_bytes
        best_us = self._best_moves_us(sizes.shape[1])  # [layers, from, to]

        fits = self._slot_bytes[:, None] <= free_bytes
        fits[:, ::2] &= room.free_slots > 0
        can_leave = np.repeat(~self._is_peer | (sizes.sum(axis=0).reshape(-1, 2).sum(axis=1) > 1), 2)
        single_us = np.where(fits[:, None, :] & can_leave[:, None], best_us, np.inf)

        # By how many bytes the first move's target grows.
        growth = (self._slot_bytes[:, None] - self._slot_bytes)[:, :, None, None]
        both_fit = (growth <= free_bytes) & (-growth <= free_bytes[:, None])
        both_fit &= ~np.eye(len(sizes), dtype=bool)[:, :, None, None]
        pair_us = np.where(both_fit, best_us[:, None] + best_us.swapaxes(1, 2), np.inf)
        self.work -= pair_us.size + _CALL_WORK

        if min(single_us.min(), pair_us.min()) >= -self._least_us:
            return []
        if single_us.min() <= pair_us.min():
            row, source, target = map(int, np.unravel_index(single_us.argmin(), single_us.shape))
            return [(row, source, target)]
        row, other, source, target = map(int, np.unravel_index(pair_us.argmin(), pair_us.shape))
        return [(row, source, target), (other, target, source)]

    def _best_moves_us(self, spots: int) -> Floats:
        move_us = np.stack([moves.move_us for moves in self._moves.values()])
        sources = ((self.spots == spot)[..., None] for spot in range(spots))
        return np.stack([move_us.min(1, where=source, initial=np.inf) for source in sources], 1)


def _allowed_spots(placement: Placement, layer: int) -> Ints:
    return np.flatnonzero(
        [
            (card.role == "peer" or card.first_layer <= layer < card.end_layer) and is_open
            for card in placement.cards
            for is_open in (True, card.spare_slots > 0)
        ]
    )


def _best_swaps(moves: Moves, most: int, least_us: float) -> list[tuple[int, int]]:
    """Swaps that share no expert, best first."""
    partners, gains_us = moves.swap_us.argmin(axis=1), -moves.swap_us.min(axis=1)
    swaps: list[tuple[int, int]] = []
    taken: set[int] = set()
    for expert in np.argsort(-gains_us, kind="stable").tolist():
        if len(swaps) == most or gains_us[expert] <= least_us:
            break
        if taken.isdisjoint(pair := (expert, int(partners[expert]))):
            swaps.append(pair)
            taken.update(pair)
    return swaps
