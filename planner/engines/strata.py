"""A plan for the stock Strata engine, which fills its cards with successive runs of one ranking."""

from dataclasses import dataclass

import numpy as np

from strata_compile.formats.manifest import Card, Manifest
from strata_compile.formats.plans.dense_estimates import dense_bytes, kv_cache_bytes
from strata_compile.formats.plans.reserves import MARGIN
from strata_compile.formats.units import MIB
from strata_compile.planner.arrays import Ints
from strata_compile.planner.engines.room import (
    hottest_first,
    prefix_that_fits,
    room_bytes,
    slot_bytes_of,
    too_small,
)
from strata_compile.planner.placement import moe_rows, placement_of

_ARCHITECTURE = "qwen4exp"
_DENSE_BYTES = 3_400_000_000  # a whole copy on every card that runs layers
_HEAD_BYTES = 800_000_000  # with the draft model
_PROMPT_BYTES = 1_500_000_000
_EARLIEST_SPLIT = 2
_NO_PROFILE = (
    "The plan has no profile, so only the layout and budgets are exported. Keep the engine's own "
    "--expert-profile. To rank the experts for your work, run the engine with --dump-routing trace.bin, "
    "then plan again with --profile trace.bin."
)


@dataclass(frozen=True, eq=False)
class StrataPlan:
    gpus: tuple[int, ...]
    layer_split: tuple[int, ...]
    pairs: Ints | None  # [ranks, 2] of (MoE layer, expert); None leaves the engine its own ranking
    args: tuple[str, ...]  # all but the profile's path
    env: dict[str, str]
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class _Filled:
    """A ranking, and what the engine makes of it."""

    keys: Ints
    held: list[tuple[Card, Ints]]
    layer_split: tuple[int, ...]
    args: tuple[str, ...]

    @property
    def cards(self) -> list[Card]:
        return [card for card, _ in self.held]


def plan_for_strata(manifest: Manifest) -> StrataPlan:
    """The manifest's placement, less what the engine has no room for or no way to be told."""
    keys = hottest_first(manifest)
    spots = placement_of(manifest).spots.ravel()
    fill = (_fill_stages if manifest.settings.layout == "split" else _fill_peers)(manifest, keys, spots)
    ranked = bool(manifest.heat)
    return StrataPlan(
        gpus=tuple(card.gpu for card in fill.cards),
        layer_split=fill.layer_split,
        pairs=np.stack(np.divmod(fill.keys, manifest.model.experts), axis=1) if ranked else None,
        args=(*fill.args, *_settings(manifest, fill.cards)),
        env={"STRATA_PEER_HOT": "0"} if ranked else {},
        notes=(
            *_layout_notes(manifest, fill),
            *_placement_notes(manifest, fill, spots),
            *_kv_notes(manifest),
        ),
    )


def _kv_notes(manifest: Manifest) -> list[str]:
    kv_type = manifest.settings.kv_type
    return [] if kv_type == "f16" else [f"--kv-type {kv_type} is not exported: the budget is for 16 bits."]


