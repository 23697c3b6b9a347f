"""An object in a process of its own, so that its memory can be told apart and a crash loses one row."""

import multiprocessing
import os
import traceback
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any

SET_UP_S, MEASURING_S = 180, 60  # the longest that a step of each kind may take


class WorkerError(Exception):
    pass


class Worker:
    def __init__(self, factory: str, environment: Mapping[str, str], deadline_s: float = MEASURING_S) -> None:
        """`factory` is as "module:Class", within this package. Only the new process imports it."""
        context = multiprocessing.get_context("spawn")
        self._deadline_s, self._pending, self._failure = deadline_s, 0, ""
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, factory, environment), daemon=True)
        self._process.start()
        theirs.close()

    def begin(self, method: str, *arguments: Any) -> None:
        """For a step that all later ones need: once it has failed, so does every `call`."""
        self._pending += 1
        self._send(method, arguments, needed=True)

    def finish(self, deadline_s: float = SET_UP_S) -> None:
        """Waits for what was begun."""
        while self._pending and not self._failure:
            self._pending -= 1
            try:
                self._result(deadline_s)
            except WorkerError as error:
                self._failure = str(error)
                self.close()

    def call(self, method: str, *arguments: Any) -> Any:
        self.finish()
        if self._failure:
            raise WorkerError(self._failure)
        self._send(method, arguments, needed=False)
        return self._result(self._deadline_s)

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _send(self, method: str, arguments: tuple[Any, ...], *, needed: bool) -> None:
        with suppress(ConnectionError):  # `_result` tells
            self._pipe.send((method, arguments, needed))

    def _result(self, deadline_s: float) -> Any:
        if not self._pipe.poll(deadline_s):
            self.close()
            raise WorkerError(f"no answer within {deadline_s} s")
        try:
            failure, value = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise WorkerError(f"its process ended with status {self._process.exitcode}") from None
        if failure:
            raise WorkerError(failure)
        return value


def _serve(pipe: Connection, factory: str, environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    served, broken = resolve_name(f"{__package__}.{factory}")(), False
    while True:
        method, arguments, needed = pipe.recv()
        try:
            pipe.send((None, None if broken else getattr(served, method)(*arguments)))
        except Exception as error:
            traceback.print_exc()
            pipe.send((" ".join(f"{type(error).__name__}: {error}".split())[:300], None))
            broken = needed
