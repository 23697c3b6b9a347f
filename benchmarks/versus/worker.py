"""An object in a process of its own, so that its memory can be told apart and a crash loses one row."""

import multiprocessing
import os
import traceback
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any

_DEADLINE_S = 600  # compiling Flash-Next's dense part takes minutes


class WorkerError(Exception):
    pass


class Worker:
    def __init__(self, factory: str, environment: Mapping[str, str] | None = None) -> None:
        """`factory` is as "module:Class". Only the new process imports it, and starts doing so at once."""
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, factory, environment or {}), daemon=True)
        self._process.start()
        theirs.close()

    def begin(self, method: str, *arguments: Any) -> None:
        with suppress(BrokenPipeError):  # `result` tells
            self._pipe.send((method, arguments))

    def result(self) -> Any:
        if not self._pipe.poll(_DEADLINE_S):
            self.close()
            raise WorkerError(f"no answer within {_DEADLINE_S} s")
        try:
            failure, value = self._pipe.recv()
        except (EOFError, ConnectionResetError):
            self._process.join()
            raise WorkerError(f"its process ended with status {self._process.exitcode}") from None
        if failure:
            raise WorkerError(failure)
        return value

    def call(self, method: str, *arguments: Any) -> Any:
        self.begin(method, *arguments)
        return self.result()

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(pipe: Connection, factory: str, environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    served = resolve_name(factory)()
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send((None, getattr(served, method)(*arguments)))
        except Exception as error:
            traceback.print_exc()
            pipe.send((" ".join(f"{type(error).__name__}: {error}".split())[:300], None))
