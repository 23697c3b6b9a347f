"""The policies that follow a fixed rule, `capacity-aware` and `legacy`: card 0 and at most one peer."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.manifest import Card
from strata_compile.formats.model import align
from strata_compile.planner.memory.budgets import empty_card, shortfall
from strata_compile.planner.options import PlanOptions
from strata_compile.planner.placement import Assignments, Placement, peer_assignments
from strata_compile.planner.problem import Problem
from strata_compile.planner.routing.ranking import Ranking
from strata_compile.planner.search.capacity_aware import HOST, PEER, PRIMARY, Capacity, capacity_aware

HOT_FRACTION = 0.45  # STRATA_PEER_HOT
HOT_AT = 8700  # STRATA_PEER_HOT_AT


def by_rule(problem: Problem, policy: str) -> Placement:
    """The primary is home to all that stays on the host, as in the engine that these rules come from."""
    if "peer" in problem.layouts:
        peer = problem.options.peer_device or 1
        placement = _place(problem, policy, peer_assignments(problem.model, 0, [peer]))
        if (placement.spots == 2).any():
            return placement
        if "single" not in problem.layouts:
            raise InputError(
                f"Policy {policy} gives gpu{peer} no expert, so there is no peer layout.\n"
                "Drop --layout and --peer-device, or check that both cards have room and are needed."
            )
    return _place(problem, policy, peer_assignments(problem.model, 0))


def legacy_constants(options: PlanOptions) -> tuple[float, int]:
    return (
        HOT_FRACTION if options.peer_hot is None else options.peer_hot,
        HOT_AT if options.peer_hot_at is None else options.peer_hot_at,
    )


def _place(problem: Problem, policy: str, assignments: Assignments) -> Placement:
    cards = _cards(problem, assignments, fetches=False)
    might_fit = sum(card.budget_bytes for card in cards) >= problem.slot_bytes.sum() * problem.model.experts
    if not might_fit or ((owners := _owners(problem, policy, cards)) == HOST).any():
        cards = _cards(problem, assignments, fetches=True)  # misses need spare slots, out of the budget
        owners = _owners(problem, policy, cards)
    return Placement(cards, np.select([owners == HOST, owners == PEER], [1, 2], 0).astype(np.int64))


def _cards(problem: Problem, assignments: Assignments, *, fetches: bool) -> tuple[Card, ...]:
    alone = len(assignments) == 1
    cards = tuple(
        empty_card(problem, s, alone=alone, fetches=fetches and s.role == "primary") for s in assignments
    )
    for card in cards:
        if card.budget_bytes < 0:
            raise shortfall(problem, card)
    return cards


def _owners(problem: Problem, policy: str, cards: tuple[Card, ...]) -> NDArray[np.int8]:
    ranking, blob_bytes = problem.workload.ranking, [layer.blob_bytes for layer in problem.model.layers]
    primary, *peers = (Capacity(card.budget_bytes, card.slot_limit) for card in cards)
    if policy == "capacity-aware":
        return capacity_aware(ranking, blob_bytes, primary, *peers)
    return legacy(
        ranking, blob_bytes, primary, peers[0] if peers else None, *legacy_constants(problem.options)
    )


def legacy(
    ranking: Ranking,
    blob_bytes: Sequence[int],
    primary: Capacity,
    peer: Capacity | None = None,
    hot_fraction: float = HOT_FRACTION,
    hot_at: int = HOT_AT,
) -> NDArray[np.int8]:
    """Each expert's owner [layers, experts]: PRIMARY, PEER or HOST. `blob_bytes` is by layer.

    This is the stock Strata engine's rule: a prefix of the ranks on the primary, the next on the peer. To
    give a peer some hot experts, it first moves a fraction of the top ranks down to where it expects the
    primary to be full. A primary with more room than that swallows them, and the peer gets only cold ones.
    """
    pairs = ranking.pairs
    if peer is not None:
        pairs = pairs[_moved_down(len(pairs), hot_fraction, hot_at)]
    layer, expert = pairs.T
    slot_bytes = np.array([align(size) for size in blob_bytes])[layer]
    primary_end = _longest_prefix(slot_bytes, primary)
    peer_end = primary_end + (0 if peer is None else _longest_prefix(slot_bytes[primary_end:], peer))

    owners = np.full((len(blob_bytes), len(pairs) // len(blob_bytes)), HOST, np.int8)
    owners[layer[:primary_end], expert[:primary_end]] = PRIMARY
    owners[layer[primary_end:peer_end], expert[primary_end:peer_end]] = PEER
    return owners


def _moved_down(count: int, hot_fraction: float, hot_at: int) -> NDArray[np.int64]:
    """The old ranks in their new order. The moved ones start at `hot_at`, or last if too few stay."""
    ranks = np.arange(count)
    moved = (ranks < hot_at) & (np.floor((ranks + 1) * hot_fraction) > np.floor(ranks * hot_fraction))
    stay = ranks[~moved]
    return np.concatenate([stay[:hot_at], ranks[moved], stay[hot_at:]])


def _longest_prefix(slot_bytes: NDArray[np.int64], card: Capacity) -> int:
    return int(np.count_nonzero(slot_bytes[: card.slot_limit].cumsum() <= card.budget_bytes))
