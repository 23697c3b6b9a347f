"""SGLang's recorded `logical_count`, from a `.pt` file, without torch and without running the file's code."""

import io
import math
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.profiles.counts import Counts, bad_counts, counts_of_steps

_STORAGES = {
    "ByteStorage": "u1",
    "CharStorage": "i1",
    "ShortStorage": "<i2",
    "IntStorage": "<i4",
    "LongStorage": "<i8",
    "HalfStorage": "<f2",
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
}


def parse_pt(data: bytes, origin: Path) -> Counts:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            saved = _Unpickler(archive, pickles[0]).load() if pickles else None
    except Exception as error:  # a damaged pickle may raise anything
        raise bad_counts(origin, f"the .pt file is damaged or cut short ({error})") from error
    if not pickles:
        raise bad_counts(origin, "this zip archive is no .pt file; unpack it, and name the profile in it")
    if not isinstance(saved, dict) or "logical_count" not in saved:
        raise bad_counts(origin, "it has no logical_count, which SGLang's recorder writes in its stat mode")
    try:
        logical_count = np.array(saved["logical_count"], np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise bad_counts(origin, "logical_count is not a tensor of integers or floats") from error
    return counts_of_steps(logical_count, origin)


class _Inert:
    """Stands for every class and function that a file names, so that none is imported or called."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        super().__init__(io.BytesIO(archive.read(name)))
        self._archive = archive
        self._folder = name.removesuffix("data.pkl")

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _tensor(storage, offset, shape, strides)
        if module == "torch" and name.endswith("Storage"):
            return name
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Inert

    def persistent_load(self, pid: Any) -> NDArray[Any] | None:
        """A storage's numbers; None if they are of a type that counts never have."""
        _, kind, key, *_ = pid
        raw = self._archive.read(f"{self._folder}data/{key}")
        if kind == "BFloat16Storage":
            return (np.frombuffer(raw, "<u2").astype(np.uint32) << 16).view(np.float32)
        return np.frombuffer(raw, _STORAGES[kind]) if kind in _STORAGES else None


def _tensor(storage: NDArray[Any] | None, offset: int, shape: list[int], strides: list[int]) -> object:
    """NumPy checks that the view stays inside the storage."""
    if storage is None or math.prod(shape) > storage.size:
        return _Inert()
    width = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, offset * width, [stride * width for stride in strides])
