"""Two ways to put experts where the fill kernel can read them: pin the model file's mapping, or copy."""

import ctypes
import mmap
import warnings
from bisect import bisect_right, insort
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Protocol

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from strata_compile.formats.errors import StrataError
from strata_compile.formats.model import align
from strata_compile.formats.models.weights import Weights
from strata_compile.runtime.backend import Key
from strata_compile.runtime.cuda.device.context import Context
from strata_compile.runtime.cuda.device.driver import call
from strata_compile.runtime.host.interrupts import allow_interrupt

PIECE_BYTES = 256 << 20  # one huge registration may fail where many of these do not
_LEAST_PIECE_BYTES = 2 << 20
_PORTABLE_MAPPED, _READ_ONLY = 3, 8
_COPY_THREADS = 16  # one thread copies from the page cache at a tenth of the link's rate

_MOUNTS, _MAPPINGS = Path("/proc/self/mountinfo"), Path("/proc/self/maps")


@dataclass(frozen=True)
class Pinned:
    addresses: NDArray[np.uint64]  # [experts, 3], the same on every card
    release: Callable[[], None]


class PinError(StrataError):
    """Nothing of the request is left pinned."""

    def __init__(self, cause: Exception, reached_bytes: int) -> None:
        super().__init__(f"Host memory could not be pinned beyond {reached_bytes >> 20:,} MiB: {cause}")
        self.reached_bytes = reached_bytes


class Pins(Protocol):
    loan_bytes: int
    takes_ram: bool  # whether what it pins would otherwise count as available

    def keep(self, keys: Sequence[Key]) -> Pinned:
        """For as long as it is wanted."""

    def lend(self, keys: Sequence[Key]) -> Pinned:
        """For a moment: experts of one layer, in a batch of at most `loan_bytes`."""

    def end_loans(self) -> None:
        """Unpins what was set aside for lending, once all loans are back."""


def choose_pins(contexts: Sequence[Context], weights: Weights) -> Pins:
    """The file's mapping if the driver takes it, and otherwise copies."""
    context, attribute = contexts[0], cu.CUdevice_attribute
    if not weights.mapped:
        return CopiedPins(context, weights)
    needs = (
        attribute.CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED,
        attribute.CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
    )
    if not all(call(cu.cuDeviceGetAttribute, need, each.device) for need in needs for each in contexts):
        return copy_instead(context, weights, None)
    pins = FilePins(context, weights)
    try:
        pins.lend([(weights.model.layers[0].index, 0)]).release()
    except PinError as error:
        return copy_instead(context, weights, error)
    return pins


def copy_instead(context: Context, weights: Weights, refusal: PinError | None) -> Pins:
    why = (
        f"would not pin the file's mapping ({refusal.__cause__})"
        if refusal
        else "cannot pin a file's mapping"
    )
    warnings.warn(f"Experts are copied to be pinned, which is slower: the driver {why}.", stacklevel=2)
    return CopiedPins(context, weights)


class FilePins:
    """Registers the page cache itself. Neighbouring experts share pages, so pieces count their holders."""

    loan_bytes = PIECE_BYTES

    def __init__(self, context: Context, weights: Weights) -> None:
        self._context, self._weights = context, weights
        samples = (weights.matrices(layer.index, 0)[0] for layer in weights.model.layers)
        self.takes_ram = not on_tmpfs(sample.ctypes.data for sample in samples)
        self._starts: list[int] = []  # rising
        self._ends: dict[int, int] = {}
        self._holders: dict[int, int] = {}

    def keep(self, keys: Sequence[Key]) -> Pinned:
        experts = [self._weights.matrices(*key) for key in keys]
        views = [matrix for each in experts for matrix in each]
        addresses = np.array([view.ctypes.data for view in views], np.uint64)
        held: list[int] = []

        def release(_kept_mapped: object = views) -> None:
            while held:
                self._let_go(held.pop())

        try:
            for at, end in _page_runs(addresses.tolist(), [len(view) for view in views]):
                while at < end:
                    allow_interrupt()
                    held.append(self._hold(at, end))
                    at = self._ends[held[-1]]
        except StrataError as error:
            reached_bytes = sum(self._ends[start] - start for start in held)
            release()
            raise PinError(error, reached_bytes) from error
        except BaseException:
            release()
            raise
        return Pinned(_by_expert([[view.ctypes.data for view in each] for each in experts]), release)

    lend = keep

    def end_loans(self) -> None:
        """Nothing is set aside."""

    def _hold(self, at: int, end: int) -> int:
        """The start of the piece that holds the page at `at`. A new one goes no further than `end`."""
        after = bisect_right(self._starts, at)
        if after and self._ends[self._starts[after - 1]] > at:
            at = self._starts[after - 1]
        else:
            end = self._register(at, min(end, at + PIECE_BYTES, *self._starts[after : after + 1]))
            insort(self._starts, at)
            self._ends[at], self._holders[at] = end, 0
        self._holders[at] += 1
        return at

    def _register(self, at: int, end: int) -> int:
        """The end of what the driver took, which may be less."""
        try:
            with self._context:
                call(cu.cuMemHostRegister, at, end - at, _PORTABLE_MAPPED | _READ_ONLY)
        except StrataError:
            if end - at <= _LEAST_PIECE_BYTES:
                raise
            return self._register(at, align(at + (end - at) // 2, mmap.PAGESIZE))
        return end

    def _let_go(self, start: int) -> None:
        self._holders[start] -= 1
        if not self._holders[start]:
            del self._starts[bisect_right(self._starts, start) - 1], self._holders[start]
            with self._context:
                cu.cuMemHostUnregister(start)
            self._weights.forget(start, self._ends.pop(start) - start)


def _by_expert(addresses: Sequence[Sequence[int]]) -> NDArray[np.uint64]:
    """Gate, up and down. Where there is no gate, up stands in for it."""
    return np.array([[each[0], *each[-2:]] for each in addresses], np.uint64).reshape(-1, 3)


def _page_runs(starts: list[int], sizes: list[int]) -> list[list[int]]:
    """The whole pages that cover these spans, joined where they touch."""
    runs: list[list[int]] = []
    for start, size in sorted(zip(starts, sizes, strict=True)):
        first, end = start - start % mmap.PAGESIZE, align(start + size, mmap.PAGESIZE)
        if runs and first <= runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], end)
        else:
            runs.append([first, end])
    return runs


