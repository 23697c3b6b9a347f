"""Times every transport between two cards, and a card's link to the host, each after a byte check."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from ctypes import c_uint64
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from cuda.bindings import driver as cu

from strata_compile.formats.errors import StrataError
from strata_compile.formats.kernels.launch import LaunchTable
from strata_compile.runtime.cuda.device.cards import VisibleCard
from strata_compile.runtime.cuda.device.context import Context
from strata_compile.runtime.cuda.device.stream import Stream
from strata_compile.runtime.cuda.record import pinned_array
from strata_compile.runtime.cuda.transfers.connect import (
    enable_peer_access,
    forced_peer_access,
    make_copy,
    wrong_bytes,
)
from strata_compile.runtime.cuda.transfers.link import WINDOW_BYTES, Copy, Link, Transport, peer_memcpy

WINDOW = 8 * 51_216  # Flash-Next's hand-off for 8 tokens of decoding,
CHUNK = 2048 * 40_960  # and for 2,048 of a prompt
BASELINE = "host, memcpy down and up"
_RUNS = 7
_HOST_BYTES = 32 << 20
_BEYOND_L3 = 8  # times as many


@dataclass(frozen=True)
class TransportTiming:
    transport: str
    size_bytes: int
    us: float | None  # None if its bytes arrived wrong
    in_graph: bool


@dataclass(frozen=True)
class PairTiming:
    timings: tuple[TransportTiming, ...]
    no_peer_access: str | None  # why not
    peer_memcpy_refused_in_capture: bool

    def us(self, transport: str, size_bytes: int) -> float | None:
        return next(
            (t.us for t in self.timings if (t.transport, t.size_bytes) == (transport, size_bytes)), None
        )


@dataclass(frozen=True)
class HostLinkTiming:
    up_bytes_per_s: int  # to the card
    down_bytes_per_s: int
    wrong_bytes: int


def time_host_link(stream: Stream, launches: LaunchTable) -> HostLinkTiming:
    """Random bytes go up and come back. Some of them go up by a kernel's loads, as misses do."""
    with stream.context.temporary() as context:
        sent = np.frombuffer(np.random.default_rng().bytes(_HOST_BYTES), np.uint8)
        pinned, on_card = pinned_array(context, sent.shape, sent.dtype), context.allocate(_HOST_BYTES)
        up = partial(stream.do, cu.cuMemcpyHtoDAsync, on_card, pinned.ctypes.data, _HOST_BYTES)
        down = partial(stream.do, cu.cuMemcpyDtoHAsync, pinned.ctypes.data, on_card, _HOST_BYTES)
        pinned[:] = sent
        up_s = np.median([_seconds(up, stream) for _ in range(_RUNS)])
        stream.launch(launches.peer_store, *map(c_uint64, (on_card, pinned.ctypes.data, _HOST_BYTES // 32)))
        stream.wait()
        pinned[:] = ~sent
        down_s = np.median([_seconds(down, stream) for _ in range(_RUNS)])
        wrong = int(np.count_nonzero(pinned != sent))
    return HostLinkTiming(int(_HOST_BYTES / up_s), int(_HOST_BYTES / down_s), wrong)


def beside_copies(card: VisibleCard, work: Callable[[], float]) -> tuple[float, float]:
    """The work's result, and the bytes a second of copies to the card that go on meanwhile."""
    with closing(Context(card)) as context, ThreadPoolExecutor(1) as thread:
        stream, copies = Stream(context, context.stream(), None, {}), 0
        target, source = context.allocate(_HOST_BYTES), context.allocate_host(_BEYOND_L3 * _HOST_BYTES)
        begun, working = time.perf_counter(), thread.submit(work)
        while not (copies and working.done()):
            stream.do(cu.cuMemcpyHtoDAsync, target, source + copies % _BEYOND_L3 * _HOST_BYTES, _HOST_BYTES)
            stream.wait()
            copies += 1
        return working.result(), copies * _HOST_BYTES / (time.perf_counter() - begun)


def time_pair(
    sender: Stream, receiver: Stream, launches: LaunchTable, sizes: tuple[int, ...] = (WINDOW, CHUNK)
) -> PairTiming:
    with ExitStack() as stack:
        sender, receiver = (
            replace(stream, context=stack.enter_context(stream.context.temporary()))
            for stream in (sender, receiver)
        )
        host, direct = (Link(sender, receiver, launches, direct=is_direct) for is_direct in (False, True))
        refusal = (
            "it is switched off" if forced_peer_access() is False else enable_peer_access(sender, receiver)
        )
        whole = make_copy(stack, host, max(sizes))
        transports = {BASELINE: (host, _down_then_up(sender.context.allocate_host(max(sizes))))}
        for link in (host,) if refusal else (host, direct):
            transports |= {name: (link, transport) for name, transport in link.transports.items()}
        timings = tuple(
            _time(name, link, transport, replace(whole, size_bytes=size))
            for size in sizes
            for name, (link, transport) in transports.items()
        )
        return PairTiming(timings, refusal, _refused_in_capture(whole))


def _down_then_up(bounce: int) -> Transport:
    def transport(copy: Copy) -> None:
        copy.sender.do(cu.cuMemcpyDtoHAsync, bounce, copy.source, copy.size_bytes)
        copy.receiver.follow(copy.sender)
        copy.receiver.do(cu.cuMemcpyHtoDAsync, copy.target, bounce, copy.size_bytes)

    return transport


def _time(name: str, link: Link, transport: Transport, copy: Copy) -> TransportTiming:
    """Copies go back to back: windows inside a graph, as in decoding, where the transport allows it."""
    window = copy.size_bytes <= WINDOW_BYTES
    in_graph, count = window and name != "peer memcpy", 50 if window else 2
    if wrong_bytes(link, copy, transport):
        return TransportTiming(name, copy.size_bytes, None, in_graph)

    def copies() -> None:
        for _ in range(count):
            link.copy(copy, transport)
        copy.sender.follow(copy.receiver)

    graph = copy.sender.capture(copies) if in_graph else None
    start = (lambda: copy.sender.do(cu.cuGraphLaunch, graph)) if in_graph else copies
    seconds = float(np.median([_seconds(start, copy.sender) for _ in range(_RUNS)]))
    return TransportTiming(name, copy.size_bytes, seconds * 1e6 / count, in_graph)


def _seconds(start: Callable[[], object], stream: Stream) -> float:
    begun = time.perf_counter()
    start()
    stream.wait()
    return time.perf_counter() - begun


def _refused_in_capture(copy: Copy) -> bool:
    """On a stream of its own, since the capture is lost."""
    stream = copy.sender.on(copy.sender.context.stream())
    try:
        stream.capture(lambda: peer_memcpy(replace(copy, sender=stream)))
    except StrataError as error:
        if "STREAM_CAPTURE" not in str(error):
            raise
        return True
    return False
