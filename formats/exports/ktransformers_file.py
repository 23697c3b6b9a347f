"""Counts as KTransformers reads them: what `torch.save({"logical_count": tensor})` writes, without torch."""

import io
import pickle
import struct
import zipfile

import numpy as np
from numpy.typing import NDArray

_FOLDER = "strata-compile"  # torch takes any name, and this one tells our files from recorded ones


def dump_logical_count(counts: NDArray[np.int64]) -> bytes:
    """`counts` is [steps, layers, experts]."""
    records = {
        "data.pkl": _pickled(*counts.shape),
        "byteorder": b"little",
        "data/0": counts.astype("<i8").tobytes(),
        "version": b"3\n",
    }
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in records.items():
            archive.writestr(zipfile.ZipInfo(f"{_FOLDER}/{name}"), data)  # undated, so always the same bytes
    return file.getvalue()


def _pickled(steps: int, layers: int, experts: int) -> bytes:
    """Opcode by opcode, since `pickle` refuses to name what it cannot import."""
    size = _integer(steps * layers * experts)
    storage = _tuple(_text("storage"), _name("torch", "LongStorage"), _text("0"), _text("cpu"), size)
    tensor = _call(
        _name("torch._utils", "_rebuild_tensor_v2"),
        storage + pickle.BINPERSID,
        _integer(0),  # offset
        _tuple(*map(_integer, (steps, layers, experts))),
        _tuple(*map(_integer, (layers * experts, experts, 1))),  # strides
        pickle.NEWFALSE,  # requires_grad
        _call(_name("collections", "OrderedDict")),  # hooks
    )
    document = pickle.EMPTY_DICT + _text("logical_count") + tensor + pickle.SETITEM
    return pickle.PROTO + b"\2" + document + pickle.STOP


def _call(function: bytes, *arguments: bytes) -> bytes:
    return function + _tuple(*arguments) + pickle.REDUCE


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _text(text: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text.encode("ascii")


def _integer(number: int) -> bytes:
    return pickle.BININT + struct.pack("<i", number)
