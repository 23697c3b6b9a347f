"""A loaded artifact: the one interface to both back ends."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from strata_compile.formats.errors import InputError, StrataError
from strata_compile.formats.manifest import Manifest
from strata_compile.runtime import dlpack
from strata_compile.runtime.backend import Backend, Call
from strata_compile.runtime.buffer import Buffer
from strata_compile.runtime.checks import check_call, check_x, stream_handle
from strata_compile.runtime.cpu.memory import HostMemory
from strata_compile.runtime.view import FLOAT_DTYPES, ID_DTYPES, View


class Graph:
    """Calls of `forward` that `Experts.capture` recorded. It keeps their tensors alive."""

    def __init__(self, experts: "Experts") -> None:
        self._experts = experts
        self._start: Callable[[int], None] | None = None

    def replay(self, stream: Any = None) -> None:
        """Starts the calls on what their tensors hold now, and does not wait for them."""
        with self._experts._open() as backend:
            if self._start is None:
                raise StrataError(
                    "The graph cannot be replayed: its `with` block has not ended, or it failed."
                )
            self._start(backend.stream if stream is None else stream_handle(stream))


class Experts:
    """A model's routed experts, ready to run. `load` makes one.

    Its calls share one scratch space, so calls on different streams must not overlap in time.
    """

    def __init__(self, manifest: Manifest, backend: Backend) -> None:
        self._model = manifest.model
        self._layers = {layer.index: layer for layer in manifest.model.layers}
        self._backend = backend
        self._recorded: list[Call] | None = None
        self._lock = threading.RLock()
        self._release = weakref.finalize(self, backend.close)

    @property
    def backend(self) -> str:
        return self._backend.name

    @property
    def layers(self) -> tuple[int, ...]:
        """The layers that have experts, numbered as in the model file."""
        return tuple(self._layers)

    @property
    def hidden(self) -> int:
        return self._model.hidden

    @property
    def expert_count(self) -> int:
        """In each layer."""
        return self._model.experts

    @property
    def top_k(self) -> int:
        return self._model.top_k

    def forward(
        self, layer: int, x: Any, ids: Any, weights: Any, *, out: Any = None, stream: Any = None
    ) -> Any:
        """For each token, the sum over k of weights[k] times expert ids[k] applied to x.

        x is [tokens, hidden], ids and weights are [tokens, top_k], and the result is like x. Given both `out`
        and `stream` it only launches kernels there, so the caller can capture it, and must `check` later.
        Otherwise it has finished when it returns.
        """
        with self._open() as backend:
            recording = self._recorded is not None
            if recording and (out is None or stream is not None):
                raise InputError("Inside `capture`, forward needs out= and takes no stream=.")
            handle = backend.stream if stream is None else stream_handle(stream)
            own_stream = stream is None and not recording and backend.device is not None
            order = handle if own_stream else dlpack.NO_ORDERING
            call, result = self._call(layer, x, ids, weights, out, order)
            deferred = recording or (out is not None and stream is not None)
            if deferred and call.x.device != backend.device:
                raise InputError(
                    "To be captured or left on a stream, tensors must be on the card, not the host."
                )
            if self._recorded is not None:
                self._recorded.append(call)
                return out
            backend.run(call, handle)
            if not deferred:
                backend.wait(handle)
                self._raise_refusal()
            return dlpack.like(x, result) if isinstance(result, Buffer) and out is None else result

    @contextmanager
    def capture(self) -> Iterator[Graph]:
        """Inside the `with` block, `forward` runs nothing: its calls go into the graph."""
        with self._open() as backend:
            if self._recorded is not None:
                raise InputError("`capture` is already under way, and cannot be nested.")
            graph = Graph(self)
            self._recorded = []
            try:
                yield graph
                with self._open():
                    graph._start = backend.capture(self._recorded)
            finally:
                self._recorded = None

    def buffer(self, values: ArrayLike, dtype: str | None = None) -> Buffer:
        """A copy of `values` where the back end computes. `dtype` is a name, such as "bfloat16"."""
        array = np.asarray(values)
        dtype = dtype or array.dtype.name
        if dtype not in FLOAT_DTYPES + ID_DTYPES:
            raise InputError(f"A buffer holds {', '.join(FLOAT_DTYPES + ID_DTYPES)}, not {dtype}.")
        with self._open() as backend:
            buffer = Buffer(backend.allocate(array.shape, dtype))
        buffer.write(array)
        return buffer

    def check(self) -> None:
        """Waits for all work on the card, and raises what went wrong in it since the last check."""
        with self._open() as backend:
            backend.wait(None)
            self._raise_refusal()

    def close(self) -> None:
        """Waits for the work under way, and frees the arena, scratch, graphs and pinned memory."""
        with self._lock:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @contextmanager
    def _open(self) -> Iterator[Backend]:
        with self._lock:
            if not self._release.alive:
                raise StrataError("The experts are closed. Load the artifact again.")
            yield self._backend

    def _call(self, layer: int, x: Any, ids: Any, weights: Any, out: Any, order: int) -> tuple[Call, Any]:
        """The checked call, and the tensor that it writes."""
        if not isinstance(layer, int | np.integer) or layer not in self._layers:
            raise InputError(
                f"Layer {layer!r} has no experts. The model has {len(self._layers)} layers with experts, "
                f"numbered {self.layers[0]} to {self.layers[-1]}."
            )
        x_view = dlpack.import_view("x", x, order)
        check_x(self._model, self._backend, x_view)
        if out is None:
            out = np.empty(x.shape, x.dtype) if isinstance(x, np.ndarray) else self._result_like(x_view)
        others = {"ids": ids, "weights": weights, "out": out}
        views = (dlpack.import_view(name, tensor, order) for name, tensor in others.items())
        call = Call(self._layers[layer], x_view, *views)
        check_call(self._model, call)
        return call, out

    def _result_like(self, x: View) -> Buffer:
        allocate = HostMemory.allocate if x.device is None else self._backend.allocate
        return Buffer(allocate(x.shape, x.dtype))

    def _raise_refusal(self) -> None:
        if (layer := self._backend.take_refusal()) is not None:
            raise InputError(
                f"Layer {layer} was given an expert id outside 0 to {self._model.experts - 1}. "
                "That token's result is NaN."
            )
