"""Card memory, as a buffer or a slot."""

import math
import weakref
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from strata_compile.runtime.cuda.cards import VisibleCard
from strata_compile.runtime.cuda.context import Context
from strata_compile.runtime.cuda.lane import Lane
from strata_compile.runtime.view import View, storage_dtype


class CardMemory:
    def __init__(self, context: Context, view: View, wait_for_cards: Callable[[], None]) -> None:
        """A graph may span cards, and counts as work only in the context that launched it."""
        self._lane, self._wait_for_cards = Lane(context, 0, None, {}), wait_for_cards
        self.view = view

    def settle(self) -> None:
        self._wait_for_cards()

    def write(self, stored: NDArray[Any]) -> None:
        self.settle()
        self._lane.upload(self.view.address, stored)
        self._lane.wait()

    def read(self) -> NDArray[Any]:
        self.settle()
        return self._lane.download(self.view)


class Allocator:
    """Makes buffers that live as long as any view of them, which may be longer than the experts do.

    Freeing waits for the card, which would ruin a capture that happened to be under way when a buffer was
    dropped. So while the experts are open, dropped buffers are freed by the next allocation.
    """

    def __init__(self, wait_for_cards: Callable[[], None]) -> None:
        self._dropped: list[Context] = []
        self._wait_for_cards: Callable[[], None] | None = wait_for_cards  # None once closed

    def allocate(self, card: VisibleCard, shape: tuple[int, ...], dtype: str) -> CardMemory:
        if self._dropped and self._wait_for_cards:
            self._wait_for_cards()
        self._free_dropped()
        context, owner = Context(card), _Owner()
        weakref.finalize(owner, self._drop, context).atexit = False
        address = context.allocate(math.prod(shape) * storage_dtype(dtype).itemsize)
        return CardMemory(
            context,
            View.packed(address, shape, dtype, card.ordinal, owner),
            lambda: (self._wait_for_cards or context.synchronize)(),
        )

    def close(self) -> None:
        self._wait_for_cards = None
        self._free_dropped()

    def _drop(self, context: Context) -> None:
        self._dropped.append(context)
        if self._wait_for_cards is None:
            self._free_dropped()

    def _free_dropped(self) -> None:
        while self._dropped:
            self._dropped.pop().close()


class _Owner:
    pass
