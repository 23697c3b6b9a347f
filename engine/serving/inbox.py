"""The way of pieces from the model's thread to the event loop.

The two share the interpreter's lock, so waking the loop for every token would slow a fast model. After each
write the loop rests for a moment, and then takes all that has come. A slow model's tokens leave at once.
"""

import asyncio
from collections import deque
from contextlib import suppress

from strata_compile.engine.generator import Piece
from strata_compile.engine.serving.errors import ApiError

_REST_SECONDS = 0.04


class Inbox:
    """Of the choices of one request."""

    def __init__(self) -> None:
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Event()
        self._results = deque[tuple[int, Piece | ApiError]]()
        self._is_awaited = False

    def put(self, choice: int, result: Piece | ApiError) -> None:
        """It never waits, so a slow reader does not hold the model."""
        self._results.append((choice, result))
        if self._is_awaited or isinstance(result, ApiError) or result.ending:
            self._is_awaited = False
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._news.set)

    async def rest(self) -> None:
        """An ending or an error cuts it short."""
        timer = self._loop.call_later(_REST_SECONDS, self._news.set)
        await self._news.wait()
        timer.cancel()

    async def take(self) -> dict[int, list[Piece]]:
        """At least one piece, by choice. An error is raised once all that came before it has been taken."""
        while True:
            self._news.clear()
            self._is_awaited = True  # before looking, or a piece could come in between and wake nobody
            if self._results:
                break
            await self._news.wait()
        self._is_awaited = False
        taken = dict[int, list[Piece]]()
        for _ in range(len(self._results)):
            choice, result = self._results[0]
            if isinstance(result, ApiError):
                if taken:
                    break
                raise result
            taken.setdefault(choice, []).append(result)
            self._results.popleft()
        return taken
