"""A table that is too large to load. Its rows are read one by one, wherever in the model's files they lie."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from strata_compile.formats.models.files.model_file import ModelFile
from strata_compile.formats.models.safetensors.conversion import unscaled_fp8_blocks
from strata_compile.formats.models.tensor import Tensor


class ScatteredRows:
    """A `MappedTable`. Whoever reads it must check the files' `Watch` afterwards."""

    def __init__(self, shards: Sequence[Tensor], fetch: Callable[[str], Path]) -> None:
        """The shards are matrices of one type and width, whose rows follow each other."""
        self._is_fp8, self._row_bytes = (
            shards[0].type == "F8_E4M3",
            shards[0].size_bytes // shards[0].shape[0],
        )
        ends = {each.file: each.offset + each.size_bytes for each in sorted(shards, key=lambda t: t.offset)}
        opened = {name: ModelFile(fetch(name)) for name in ends}
        self._mappings = files = {name: opened[name].map_table(0, end) for name, end in ends.items()}
        self._ends = list(accumulate(shard.shape[0] for shard in shards))
        # By shard: its file, and where in that the table's row 0 would be.
        self._homes = [
            (opened[shard.file], shard.offset + shard.size_bytes - end * self._row_bytes)
            for shard, end in zip(shards, self._ends, strict=True)
        ]

        # One view spans all the mappings, with a row at every byte. A gather is then a single look-up, for
        # any number of shards, and NumPy lets go of the GIL for a long one. The gaps are never touched.
        starts = {name: file.ctypes.data for name, file in files.items()}
        lowest, highest = min(starts, key=starts.__getitem__), max(starts, key=starts.__getitem__)
        places = starts[highest] - starts[lowest] + ends[highest] - self._row_bytes + 1
        first = files[lowest][: self._row_bytes].view(f"V{self._row_bytes}")
        self._memory = as_strided(first, (places,), (1,), writeable=False)
        self._unsigned_ends = np.array(self._ends, np.uint64)
        self._origins = np.array(
            [starts[t.file] - starts[lowest] + at for t, (_, at) in zip(shards, self._homes, strict=True)]
        )

    def read(self, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        """A call to the system costs a few times less than a page fault, which nearly every row would be."""
        places = []
        for row in rows.ravel().tolist():
            file, origin = self._homes[bisect_right(self._ends, row) if row >= 0 else len(self._homes)]
            places.append((file, origin + row * self._row_bytes))
        for file, start in places:
            file.ask_for(start, self._row_bytes)
        found = b"".join([file.read(start, start + self._row_bytes) for file, start in places])
        return self._joined(np.frombuffer(found, np.uint8), rows)

    def gather(self, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        # Without its sign, any number that is no row lies past the last shard, which is an IndexError.
        shards = self._unsigned_ends.searchsorted(rows.view(np.uint64), "right")
        places = (self._origins[shards] + rows * self._row_bytes).ravel()
        return self._joined(self._memory[places].view(np.uint8), rows)

    def _joined(self, found: NDArray[np.uint8], rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        found = found.reshape(len(rows), rows.shape[1] * self._row_bytes)
        return unscaled_fp8_blocks(found) if self._is_fp8 else found
