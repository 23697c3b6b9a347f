"""From a model, a machine and a profile to a manifest."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.machine import Machine
from strata_compile.formats.manifest import (
    HEAT_TOKENS,
    Card,
    LayerSlots,
    Layout,
    Manifest,
    Prediction,
    Settings,
)
from strata_compile.formats.model import Model
from strata_compile.formats.profile import Profile
from strata_compile.formats.scratch import CHUNK_TOKENS
from strata_compile.planner.budgets import empty_peer, empty_primary
from strata_compile.planner.capacity_aware import HOST, PEER, PRIMARY, Capacity, capacity_aware
from strata_compile.planner.options import POLICIES, PlanOptions
from strata_compile.planner.prediction import (
    card_assumptions,
    host_assumptions,
    miss_rate,
    routing_assumptions,
)
from strata_compile.planner.ranking import Ranking, line_up, rank

__all__ = ["PlanOptions", "plan"]

_DEFAULT_OPTIONS = PlanOptions()


def plan(
    model: Model, machine: Machine, profile: Profile | None = None, options: PlanOptions = _DEFAULT_OPTIONS
) -> Manifest:
    """Ranks the experts, shares them out within each card's budget, and lays out the arenas."""
    named = np.empty((0, 2), np.int64) if profile is None else line_up(profile, model)
    ranking = rank(named, len(model.layers), model.experts)
    peer = _peer_position(machine, options)
    cards, on_host = _fill_cards(model, machine, options, ranking, peer)
    assumptions = (
        *routing_assumptions(model, profile, ranking),
        *host_assumptions(model, machine, on_host),
        *card_assumptions(machine, cards, peer),
    )
    layout: Layout = "single" if len(cards) == 1 else "peer"
    settings = Settings(options.policy or POLICIES[0], layout, CHUNK_TOKENS, False, 0, 0.0)
    prediction = Prediction(miss_rate(ranking, on_host), assumptions)
    return Manifest(model, machine, settings, prediction, cards, _heat(model, ranking))


def _heat(model: Model, ranking: Ranking) -> tuple[tuple[int, ...], ...]:
    if not ranking.heat.any():
        return ()
    heat = np.zeros((len(model.layers), model.experts))
    heat[*ranking.pairs.T] = ranking.heat / ranking.heat.sum() * len(model.layers) * model.top_k
    return tuple(map(tuple, np.rint(heat.clip(max=1) * HEAT_TOKENS).astype(int).tolist()))


def _peer_position(machine: Machine, options: PlanOptions) -> int | None:
    count = len(machine.gpus)
    if count == 0:
        raise InputError("The machine has no card. Name one with --gpu.")
    if options.peer_device is None:
        return 1 if count > 1 else None
    if count == 1:
        raise InputError("--peer-device needs a second card, and the machine has one. Add a card or drop it.")
    if not 0 < options.peer_device < count:
        choices = ", ".join(f"{position} ({machine.gpus[position].name})" for position in range(1, count))
        raise InputError(
            f"--peer-device cannot be {options.peer_device}. Card 0 is the primary; choose from {choices}."
        )
    return options.peer_device


def _fill_cards(
    model: Model, machine: Machine, options: PlanOptions, ranking: Ranking, peer: int | None
) -> tuple[tuple[Card, ...], NDArray[np.bool_]]:
    """The cards in use with their residents, and which experts [layers, experts] stay on the host."""
    primary = empty_primary(model, machine, options, spare_slots=0)
    peers = [] if peer is None else [empty_peer(model, machine, options, position=peer)]
    owners = _assign(model, ranking, [primary, *peers])
    if (owners == HOST).any():
        # Misses need spare slots, and those come out of the budget.
        with_spares = empty_primary(model, machine, options, spare_slots=model.top_k)
        owners = _assign(model, ranking, [with_spares, *peers])
        if (owners == HOST).any():  # a greedy rule can, by luck, pack a smaller budget better
            primary = with_spares
    cards = [_with_residents(primary, model, owners == PRIMARY, owners == HOST)]
    if (owners == PEER).any():
        cards.append(_with_residents(peers[0], model, owners == PEER, np.zeros(owners.shape, bool)))
    return tuple(cards), owners == HOST


def _assign(model: Model, ranking: Ranking, cards: Sequence[Card]) -> NDArray[np.int8]:
    capacities = (Capacity(card.budget_bytes, card.slot_limit) for card in cards)
    return capacity_aware(ranking, [layer.blob_bytes for layer in model.layers], *capacities)


def _with_residents(
    card: Card, model: Model, resident: NDArray[np.bool_], on_host: NDArray[np.bool_]
) -> Card:
    """The card with the experts marked in `resident` [layers, experts], layer after layer in its arena."""
    layers = []
    offset = 0
    for layer, *rows in zip(model.layers, resident, on_host, strict=True):
        residents, absent = (tuple(np.flatnonzero(row).tolist()) for row in rows)
        if residents or absent:
            layers.append(LayerSlots(layer.index, offset, residents, absent))
            offset += len(residents) * layer.slot_bytes
    return replace(card, arena_bytes=offset, layers=tuple(layers))