def _fill_peers(manifest: Manifest, keys: Ints, spots: Ints) -> _Filled:
    """The primary's experts, then the peer's, then the rest. One peer takes over from any others."""
    model, (primary, *peers) = manifest.model, manifest.cards
    on_primary = _fitting(manifest, primary, range(model.layer_count), keys[spots[keys] == 0])
    rest = _without(keys, on_primary)
    peer = max(peers, key=lambda card: card.arena_bytes, default=None)
    on_peer = rest[:0] if peer is None else _fitting(manifest, peer, range(0), rest[spots[rest] % 2 == 0])
    rest = _without(rest, on_peer)

    # The primary's budget is in units of the largest blob, so a large blob next is least likely to slip in.
    following = (
        [_largest_first(manifest, on_peer), rest] if len(on_peer) else [_largest_first(manifest, rest)]
    )
    order = np.concatenate([on_primary, *following])
    units = -(-int(slot_bytes_of(model, on_primary).sum()) // model.largest_slot_bytes)
    loaded = prefix_that_fits(model, order, units * model.largest_slot_bytes)
    held = [(primary, loaded)]
    args = ["--expert-cache", str(units)]
    if peer is not None and len(on_peer := _without(on_peer, loaded)):
        held.append((peer, on_peer))
        args += ["--peer-device", "1", "--peer-slots", str(len(on_peer))]
    return _Filled(order, held, (), tuple(args))


def _fill_stages(manifest: Manifest, keys: Ints, spots: Ints) -> _Filled:
    """The residents, then the rest. Each stage takes a prefix of those in its own layers."""
    model = manifest.model
    order = keys[np.argsort(spots[keys] % 2, kind="stable")]
    later = (max(card.first_layer, least) for least, card in enumerate(manifest.cards[1:], _EARLIEST_SPLIT))
    starts = tuple(start for start in later if start < model.layer_count)
    held = []
    for card, first, end in zip(manifest.cards, (0, *starts), (*starts, model.layer_count), strict=False):
        own = np.isin(order // model.experts, moe_rows(model, range(first, end)))
        held.append((card, _fitting(manifest, card, range(first, end), order[own])))
    return _Filled(order, held, starts, ("--expert-cache", "auto"))


def _fitting(manifest: Manifest, card: Card, layers: range, keys: Ints) -> Ints:
    budget_bytes = room_bytes(manifest, card, _own_bytes(manifest, layers))
    if budget_bytes < 0:
        raise too_small(manifest, card, "the Strata engine", -budget_bytes)
    return prefix_that_fits(manifest.model, keys, budget_bytes, card.slot_limit)


def _own_bytes(manifest: Manifest, layers: range) -> int:
    """What the engine holds besides experts on a card that runs these layers."""
    model = manifest.model
    cache_bytes = kv_cache_bytes(model, layers, manifest.settings.context)
    if model.architecture != _ARCHITECTURE or not layers:
        return cache_bytes + dense_bytes(model, layers)
    return cache_bytes + _DENSE_BYTES + _PROMPT_BYTES + _HEAD_BYTES * (model.layer_count - 1 in layers)


def _without(keys: Ints, others: Ints) -> Ints:
    return keys[~np.isin(keys, others)]


def _largest_first(manifest: Manifest, keys: Ints) -> Ints:
    if not len(keys):
        return keys
    largest = slot_bytes_of(manifest.model, keys).argmax()
    return np.append(keys[largest], np.delete(keys, largest))


def _settings(manifest: Manifest, cards: list[Card]) -> list[str]:
    args = ["--max-context", str(manifest.settings.context)] if manifest.settings.context else []
    margins = {
        "--peer-reserve-mib" if card.role == "peer" else "--vram-reserve-mib": card.reserves[MARGIN]
        for card in cards
        if MARGIN in card.reserves
    }
    for flag, margin_bytes in margins.items():
        args += [flag, str(margin_bytes // MIB)]
    if manifest.heat and manifest.settings.static:
        args += ["--adapt-every", "0"]
    return args


def _layout_notes(manifest: Manifest, fill: _Filled) -> list[str]:
    notes, (first, *others) = [], fill.cards
    if manifest.model.architecture != _ARCHITECTURE:
        notes.append(f"The stock engine runs Qwen3.8-Flash-Next, which {manifest.model.name} is not.")
    if unused := [f"gpu{card.gpu}" for card in manifest.cards if card not in fill.cards]:
        notes.append(
            f"Left out: {', '.join(unused)}. The engine takes one peer, or stages from layer 2 on. "
            "To use more cards, plan again with --layout split."
        )
    if fill.layer_split:
        if fill.layer_split != tuple(card.first_layer for card in others):
            notes.append("The engine cannot split before layer 2, so the split is later than planned.")
        notes.append(
            "A stage's budget cannot be expressed. Each takes the ranking of its own layers until its "
            "memory is full, whatever expert_budget and max_experts say."
        )
    elif others and others[0].gpu not in manifest.machine.gpus[first.gpu].peer_access:
        notes.append(
            "These cards are not known to have peer access. Without it the engine's peer mode can be much "
            "slower than its split, so try a plan with --layout split too."
        )
    return notes


def _placement_notes(manifest: Manifest, fill: _Filled, spots: Ints) -> list[str]:
    if not manifest.heat:
        return [_NO_PROFILE]
    notes = []
    for card, held in fill.held:
        planned = np.flatnonzero(spots == 2 * manifest.cards.index(card))
        lost, gained = len(_without(planned, held)), len(_without(held, planned))
        if lost or gained:
            notes.append(
                f"Within the engine's memory and fill rule, gpu{card.gpu} holds {len(held):,} experts: "
                f"{lost:,} of the planned {len(planned):,} are missing, and {gained:,} others are added."
            )
    if not manifest.settings.static:
        notes.append("The engine starts from this placement and adapts it. Plan with --static to fix it.")
    if (spots % 2).any():
        notes.append("The CPU's share of the misses, and which card fetches each, are left to the engine.")
    return notes
