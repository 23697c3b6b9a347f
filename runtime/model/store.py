"""What a back end gives for one stage's blocks. formats/graph/caches.py says what a block is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.graph.caches import BlockLayout
from strata_compile.formats.kernels.batch import MOST_SEQUENCES
from strata_compile.runtime.model.copying import Move


@dataclass(frozen=True)
class Bounds:
    reserved: int  # the reserve holds one sequence of so many tokens,
    longest: int  # and the tables have places for so many
    arena_room_bytes: Mapping[int, int]  # by gpu: what the planned card has beyond all its reserves
    sequences: int = MOST_SEQUENCES


class Store(Protocol):
    """Its copies and the stage's steps run in the order in which they were asked for."""

    layers: range
    layout: BlockLayout
    bounds: Bounds
    reserve: int  # its address

    def most_allocated_bytes(self) -> int:
        """What `allocate` could give in all, as things stand."""

    def allocate(self, size_bytes: int) -> int | None:
        """An address, unless there is too little memory by now."""

    def free(self, address: int) -> None:
        """After the copies that are under way."""

    def most_ceded_bytes(self) -> int: ...

    def prepare_to_cede(self, size_bytes: int) -> None:
        """Makes sure that `cede` will reach so far, or raises NoRoomError."""

    def cede(self, size_bytes: int) -> int:
        """From now on so many bytes below the address that it gives are for blocks. Or NoRoomError."""

    def copy(self, target: int, source: int, size_bytes: int) -> None: ...

    def read(self, moves: Sequence[Move]) -> None:
        """From blocks to ordinary host memory. It has finished on return."""

    def write(self, moves: Sequence[Move]) -> None:
        """The other way."""

    def write_table(self, kind: int, first_place: int, addresses: NDArray[np.int64]) -> None:
        """Some places of a table, for all sequences."""