class CopiedPins:
    """Copies into pinned memory, and lets the file's pages go, so that an expert is still in RAM once."""

    loan_bytes, takes_ram = 64 << 20, True

    def __init__(self, context: Context, weights: Weights) -> None:
        self._context, self._weights = context, weights
        self._slot_bytes = {layer.index: layer.slot_bytes for layer in weights.model.layers}
        self._returned: list[int] = []
        self._buffers = ExitStack()

    def keep(self, keys: Sequence[Key]) -> Pinned:
        pieces: list[int] = []

        def release() -> None:
            with self._context:
                while pieces:
                    cu.cuMemFreeHost(pieces.pop())

        try:
            return Pinned(self._copy(keys, self._allocate(keys, pieces)), release)
        except BaseException:
            release()
            raise

    def lend(self, keys: Sequence[Key]) -> Pinned:
        """Pinning costs more than copying, so a buffer that comes back is lent again."""
        if not self._returned:
            size = max(self.loan_bytes, *self._slot_bytes.values())
            most = self._weights.model.experts * self._weights.model.largest_slot_bytes
            owner = self._buffers.enter_context(self._context.temporary())
            self._returned.append(owner.allocate_host(min(size, most)))
        buffer = self._returned.pop()
        targets = accumulate((self._slot_bytes[layer] for layer, _ in keys[:-1]), initial=buffer)
        return Pinned(self._copy(keys, list(targets)), lambda: self._returned.append(buffer))

    def end_loans(self) -> None:
        self._returned.clear()
        self._buffers.close()

    def _allocate(self, keys: Sequence[Key], pieces: list[int]) -> list[int]:
        """An address for each key, in new pieces that it adds to the list."""
        targets: list[int] = []
        reached_bytes = 0
        for batch in batches(keys, self._slot_bytes, PIECE_BYTES):
            allow_interrupt()
            sizes = [self._slot_bytes[layer] for layer, _ in batch]
            try:
                with self._context:
                    pieces.append(int(call(cu.cuMemHostAlloc, sum(sizes), _PORTABLE_MAPPED)))
            except StrataError as error:
                raise PinError(error, reached_bytes) from error
            targets += accumulate(sizes[:-1], initial=pieces[-1])
            reached_bytes += sum(sizes)
        return targets

    def _copy(self, keys: Sequence[Key], targets: Sequence[int]) -> NDArray[np.uint64]:
        def copy(key: Key, at: int) -> list[int]:
            addresses = []
            for matrix in self._weights.matrices(*key):
                ctypes.memmove(at, matrix.ctypes.data, len(matrix))
                self._weights.forget(matrix.ctypes.data, len(matrix))
                addresses.append(at)
                at += len(matrix)
            return addresses

        pool, copied = ThreadPoolExecutor(_COPY_THREADS), []
        try:
            for addresses in pool.map(copy, keys, targets):
                allow_interrupt()
                copied.append(addresses)
        finally:
            pool.shutdown(cancel_futures=True)  # it waits, so no thread writes to what is freed next
        return _by_expert(copied)


def batches(keys: Sequence[Key], slot_bytes: Mapping[int, int], most_bytes: int) -> Iterator[Sequence[Key]]:
    """Runs of keys whose slots fit `most_bytes` together, or that are one key long."""
    start, total = 0, 0
    for end, (layer, _) in enumerate(keys):
        total += slot_bytes[layer]
        if total > most_bytes and end > start:
            yield keys[start:end]
            start, total = end, slot_bytes[layer]
    if keys:
        yield keys[start:]


def on_tmpfs(addresses: Iterable[int]) -> bool:
    """Whether a mapped file lies on tmpfs. Its pages are then in RAM for good, so pinning them costs nothing.

    Whether all of them do. It goes by the mappings, since a model's path may hold links to anywhere.
    """
    try:
        mounts, mappings = (path.read_bytes().splitlines() for path in (_MOUNTS, _MAPPINGS))
    except OSError:  # not Linux
        return False
    devices = {_numbers(line.split()[2], b":", 10) for line in mounts if b" - tmpfs " in line}
    spans = [
        range(*_numbers(span, b"-", 16))
        for span, _rights, _offset, device, *_ in map(bytes.split, mappings)
        if _numbers(device, b":", 16) in devices
    ]
    return all(any(address in span for span in spans) for address in addresses)


def _numbers(text: bytes, separator: bytes, base: int) -> tuple[int, ...]:
    return tuple(int(part, base) for part in text.split(separator))
