"""The header of one safetensors file: its table of tensors."""

from typing import Any

from strata_compile.formats.errors import InputError
from strata_compile.formats.models.folder import Folder
from strata_compile.formats.models.head import Head
from strata_compile.formats.models.tensor import Tensor

_LENGTH_BYTES = 8


def read_safetensors_header(folder: Folder, name: str) -> list[Tensor]:
    head = Head(folder, name)
    head.read_to(_LENGTH_BYTES + 1)
    if head.data[_LENGTH_BYTES] != ord("{"):
        raise InputError(
            f"{head.source}: this is not a safetensors file: it starts with {head.data[:12]!r}.\n"
            "Download or copy it again."
        )
    data_start = _LENGTH_BYTES + int.from_bytes(head.data[:_LENGTH_BYTES], "little")
    table = head.json_object(_LENGTH_BYTES, data_start)
    table.pop("__metadata__", None)

    tensors = [_tensor(head, name, data_start, key, entry) for key, entry in table.items()]
    end = max((tensor.offset + tensor.size_bytes for tensor in tensors), default=0)
    if end > head.size:
        raise head.cut_short(end)
    return tensors


def _tensor(head: Head, file: str, data_start: int, name: str, entry: Any) -> Tensor:
    try:
        dtype, shape, (start, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        is_shape = all(type(size) is int and size >= 0 for size in shape)
        if is_shape and type(dtype) is str and type(start) is type(end) is int and 0 <= start <= end:
            return Tensor(name, dtype, shape, file, data_start + start, end - start)
    except (KeyError, TypeError, ValueError):
        pass
    raise head.damaged(f"the entry of tensor {name[:60]!r} is malformed")
