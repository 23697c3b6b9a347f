"""Writes a complete GGUF of random weights, in shards, since threads that write to one file take turns."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.model import align
from strata_compile.formats.models.random_blocks import random_blocks
from strata_compile.formats.quant import TYPES_BY_NAME

_SHARDS = 16
_WINDOW_WEIGHTS = 1 << 23


@dataclass(frozen=True)
class Tensor:
    name: str
    type: str
    shape: tuple[int, ...]
    # The root mean square of random weights, or what makes the tensor's bytes.
    content: float | Callable[[np.random.Generator], NDArray[Any]]

    @property
    def size_bytes(self) -> int:
        return TYPES_BY_NAME[self.type].size_bytes(math.prod(self.shape))


@dataclass(frozen=True)
class Recipe:
    title: str
    architecture: str
    keys: Mapping[str, Any]  # those that start with a dot are the architecture's
    tensors: Sequence[Tensor]

    @property
    def size_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors)


class RandomFile:
    """The headers can be read at once, and the weights after `fill`."""

    def __init__(self, recipe: Recipe, folder: Path) -> None:
        writer = gguf.GGUFWriter(
            folder / "model.gguf", recipe.architecture, split_max_size=recipe.size_bytes // _SHARDS
        )
        writer.add_name(recipe.title)
        for key, value in recipe.keys.items():
            _add_key(writer, recipe.architecture + key if key.startswith(".") else key, value)
        for tensor in recipe.tensors:
            # Anything but uint8 keeps `gguf` from looking up a type that it may lack.
            type_id = cast(Any, TYPES_BY_NAME[tensor.type].id)
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), tensor.size_bytes, type_id)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()

        by_name = {tensor.name: tensor for tensor in recipe.tensors}
        self._shards: dict[Path, dict[int, Tensor]] = {}
        for path, names in zip(sorted(folder.glob("model*.gguf")), writer.tensors, strict=True):
            end, self._shards[path] = align(path.stat().st_size, writer.data_alignment), {}
            for name in names:
                self._shards[path][end] = by_name[name]
                end += align(by_name[name].size_bytes, writer.data_alignment)
            os.truncate(path, end)
        self.path = min(self._shards)

    def fill(self) -> None:
        with ThreadPoolExecutor(_SHARDS) as threads:
            list(threads.map(self._fill_shard, range(len(self._shards)), self._shards))
        _pool.cache_clear()

    def _fill_shard(self, number: int, path: Path) -> None:
        rng = np.random.default_rng(number)
        with path.open("r+b") as stream:
            for offset, tensor in self._shards[path].items():
                stream.seek(offset)
                if callable(tensor.content):
                    stream.write(tensor.content(rng).tobytes())
                    continue
                pool = _pool(tensor.type, tensor.content)
                blocks, window = tensor.size_bytes // pool.shape[1], len(pool) // 2
                for done in range(0, blocks, window):
                    stream.write(pool[rng.integers(window) :][: min(window, blocks - done)].data)
            # Left to the kernel, writing back would fall into the timed part.
            stream.flush()
            os.fsync(stream.fileno())


@cache
def _pool(type_name: str, size: float) -> NDArray[np.uint8]:
    count = 2 * _WINDOW_WEIGHTS // TYPES_BY_NAME[type_name].block_weights
    return random_blocks(type_name, count, size, np.random.default_rng(0))


def _add_key(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    kinds = gguf.GGUFValueType
    if isinstance(value, np.ndarray):
        writer.add_key_value(key, value.tolist(), kinds.ARRAY, kinds.UINT64)
    else:
        writer.add_key_value(key, value, kinds.UINT32 if type(value) is int else kinds.get_type(value))
