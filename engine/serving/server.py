"""uvicorn, set up to stop at once and in order."""

import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from fastapi import FastAPI

from strata_compile.engine.serving.worker import Worker

_GRACE_SECONDS = 2  # for a client that neither finishes its body nor reads


class Server(uvicorn.Server):
    """`run([listener])` returns after Ctrl-C or SIGTERM, or once `should_exit` is set."""

    def __init__(self, app: FastAPI, worker: Worker, announce: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)
        self._worker, self._announce = worker, announce

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._announce()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own raises the signal again, which would skip freeing the cards."""
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.stop()  # or uvicorn would wait for every answer in the queue
        await super().shutdown(sockets)
