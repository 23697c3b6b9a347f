"""What a loaded artifact's public objects share: the back end, a lock, and the capture under way."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from strata_compile.formats.errors import InputError, StrataError
from strata_compile.runtime import dlpack
from strata_compile.runtime.backend import Backend, Call, Stage, Transfer
from strata_compile.runtime.checks import stream_handle
from strata_compile.runtime.view import View


class Graph:
    """The calls that `Experts.capture` recorded. It keeps their tensors alive."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._start: Callable[[int | None], None] | None = None

    def replay(self, stream: Any = None) -> None:
        """Starts the calls on what their tensors hold now, and does not wait for them."""
        with self._session.open():
            if self._start is None:
                raise StrataError("The graph cannot be replayed: its capture has not ended, or it failed.")
            self._start(stream_handle(stream))


class Session:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._recorded: list[Call | Transfer] | None = None
        self._lock = threading.RLock()
        self._release = weakref.finalize(self, backend.close)

    @property
    def recording(self) -> bool:
        return self._recorded is not None

    @contextmanager
    def open(self) -> Iterator[Backend]:
        """The back end, for this thread alone."""
        with self._lock:
            if not self._release.alive:
                raise StrataError("The experts are closed. Load the artifact again.")
            yield self.backend

    def close(self) -> None:
        with self._lock:
            self._release()

    def view(self, name: str, tensor: Any, stage: Stage, stream: int | None) -> View:
        """Unless the caller names a stream, the stage's own is made to wait for the tensor's producer."""
        if self.recording and stream is not None:
            raise InputError("Inside `capture`, calls take no stream.")
        ordered = not self.recording and stream is None and stage.device is not None
        with stage.current():  # torch exports only from the current device
            return dlpack.import_view(name, tensor, stage.stream if ordered else dlpack.NO_ORDERING)

    def record(self, step: Call | Transfer) -> bool:
        """Whether the step went into a graph, and so is not to be run now."""
        if self._recorded is not None:
            self._recorded.append(step)
        return self.recording

    @contextmanager
    def capture(self) -> Iterator[Graph]:
        with self.open():
            if self.recording:
                raise InputError("`capture` is already under way, and cannot be nested.")
            graph = Graph(self)
            self._recorded = []
            try:
                yield graph
                with self.open() as backend:
                    graph._start = backend.capture(self._recorded)
            finally:
                self._recorded = None
