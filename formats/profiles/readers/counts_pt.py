"""SGLang's recorded `logical_count`, from a `.pt` file, without torch and without running the file's code."""

import io
import math
import pickletools
import warnings
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.disk.gzipped import Data
from strata_compile.formats.errors import InputError
from strata_compile.formats.limits import MOST_PICKLE_BYTES, MOST_PT_BYTES, MOST_PT_RECORDS
from strata_compile.formats.profiles.counts import Counts, bad_counts, counts_of_steps
from strata_compile.formats.profiles.model_names import names_under_keys
from strata_compile.formats.profiles.shape import check_shape

_BFLOAT16 = "torch.BFloat16Storage"
_STORAGES = {
    "torch.ByteStorage": "u1",
    "torch.CharStorage": "i1",
    "torch.ShortStorage": "<i2",
    "torch.IntStorage": "<i4",
    "torch.LongStorage": "<i8",
    "torch.HalfStorage": "<f2",
    "torch.FloatStorage": "<f4",
    "torch.DoubleStorage": "<f8",
    _BFLOAT16: "<u2",
}
_RECORD_MAGIC = b"PK\1\2"
_STAT_MODE = "which SGLang's recorder writes in its stat mode"

_LITERALS = (pickletools.pyint, pickletools.pyinteger_or_bool, pickletools.pyunicode)


# A pickle is read as plain data. `pickle` itself will not do, even with every class replaced: a few bytes can
# make it allocate gigabytes for its memo, or hash a key for ever. Here nothing is imported or called.
@dataclass(frozen=True, eq=False, repr=False)
class PickledCall:
    function: object  # such as "collections.OrderedDict"
    arguments: object
    items: dict[str, object]  # those set on the result


def unpickle(data: bytes) -> object:
    """Whole numbers, text, tuples, dicts with keys of text, and calls; None stands for all else.

    A class or function is its dotted name, and a persistent id stands for itself. Damage is a ValueError.
    """
    stacks: list[list[Any]] = [[]]  # a mark starts another
    memo: dict[str, object] = {}
    try:
        for opcode, argument, _ in pickletools.genops(data):
            if opcode.name == "MARK":
                stacks.append([])
            elif opcode.name in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
                memo[str(len(memo) if argument is None else argument)] = stacks[-1][-1]
            elif opcode.name in ("GET", "BINGET", "LONG_BINGET"):
                stacks[-1].append(memo[str(argument)])
            elif opcode.name != "STOP":
                result = _result(opcode, argument, _pop_operands(opcode, stacks))
                stacks[-1] += [result] * len(opcode.stack_after)
        return stacks[-1][-1]
    except LookupError as error:
        raise ValueError("its pickle uses what it has not made") from error


def _pop_operands(opcode: pickletools.OpcodeInfo, stacks: list[list[Any]]) -> list[Any]:
    fixed, marked = len(opcode.stack_before), []
    if pickletools.markobject in opcode.stack_before:
        fixed, marked = opcode.stack_before.index(pickletools.markobject), stacks.pop()
    return [stacks[-1].pop() for _ in range(fixed)][::-1] + marked


def _result(opcode: pickletools.OpcodeInfo, argument: object, operands: list[Any]) -> object:
    match opcode.name, operands:
        case "GLOBAL", _:
            return str(argument).replace(" ", ".")
        case "STACK_GLOBAL", [str(module), str(name)] if len(module) + len(name) < 256:
            return f"{module}.{name}"
        case "EMPTY_TUPLE" | "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3", _:
            return tuple(operands)
        case "EMPTY_DICT" | "DICT", _:
            return _items(operands)
        case "SETITEM" | "SETITEMS", [dict(items) | PickledCall(items=items), *pairs]:
            items.update(_items(pairs))
            return operands[0]
        case "REDUCE", [function, arguments]:
            return PickledCall(function, arguments, {})
        case "BINPERSID" | "BUILD" | "DUP", [first, *_]:
            return first
    return argument if any(kind in _LITERALS for kind in opcode.stack_after) else None


