"""Large copies within host memory. One thread would be slower than PCIe, above all into untouched pages."""

import ctypes
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

Move = tuple[int, int, int]  # target, source and bytes

_MOST_THREADS = 8
_LEAST_SHARE_BYTES = 1 << 20  # less is copied sooner than a thread wakes


class Copier:
    """Its threads start when they are first needed."""

    def __init__(self) -> None:
        self._count = min(_MOST_THREADS, os.cpu_count() or 1)
        self._threads = ThreadPoolExecutor(self._count, "strata-copies")

    def start(self, moves: Sequence[Move], tasks: list[Future[None]]) -> None:
        """Adds to `tasks`. Their memory must stay until they have finished, even after an error."""
        total_bytes = sum(size for _, _, size in moves)
        if total_bytes <= _LEAST_SHARE_BYTES:
            _move(moves)
            return
        for share in in_shares(moves, max(-(-total_bytes // self._count), _LEAST_SHARE_BYTES)):
            tasks.append(self._threads.submit(_move, share))

    def copy(self, moves: Sequence[Move]) -> None:
        tasks: list[Future[None]] = []
        try:
            self.start(moves, tasks)
        finally:
            wait(tasks)

    def close(self) -> None:
        self._threads.shutdown(wait=False)


def in_shares(moves: Iterable[Move], share_bytes: int) -> Iterator[list[Move]]:
    """Cut so that each share but the last has just so many bytes."""
    share, room = list[Move](), share_bytes
    for target, source, size in moves:
        done = 0
        while count := min(size - done, room):
            share.append((target + done, source + done, count))
            done, room = done + count, room - count
            if not room:
                yield share
                share, room = [], share_bytes
    if share:
        yield share


def _move(moves: Sequence[Move]) -> None:
    for move in moves:
        ctypes.memmove(*move)
