"""The manifest: where every expert lives, and on what budget."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from strata_compile.formats.machine import Machine
from strata_compile.formats.model import Model, MoeLayer

HEAT_TOKENS = 65_536  # heat counts an expert's uses in this many tokens

Layout = Literal["single", "peer", "split"]
Role = Literal["primary", "peer", "stage"]


@dataclass(frozen=True)
class LayerSlots:
    """One layer's experts at home on one card. Slots lie back to back; slot n first holds `residents[n]`."""

    layer: int
    offset: int  # of the first slot, within the card's arena
    residents: tuple[int, ...]  # rising, so in a wholly resident layer an expert's id is its slot
    on_host: tuple[int, ...] = ()  # rising; not resident, and fetched over this card's link


@dataclass(frozen=True)
class Card:
    gpu: int  # position in the machine's cards
    role: Role
    first_layer: int  # with `end_layer`, the model's layers whose dense part it runs; none on a peer
    end_layer: int
    reserves: dict[str, int]  # bytes by name: all that the card holds besides its arena
    budget_bytes: int  # what the arena may take
    slot_limit: int | None
    spare_slots: int  # for experts that are not resident; each is as large as the model's largest slot
    arena_bytes: int
    layers: tuple[LayerSlots, ...]  # by rising layer; only those with an expert at home here


@dataclass(frozen=True)
class Settings:
    policy: str
    layout: Layout
    chunk_tokens: int  # scratch is sized for this many, and longer inputs go in chunks
    static: bool  # whether the user forbade swapping residents at run time
    context: int  # the tokens that the KV cache is reserved for
    cpu_share: float  # the share of the misses that the CPU computes, 0 to 1


@dataclass(frozen=True)
class Prediction:
    miss_rate: float  # the share of routed experts that are not resident, 0 to 1
    assumptions: tuple[str, ...]


@dataclass(frozen=True)
class Place:
    """Where one expert lives."""

    layer: MoeLayer
    expert: int
    gpu: int | None  # None for the host
    offset: int | None  # within that card's arena
    home: int  # the card that holds it or, from the host, fetches it


@dataclass(frozen=True)
class Manifest:
    model: Model
    machine: Machine
    settings: Settings
    prediction: Prediction
    cards: tuple[Card, ...]  # those that the plan uses: the primary first, or the stages in running order
    heat: tuple[tuple[int, ...], ...]  # [MoE layers][experts], uses per HEAT_TOKENS; () without a profile

    def places(self) -> Iterator[Place]:
        """Every expert's place, by layer and then by id."""
        for layer in self.model.layers:
            places = [place for card in self.cards for place in _places_on(card, layer)]
            yield from sorted(places, key=lambda place: place.expert)


def _places_on(card: Card, layer: MoeLayer) -> Iterator[Place]:
    for held in card.layers:
        if held.layer == layer.index:
            for slot, expert in enumerate(held.residents):
                yield Place(layer, expert, card.gpu, held.offset + slot * layer.slot_bytes, card.gpu)
            for expert in held.on_host:
                yield Place(layer, expert, None, None, card.gpu)
