"""DLPack in and out, without a copy and without importing any framework."""

import ctypes
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from strata_compile.formats.errors import InputError
from strata_compile.runtime.tensors.view import View

NO_ORDERING = -1  # as a stream: the consumer orders the work itself

_CPU, _CUDA, _CUDA_HOST = 1, 2, 3
_BFLOAT = 4


def import_view(name: str, source: Any, stream: int) -> View:
    """A view of an argument. Its producer makes `stream` wait for the work that writes it."""
    if isinstance(source, View):
        return source
    if isinstance(source, np.ndarray):
        return View.of_array(source)
    if not (hasattr(source, "__dlpack__") and hasattr(source, "__dlpack_device__")):
        raise InputError(f"{name} must be a NumPy array or a DLPack tensor, not {type(source).__name__}.")
    from cuda.core.utils import StridedMemoryView  # late, as it takes 0.1 s and no command needs it

    try:
        device_type, device_id = source.__dlpack_device__()
        if device_type not in (_CPU, _CUDA, _CUDA_HOST):
            raise BufferError(f"its device type is {int(device_type)}, which is neither CUDA nor host.")
        if getattr(source, "requires_grad", False):  # cuda.core goes round torch's own refusal
            raise BufferError("it needs gradients, which are not computed. Pass its detach().")
        device = device_id if device_type == _CUDA else None
        shared = StridedMemoryView.from_dlpack(source, NO_ORDERING if device is None else stream)
        dtype = shared.dtype
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be shared through DLPack: {error}") from error
    view = View.packed(shared.ptr, shared.shape, dtype.name, device, shared)
    strides = tuple(step * dtype.itemsize for step in shared.strides) if shared.strides else view.strides
    return replace(view, strides=strides, writable=not shared.readonly)


class _Labels(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_of(view: View) -> tuple[int, int]:
    return (_CPU, 0) if view.device is None else (_CUDA, view.device)


def export_capsule(view: View) -> object:
    """NumPy builds the capsule and sees to its lifetime, never touching the data; then it is relabelled."""
    capsule = np.asarray(view).__dlpack__()
    tensor = _Labels.from_address(_capsule_pointer(capsule, b"dltensor"))
    tensor.device_type, tensor.device_id = device_of(view)
    if view.dtype == "bfloat16":
        tensor.type_code = _BFLOAT
    return capsule


def like(example: object, result: object) -> Any:
    """`result` as a tensor of the framework that `example` comes from, if that has a `from_dlpack`."""
    if hasattr(example, "__array_namespace__"):
        return example.__array_namespace__().from_dlpack(result)
    for kind in type(example).__mro__:
        if convert := getattr(sys.modules.get(kind.__module__.partition(".")[0]), "from_dlpack", None):
            return convert(result)
    return result
