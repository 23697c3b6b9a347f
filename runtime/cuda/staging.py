"""Pinned host memory from which the fill kernel reads experts."""

import mmap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import StrataError
from strata_compile.formats.model import MoeLayer, align
from strata_compile.formats.models.weights import Weights
from strata_compile.runtime.cuda.context import Context

_COPY_THREADS = 8  # one thread reads the page cache at a tenth of the link's rate


class Staging:
    def __init__(self, context: Context, size_bytes: int) -> None:
        try:
            pages = mmap.mmap(-1, align(size_bytes, mmap.PAGESIZE), access=mmap.ACCESS_COPY)
            self._address = context.pin(pages)
        except (OSError, StrataError) as error:
            raise StrataError(
                f"Could not pin {size_bytes >> 20:,} MiB more of host memory for experts: {error}\n"
                "Free some RAM, or use a smaller quantisation."
            ) from error
        self._bytes = np.frombuffer(pages, np.uint8)

    def put(self, weights: Weights, layer: MoeLayer, experts: Sequence[int]) -> NDArray[np.uint64]:
        """Replaces the contents with these experts, and gives their matrices' addresses, [experts, 3]."""

        def copy(position: int) -> list[int]:
            addresses, at = [], position * layer.slot_bytes
            for matrix in weights.matrices(layer.index, experts[position]):
                self._bytes[at : at + len(matrix)] = matrix
                addresses.append(self._address + at)
                at += len(matrix)
            return addresses

        with ThreadPoolExecutor(_COPY_THREADS) as pool:
            return np.array(list(pool.map(copy, range(len(experts)))), np.uint64)
