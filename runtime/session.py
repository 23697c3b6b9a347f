"""What a loaded artifact's public objects share: the back end behind its gate, and the captures under way."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from strata_compile.formats.errors import InputError, StrataError
from strata_compile.formats.models.files.watch import Watch
from strata_compile.runtime.backend import Backend, Call, Stage, Transfer, stage_of_layers
from strata_compile.runtime.host.interrupts import allow_interrupt, uninterrupted
from strata_compile.runtime.host.process import Process
from strata_compile.runtime.tensors import dlpack
from strata_compile.runtime.tensors.checks import is_integer, stream_handle
from strata_compile.runtime.tensors.view import View

_PATIENCE_S = 0.05  # between looks at Ctrl-C, while another thread has its turn


class Gate:
    """Lets one thread at a time through to a back end, and none once it is closed."""

    def __init__(self, backend: Backend) -> None:
        """The back end is closed once, when the gate is closed and nobody is inside."""
        self._backend = backend
        self._process, self._lock = Process(), threading.RLock()
        self._closed, self._freed, self._depth = False, False, 0

    def require_open(self) -> None:
        self._process.require()
        if self._closed:
            raise StrataError("The experts are closed. Load the artifact again.")

    @contextmanager
    def turn(self) -> Iterator[Backend]:
        self.require_open()  # before the lock, which after a fork may be held by a thread that is gone
        with uninterrupted():
            self._enter()
            try:
                self.require_open()
                yield self._backend
            finally:
                self._leave()

    def close(self) -> None:
        """Waits for another thread's turn. Within this thread's own, as in a signal handler, it cannot."""
        if not self._process.forked:
            with uninterrupted():
                self._closed = True
                self._enter()
                self._leave()

    def _enter(self) -> None:
        while not self._lock.acquire(timeout=_PATIENCE_S):
            allow_interrupt()
        self._depth += 1

    def _leave(self) -> None:
        try:
            self._depth -= 1
            if self._closed and not self._depth and not self._freed:
                self._freed = True
                self._backend.close()
        finally:
            self._lock.release()


class Graph:
    """The calls that `Experts.capture` recorded. It keeps their tensors alive."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._start: Callable[[int | None], None] | None = None

    def replay(self, *, stream: Any = None) -> None:
        """Starts the calls on what their tensors hold now, and does not wait for them."""
        with self._session.open():
            if self._start is None:
                raise StrataError("The graph cannot be replayed: its capture has not ended, or it failed.")
            if self._session.recording:
                raise InputError("Inside `capture`, a graph cannot be replayed. Repeat its calls instead.")
            self._start(stream_handle(stream))
            self._session.watch.check()


class Session:
    """It stays within the runtime. Other packages use `LoadedExperts`."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.model = backend, backend.manifest.model
        self.watch = Watch()  # over the model's files. Whoever hands out a result calls its `check` first
        self._stage_of = stage_of_layers(backend.manifest)
        self._recorded: dict[int, list[Call | Transfer]] = {}  # by the thread that is capturing
        self._gate = Gate(backend)
        weakref.finalize(self, self._gate.close)

    def open(self) -> AbstractContextManager[Backend]:
        """The back end, for this thread alone. Ctrl-C waits meanwhile."""
        return self._gate.turn()

    def require_open(self) -> None:
        """For the owner of a framework's graph, whose replay would not notice."""
        self._gate.require_open()

    def close(self) -> None:
        self._gate.close()
        self.watch = Watch()

    def stage_of(self, layer: int) -> int:
        if not is_integer(layer) or not 0 <= layer < len(self._stage_of):
            raise InputError(f"There is no layer {layer!r}. The model's are 0 to {len(self._stage_of) - 1}.")
        return self._stage_of[layer]

    def view(self, name: str, tensor: Any, stage: Stage, stream: int | None) -> View:
        """Unless the caller names a stream, the stage's own is made to wait for the tensor's producer."""
        if self.recording and stream is not None:
            raise InputError("Inside `capture`, calls take no stream.")
        ordered = not self.recording and stream is None and stage.device is not None
        with stage.current():  # torch exports only from the current device
            return dlpack.import_view(name, tensor, stage.stream if ordered else dlpack.NO_ORDERING)

    @property
    def recording(self) -> bool:
        """Whether this thread is inside `capture`."""
        return threading.get_ident() in self._recorded

    def record(self, step: Call | Transfer) -> bool:
        """Whether the step went into a graph, and so is not to be run now."""
        if self.recording:
            self._recorded[threading.get_ident()].append(step)
        return self.recording

    @contextmanager
    def capture(self) -> Iterator[Graph]:
        """The caller's block holds no lock, so it may wait for other threads, whose calls run as ever."""
        self.require_open()
        if self.recording:
            raise InputError("`capture` is already under way, and cannot be nested.")
        graph, thread = Graph(self), threading.get_ident()
        steps: list[Call | Transfer] = []
        try:
            self._recorded[thread] = steps
            yield graph
            with self.open() as backend:
                del self._recorded[thread]  # here, since Ctrl-C could cut the clean-up below short
                graph._start = backend.capture(steps)
        except BaseException:
            self._recorded.pop(thread, None)
            raise
