"""Card memory, as a buffer or a slot, and copies to and from it."""

import weakref
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from strata_compile.runtime.cuda.driver import Context, call
from strata_compile.runtime.view import View, storage_dtype


def upload(address: int, array: NDArray[Any], stream: int) -> None:
    """The array is pageable, so the driver has taken its bytes by the time this returns."""
    if array.size:
        packed = np.ascontiguousarray(array)
        call(cu.cuMemcpyHtoDAsync, address, packed.ctypes.data, packed.nbytes, stream)


def download(view: View, stream: int) -> NDArray[Any]:
    array = np.empty(view.shape, storage_dtype(view.dtype))
    if array.size:
        call(cu.cuMemcpyDtoHAsync, array.ctypes.data, view.address, array.nbytes, stream)
        call(cu.cuStreamSynchronize, stream)
    return array


class CardMemory:
    def __init__(self, context: Context, view: View) -> None:
        self._context = context
        self.view = view

    @classmethod
    def allocate(cls, ordinal: int, shape: tuple[int, ...], dtype: str) -> "CardMemory":
        """It holds the context for itself, since a result may outlive the experts that made it."""
        context, owner = Context(ordinal), _Owner()
        weakref.finalize(owner, context.close).atexit = False
        with context:
            address = context.allocate(int(np.prod(shape)) * storage_dtype(dtype).itemsize)
        return cls(context, View.packed(address, shape, dtype, ordinal, owner))

    def write(self, stored: NDArray[Any]) -> None:
        with self._context:
            call(cu.cuCtxSynchronize)
            upload(self.view.address, stored, 0)
            call(cu.cuStreamSynchronize, 0)

    def read(self) -> NDArray[Any]:
        with self._context:
            call(cu.cuCtxSynchronize)
            return download(self.view, 0)


class _Owner:
    """Lives as long as any view of the memory, exported ones included."""