def _items(pairs: list[Any]) -> dict[str, object]:
    return {key: value for key, value in zip(pairs[::2], pairs[1::2], strict=False) if isinstance(key, str)}


def parse_pt(data: Data, origin: Path) -> Counts:
    if len(data) > MOST_PT_BYTES:
        raise bad_counts(origin, f"it is larger than {MOST_PT_BYTES >> 20} MiB, the limit for a .pt file")
    try:
        with warnings.catch_warnings(action="ignore"), _archive(data, origin) as archive:
            folder, items = _saved(archive, origin)
            logical_count = _logical_count(archive, folder, items["logical_count"], origin)
    except InputError:
        raise
    except Exception as error:  # a damaged archive may raise nearly anything
        raise bad_counts(origin, f"the .pt file is damaged or cut short ({str(error)[:200]})") from error
    return replace(counts_of_steps(logical_count, origin), models=names_under_keys(items))


def _archive(data: Data, origin: Path) -> zipfile.ZipFile:
    position = -1
    for _ in range(MOST_PT_RECORDS + 1):  # zipfile makes an object of each, however many there are
        if (position := data.find(_RECORD_MAGIC, position + 1)) < 0:
            return zipfile.ZipFile(io.BytesIO(data) if isinstance(data, bytes) else cast(BinaryIO, data))
    raise bad_counts(origin, f"it has more than {MOST_PT_RECORDS:,} records, the limit for a .pt file")


def _saved(archive: zipfile.ZipFile, origin: Path) -> tuple[str, dict[Any, Any]]:
    """The folder within the archive, and the dict that was saved."""
    pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
    if not pickles:
        raise bad_counts(origin, "this zip archive is no .pt file; unpack it, and name the profile in it")
    saved = unpickle(_record(archive, pickles[0], MOST_PICKLE_BYTES, origin))
    items = saved.items if isinstance(saved, PickledCall) else saved
    if not isinstance(items, dict) or "logical_count" not in items:
        raise bad_counts(origin, f"it has no logical_count, {_STAT_MODE}")
    return pickles[0].removesuffix("data.pkl"), items


def _logical_count(archive: zipfile.ZipFile, folder: str, saved: object, origin: Path) -> NDArray[Any]:
    match saved:
        case PickledCall(
            "torch._utils._rebuild_tensor_v2",
            ((_, str(kind), str(key), *_), int(offset), tuple(shape), tuple(strides), *_),
        ) if kind in _STORAGES and _are_lengths(offset, *shape, *strides):
            if len(shape) > 1:
                check_shape(shape[-2], shape[-1], origin)
            name = f"{folder}data/{key}"
            storage = np.frombuffer(_record(archive, name, MOST_PT_BYTES, origin), _STORAGES[kind])
            tensor = _view(storage, offset, shape, strides)
            return (tensor.astype(np.uint32) << 16).view(np.float32) if kind == _BFLOAT16 else tensor
    raise bad_counts(origin, f"logical_count is not the tensor of integers or floats {_STAT_MODE}")


def _record(archive: zipfile.ZipFile, name: str, most_bytes: int, origin: Path) -> bytes:
    record = archive.getinfo(name)
    if record.file_size > most_bytes:
        raise bad_counts(origin, f"its record {name[-60:]!r} is larger than {most_bytes:,} bytes, the limit")
    if record.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others unpack without bound
        raise bad_counts(origin, "it is compressed in a way that torch does not read")
    with archive.open(record) as file:
        return file.read(record.file_size)


def _are_lengths(*values: object) -> bool:
    return len(values) < 32 and all(type(value) is int and 0 <= value < 1 << 32 for value in values)


def _view(
    storage: NDArray[Any], offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> NDArray[Any]:
    last = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if max(last + 1, math.prod(shape)) > storage.size:
        raise ValueError("logical_count is larger than its storage")
    width = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, offset * width, [stride * width for stride in strides])
