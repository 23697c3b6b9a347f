"""A link: copies from one card's memory to another's, by peer access or through pinned host memory."""

from collections.abc import Callable
from ctypes import c_int32, c_uint64
from dataclasses import dataclass

import numpy as np
from cuda.bindings import driver as cu

from strata_compile.formats.launch import LaunchTable
from strata_compile.runtime.cuda.lane import Lane
from strata_compile.runtime.probe import this_system

WINDOW_BYTES = 1 << 20  # up to here a kernel starts sooner than a copy engine finishes
_PIECE_BYTES = 4 << 20  # on an H200, 84 MB takes 3% longer in pieces of half this
_PIECES = 4
_COUNTS_BYTES = 4096  # `Counts` in templates/peer_store.cuh


@dataclass(frozen=True)
class Copy:
    sender: Lane
    receiver: Lane
    source: int
    target: int
    size_bytes: int


Transport = Callable[[Copy], None]


class Link:
    """Every transport leaves the receiver's lane waiting for the bytes."""

    def __init__(self, sender: Lane, receiver: Lane, launches: LaunchTable, *, direct: bool) -> None:
        self.sender, self.receiver, self.direct = sender, receiver, direct
        self._launches, self._late = launches, c_int32()
        if direct:
            return
        self._bounce = sender.context.allocate_host(_PIECES * _PIECE_BYTES)
        self._drained = [receiver.context.event() for _ in range(_PIECES)]
        self._counts = sender.context.allocate_host(_COUNTS_BYTES)
        self._late = c_int32.from_address(self._counts)
        self._own_counts = [lane.context.allocate(_COUNTS_BYTES) for lane in (sender, receiver)]
        for lane, counts in zip((sender, receiver), self._own_counts, strict=True):
            lane.upload(counts, np.zeros(_COUNTS_BYTES, np.uint8))

    def take_lateness(self) -> bool:
        """Whether a receiving kernel has given up waiting since this was last asked."""
        late, self._late.value = self._late.value, 0
        return bool(late)

    @property
    def transports(self) -> dict[str, Transport]:
        """The one for windows and captures, then the one for chunks."""
        if self.direct:
            return {"peer store": self._store, "peer memcpy": self._peer_memcpy}
        return {"host, copy kernels": self._host_kernels, "host, pipelined": self._host_pieces}

    def copy(self, copy: Copy, transport: Transport | None = None) -> None:
        """Starts after all that is on either lane, so that it overwrites nothing that is still to be read."""
        if transport is None:
            for_windows, for_chunks = self.transports.values()
            small = copy.size_bytes <= WINDOW_BYTES
            transport = for_windows if small or (self.direct and copy.sender.is_capturing()) else for_chunks
        copy.receiver.follow(copy.sender)  # first, since this is what draws the receiver into a capture
        copy.sender.follow(copy.receiver)
        transport(copy)

    def _store(self, copy: Copy) -> None:
        self._copy_kernel(copy.sender, copy.target, copy.source, copy.size_bytes)
        copy.receiver.follow(copy.sender)

    def _peer_memcpy(self, copy: Copy) -> None:
        peer_memcpy(copy)
        copy.receiver.follow(copy.sender)

    def _host_kernels(self, copy: Copy) -> None:
        if copy.size_bytes > _PIECES * _PIECE_BYTES or not _run_at_once(copy.sender, copy.receiver):
            self._through_host(copy, self._copy_kernel, self._copy_kernel)
            return
        for lane, kernel, ends, own in (
            (copy.sender, self._launches.stream_out, (self._bounce, copy.source), self._own_counts[0]),
            (copy.receiver, self._launches.stream_in, (copy.target, self._bounce), self._own_counts[1]),
        ):
            lane.launch(kernel, *map(c_uint64, (*ends, copy.size_bytes, own, self._counts)))
        copy.receiver.follow(copy.sender)

    def _host_pieces(self, copy: Copy) -> None:
        self._through_host(
            copy,
            lambda lane, *what: lane.do(cu.cuMemcpyDtoHAsync, *what),
            lambda lane, *what: lane.do(cu.cuMemcpyHtoDAsync, *what),
        )

    def _through_host(self, copy: Copy, down: Callable[..., None], up: Callable[..., None]) -> None:
        """One piece goes up while the next comes down, through a ring that the receiver frees as it goes."""
        starts = range(0, copy.size_bytes, _PIECE_BYTES)
        for number, start in enumerate(starts):
            size = min(_PIECE_BYTES, copy.size_bytes - start)
            bounce, drained = self._bounce + number % _PIECES * _PIECE_BYTES, self._drained[number % _PIECES]
            if number >= _PIECES:
                copy.sender.await_event(drained)
            down(copy.sender, bounce, copy.source + start, size)
            copy.receiver.follow(copy.sender)
            up(copy.receiver, copy.target + start, bounce, size)
            if number + _PIECES < len(starts):
                copy.receiver.do(cu.cuEventRecord, drained)

    def _copy_kernel(self, lane: Lane, target: int, source: int, size_bytes: int) -> None:
        lane.launch(self._launches.peer_store, c_uint64(target), c_uint64(source), c_uint64(size_bytes))


def peer_memcpy(copy: Copy) -> None:
    to, source = copy.receiver.context.address_space, copy.sender.context.address_space
    copy.sender.do(cu.cuMemcpyPeerAsync, copy.target, to, copy.source, source, copy.size_bytes)


def _run_at_once(sender: Lane, receiver: Lane) -> bool:
    """Whether a kernel may wait for one on the other lane. Contexts on one card take turns, and Windows may
    hold a launch back."""
    ours, theirs = sender.context, receiver.context
    in_turns = ours.card.ordinal == theirs.card.ordinal and int(ours.address_space) != int(
        theirs.address_space
    )
    return this_system() == "linux" and not in_turns
