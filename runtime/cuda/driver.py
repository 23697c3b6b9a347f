"""The CUDA driver: one handler for every status, and a context that owns what is made in it."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

from cuda.bindings import driver as cu

from strata_compile.formats.errors import StrataError

_REGISTER_DEVICEMAP = 2


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """What a driver function gives: nothing, a value, or a tuple of them."""
    status, *values = function(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        raise StrataError(f"CUDA's {function.__name__} failed with {status.name}.")
    return values[0] if len(values) == 1 else tuple(values)


class Context:
    """A card's primary context, which torch uses too. `with` makes it current, and restores the one before.

    Its other methods are for use inside such a block, and what they make is freed by `close`.
    """

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._device = call(cu.cuDeviceGet, ordinal)
        self._handle = call(cu.cuDevicePrimaryCtxRetain, self._device)
        self._owned = ExitStack()

    def __enter__(self) -> Self:
        call(cu.cuCtxPushCurrent, self._handle)
        return self

    def __exit__(self, *_exception: object) -> None:
        cu.cuCtxPopCurrent()

    def close(self) -> None:
        """Statuses are ignored: after a fault every call repeats it, and the rest must still be let go."""
        with self:
            cu.cuCtxSynchronize()
            self._owned.close()
        cu.cuDevicePrimaryCtxRelease(self._device)

    def own(self, handle: Any, destroy: Callable[[Any], object]) -> Any:
        self._owned.callback(destroy, handle)
        return handle

    def allocate(self, size_bytes: int) -> int:
        return int(self.own(call(cu.cuMemAlloc, max(size_bytes, 1)), cu.cuMemFree))

    def pin(self, memory: Any) -> int:
        """Pins a writable, page-aligned buffer, and gives the address at which kernels reach it."""
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        call(cu.cuMemHostRegister, address, len(memory), _REGISTER_DEVICEMAP)
        self.own(memory, lambda _kept_alive: cu.cuMemHostUnregister(address))
        return int(call(cu.cuMemHostGetDevicePointer, address, 0))

    def stream(self) -> int:
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        return int(self.own(call(cu.cuStreamCreate, flags), cu.cuStreamDestroy))

    def graph(self, stream: int, launch: Callable[[], None]) -> Any:
        """What `launch` puts on the stream, as a graph that is ready to replay."""
        call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            launch()
        finally:
            graph = call(cu.cuStreamEndCapture, stream)
            self.own(graph, cu.cuGraphDestroy)
        return self.own(call(cu.cuGraphInstantiate, graph, 0), cu.cuGraphExecDestroy)
