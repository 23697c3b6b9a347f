"""The kernels' arguments, laid out as in templates/call.cuh."""

import ctypes
from ctypes import c_int32, c_uint64

from strata_compile.runtime.view import View, storage_dtype

NO_SLOT = 2**64 - 1
_DTYPES = ("float32", "float16", "bfloat16", "int32", "int64")


class Tensor(ctypes.Structure):
    _fields_ = (("data", c_uint64), ("row_stride", c_int32), ("dtype", c_int32))

    @classmethod
    def of(cls, view: View) -> "Tensor":
        return cls(
            view.address, view.strides[0] // storage_dtype(view.dtype).itemsize, _DTYPES.index(view.dtype)
        )


class Slots(ctypes.Structure):
    _fields_ = (("numbers", Tensor), ("first", c_uint64), ("step", c_uint64), ("count", c_uint64))


_ADDRESSES = ("inner", "rows", "status", "homes", "far_x", "far_rows", "is_far", "jobs", "first_spare")


class CallArguments(ctypes.Structure):
    _fields_ = (
        *((name, Tensor) for name in ("x", "ids", "weights", "y")),
        ("slots", Slots),
        *((name, c_uint64) for name in (*_ADDRESSES, "spare_bytes")),
        *((name, c_int32) for name in ("spares", "round", "tokens", "layer")),
    )


Messages = c_uint64 * 7
