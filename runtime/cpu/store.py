"""The blocks of all layers, in ordinary memory. The system supplies it only as steps reach it."""

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.caches import BlockLayout, table_places
from strata_compile.formats.graph.operators import ModelGraph
from strata_compile.formats.kernels.batch import MOST_SEQUENCES
from strata_compile.formats.units import format_size
from strata_compile.runtime.cpu.memory import HostBuffer
from strata_compile.runtime.host.system import available_ram_bytes
from strata_compile.runtime.model.copying import Copier, Move
from strata_compile.runtime.model.store import Bounds
from strata_compile.runtime.residency import NoRoomError


class HostStore:
    def __init__(self, graph: ModelGraph, bounds: Bounds) -> None:
        self.layers, self.bounds = range(graph.layer_count), bounds
        self.layout = BlockLayout.of(graph, self.layers)
        self._memories: dict[int, HostBuffer] = {}  # by address
        size_bytes = self.layout.reserve_bytes(bounds.reserved)
        if (reserve := self._allocate(size_bytes)) is None:
            raise InputError(
                f"The system refuses {format_size(size_bytes)} for the KV cache. Ask for a shorter context."
            )
        self.reserve, self._copier = reserve, Copier()
        self.tables = {
            kind: np.zeros((table_places(kind, bounds.longest), MOST_SEQUENCES), np.int64)
            for kind in self.layout.sizes
        }

    def most_allocated_bytes(self) -> int:
        """Half is left for the page cache, which has the weights."""
        return max(available_ram_bytes() // 2 - self.layout.reserve_bytes(self.bounds.reserved), 0)

    def allocate(self, size_bytes: int) -> int | None:
        return self._allocate(size_bytes) if size_bytes <= available_ram_bytes() // 2 else None

    def free(self, address: int) -> None:
        del self._memories[address]

    def most_ceded_bytes(self) -> int:
        return 0

    def prepare_to_cede(self, size_bytes: int) -> None:
        raise NoRoomError("There is too little free RAM.")

    def cede(self, size_bytes: int) -> int:
        raise NoRoomError("There is too little free RAM.")

    def copy(self, target: int, source: int, size_bytes: int) -> None:
        ctypes.memmove(target, source, size_bytes)

    def read(self, moves: Sequence[Move]) -> None:
        self._copier.copy(moves)

    def write(self, moves: Sequence[Move]) -> None:
        self._copier.copy(moves)

    def write_table(self, kind: int, first_place: int, addresses: NDArray[np.int64]) -> None:
        self.tables[kind][first_place : first_place + len(addresses)] = addresses

    def close(self) -> None:
        self._copier.close()
        self._memories.clear()

    def _allocate(self, size_bytes: int) -> int | None:
        try:
            memory = HostBuffer.allocate((size_bytes,), "uint8")
        except MemoryError:
            return None
        self._memories[memory.view.address] = memory
        return memory.view.address
