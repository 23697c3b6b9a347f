"""The manifest: where every expert lives, and on what budget."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from strata_compile.formats.machine import Machine
from strata_compile.formats.model import Model, MoeLayer


@dataclass(frozen=True)
class LayerSlots:
    """One layer's slots on one card. They lie back to back, and slot n first holds `residents[n]`."""

    layer: int
    offset: int  # of the first slot, within the card's arena
    residents: tuple[int, ...]  # rising, so in a wholly resident layer an expert's id is its slot


@dataclass(frozen=True)
class Card:
    gpu: int  # position in the machine's cards
    role: Literal["primary", "peer"]
    reserves: dict[str, int]  # bytes by name: all that the card holds besides its arena
    budget_bytes: int  # what the arena may take
    slot_limit: int | None
    spare_slots: int  # for experts that are not resident; each is as large as the model's largest slot
    arena_bytes: int
    layers: tuple[LayerSlots, ...]  # by rising layer; only those with a resident here


@dataclass(frozen=True)
class Settings:
    policy: str
    layout: Literal["single", "peer"]
    chunk_tokens: int  # scratch is sized for this many, and longer inputs go in chunks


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


@dataclass(frozen=True)
class Manifest:
    model: Model
    machine: Machine
    settings: Settings
    prediction: Prediction
    cards: tuple[Card, ...]  # those that the plan uses, the primary first

    def places(self) -> Iterator[Place]:
        """Every expert's place, by layer and then by id."""
        slots = {
            (held.layer, expert): (card.gpu, held.offset, slot)
            for card in self.cards
            for held in card.layers
            for slot, expert in enumerate(held.residents)
        }
        for layer in self.model.layers:
            for expert in range(self.model.experts):
                if (layer.index, expert) in slots:
                    gpu, first, slot = slots[layer.index, expert]
                    yield Place(layer, expert, gpu, first + slot * layer.slot_bytes)
                else:
                    yield Place(layer, expert, None, None)
