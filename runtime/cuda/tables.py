"""A card's experts: their first fill, and the table in which `route` keeps track of them."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.eviction import Caches
from strata_compile.formats.launch import LaunchTable, LayerKernels
from strata_compile.formats.manifest import Card, LayerSlots, Manifest
from strata_compile.formats.model import Model
from strata_compile.formats.scratch import Scratch
from strata_compile.runtime.backend import Key
from strata_compile.runtime.cuda.arguments import ELSEWHERE, EXPERT, NO_TURN, fill_arguments, jobs_of
from strata_compile.runtime.cuda.lane import Lane
from strata_compile.runtime.cuda.pins import Pins, batches
from strata_compile.runtime.interrupts import allow_interrupt
from strata_compile.runtime.view import View

_ALONE_BLOCKS = 256  # more than in a call, where the fill shares the card with the products


@dataclass(frozen=True)
class CardLayer:
    """A layer that has experts at home on the card. Swapping changes none of these counts."""

    kernels: LayerKernels
    first_slot: int
    table: int  # the address of its `Expert` records
    credit: int  # and of what the CPU is owed
    residents: int
    on_host: int
    evictable: int  # residents that are pinned too
    fetchable: int  # those on the host that are pinned
    uses_cpu: bool
    filled: Any = None  # during a prompt that stages some misses: the event after which they are resident


def fill_slots(
    lane: Lane, launches: LaunchTable, jobs: int, model: Model, card: Card, arena: int, pins: Pins
) -> None:
    """The next batch is pinned while the card reads this one."""
    slot_bytes = {layer.index: layer.slot_bytes for layer in model.layers}
    with ExitStack() as being_read:
        for held in card.layers:
            kernels = launches.of_layer(held.layer)
            slots = iter(_first_slots(held, arena, slot_bytes[held.layer]))
            for keys in batches(
                [(held.layer, expert) for expert in held.residents], slot_bytes, pins.loan_bytes
            ):
                allow_interrupt()
                with ExitStack() as loan:
                    pinned = pins.lend(keys)
                    loan.callback(pinned.release)
                    loan.callback(lane.wait)
                    being_read.close()
                    fill_now(lane, kernels, jobs, pinned.addresses, np.fromiter(slots, np.uint64, len(keys)))
                    being_read.push(loan.pop_all())


def fill_now(
    lane: Lane, kernels: LayerKernels, jobs: int, matrices: NDArray[np.uint64], slots: NDArray[np.uint64]
) -> None:
    """Experts of one layer, while the card has nothing else to do."""
    lane.upload(jobs, jobs_of(matrices, slots))
    lane.launch(replace(kernels.fill, blocks=_ALONE_BLOCKS), *fill_arguments(jobs))


def write_tables(
    lane: Lane,
    launches: LaunchTable,
    scratch: Scratch,
    manifest: Manifest,
    card: Card,
    arena: int,
    pinned: Mapping[Key, NDArray[np.uint64]],
) -> dict[int, CardLayer]:
    model, settings, layers = manifest.model, manifest.settings, {}
    slot_bytes = {layer.index: layer.slot_bytes for layer in model.layers}
    caches = Caches.of(manifest, [(card.gpu, held.layer) for held in card.layers])
    tables = np.zeros(caches.prior.shape, EXPERT)
    tables["slow"], tables["prior"] = caches.slow, caches.prior
    tables["turn"] = np.where(caches.at_home, NO_TURN, ELSEWHERE)
    for position, (held, table) in enumerate(zip(card.layers, tables, strict=True)):
        table["slot"][list(held.residents)] = _first_slots(held, arena, slot_bytes[held.layer])
        for expert in (*held.residents, *held.on_host):
            table["matrices"][expert] = pinned.get((held.layer, expert), 0)
        fetchable = sum((held.layer, expert) in pinned for expert in held.on_host)
        layers[held.layer] = CardLayer(
            launches.of_layer(held.layer),
            first_slot=arena + held.offset,
            table=scratch.experts + position * table.nbytes,
            credit=scratch.counters + 4 + 4 * position,
            residents=len(held.residents),
            on_host=len(held.on_host),
            evictable=sum((held.layer, expert) in pinned for expert in held.residents),
            fetchable=fetchable,
            uses_cpu=fetchable < len(held.on_host) or (fetchable > 0 and settings.cpu_share > 0),
        )
    lane.upload(scratch.experts, tables.view(np.uint8))
    lane.upload(scratch.counters, np.zeros(1 + len(layers), np.int32))
    return layers


def read_tables(lane: Lane, first: int, layers: int, experts: int) -> NDArray[np.void]:
    """[layers, experts], from the table at `first` on."""
    return lane.download(View.packed(first, (layers, experts * EXPERT.itemsize), "uint8", None, None)).view(
        EXPERT
    )


def _first_slots(held: LayerSlots, arena: int, slot_bytes: int) -> range:
    return range(arena + held.offset, arena + held.offset + len(held.residents) * slot_bytes, slot_bytes)
