"""One card's memory for blocks, and the tables by which its kernels find them."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from strata_compile.formats.graph.caches import FULL, BlockLayout, table_bytes, table_name
from strata_compile.formats.graph.operators import ModelGraph
from strata_compile.formats.plans import reserves
from strata_compile.runtime.backend import stage_cards
from strata_compile.runtime.cuda.backend import CudaBackend
from strata_compile.runtime.cuda.device.driver import OutOfMemoryError, call
from strata_compile.runtime.cuda.flow import Flow
from strata_compile.runtime.cuda.transfers.ring import Ring
from strata_compile.runtime.model.copying import Move
from strata_compile.runtime.model.store import Bounds


class CardStore:
    def __init__(
        self, backend: CudaBackend, stage: int, graph: ModelGraph, bounds: Bounds, ring: Ring, flow: Flow
    ) -> None:
        """All that it allocates belongs to the card's context."""
        card = stage_cards(backend.manifest)[stage]
        self._backend, self._stage, self._ring, self._flow = backend, stage, ring, flow
        self._stream, self._margin_bytes = (
            backend.runners[card.gpu].stream,
            card.reserves.get(reserves.MARGIN, 0),
        )
        self.layers, self.bounds = range(card.first_layer, card.end_layer), bounds
        self.layout = layout = BlockLayout.of(graph, self.layers)

        # What a program's arguments stand for.
        self.arguments = {("cache", out): offset for out, offset in layout.offsets.items()}
        self.arguments["scores", 0] = layout.kept_bytes.get(FULL, 0)
        tables = {kind: table_bytes(kind, bounds.longest) for kind in layout.sizes}
        address = self._stream.context.allocate(sum(tables.values()) + layout.reserve_bytes(bounds.reserved))
        for kind, size in tables.items():
            self.arguments[table_name(kind)], address = address, address + size
        self.reserve = address

        unplanned_bytes = sum(size - table_bytes(kind, bounds.reserved) for kind, size in tables.items())
        self._unused_bytes = bounds.arena_room_bytes[card.gpu] - card.arena_bytes - unplanned_bytes
        self._slabs: set[int] = self._stream.context.own(set(), _free_all)

    def most_allocated_bytes(self) -> int:
        return max(min(self._unused_bytes, self._stream.context.free_bytes() - self._margin_bytes), 0)

    def allocate(self, size_bytes: int) -> int | None:
        if size_bytes > self._stream.context.free_bytes() - self._margin_bytes:
            return None
        try:
            with self._stream.context:
                address = int(call(cu.cuMemAlloc, size_bytes))
        except OutOfMemoryError:
            return None
        self._slabs.add(address)
        return address

    def free(self, address: int) -> None:
        self._flow.clear_the_way()
        self._stream.wait()
        self._slabs.remove(address)
        with self._stream.context:
            call(cu.cuMemFree, address)

    def most_ceded_bytes(self) -> int:
        return self._backend.most_ceded_bytes(self._stage)

    def prepare_to_cede(self, size_bytes: int) -> None:
        self._backend.prepare_to_cede(self._stage, size_bytes)

    def cede(self, size_bytes: int) -> int:
        self._flow.clear_the_way()
        self._stream.wait()
        return self._backend.cede(self._stage, size_bytes)

    def copy(self, target: int, source: int, size_bytes: int) -> None:
        self._flow.clear_the_way()
        self._stream.do(cu.cuMemcpyDtoDAsync, target, source, size_bytes)

    def read(self, moves: Sequence[Move]) -> None:
        if moves:
            self._flow.clear_the_way()
            self._ring.download(self._stream, moves)

    def write(self, moves: Sequence[Move]) -> None:
        if moves:
            self._flow.clear_the_way()
            self._ring.upload(self._stream, moves)

    def write_table(self, kind: int, first_place: int, addresses: NDArray[np.int64]) -> None:
        target = self.arguments[table_name(kind)] + first_place * addresses[0].nbytes
        self._flow.behind_chunks(self._stage, partial(self._stream.upload, target, addresses))


def _free_all(slabs: set[int]) -> None:
    for address in slabs:
        cu.cuMemFree(address)
