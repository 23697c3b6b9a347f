"""An embedding table that is too large to load. It stays mapped, and the host gathers its rows."""

import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError

_TABLES: "weakref.WeakValueDictionary[int, HostTable]" = weakref.WeakValueDictionary()
_KEYS = itertools.count()


class Shard(NamedTuple):
    rows: NDArray[np.uint8]  # [rows, bytes]
    dtype: torch.dtype


class HostTable(torch.nn.Module):
    def __init__(self, name: str, shards: Sequence[Shard], shape: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__()
        self._shards = shards
        self._starts = np.cumsum([0, *(len(shard.rows) for shard in shards)])
        widths = {shard.rows.shape[1] // shard.dtype.itemsize for shard in shards}
        if (self._starts[-1], widths) != (shape[0], {shape[1]}):
            raise InputError(
                f"The checkpoint's {name} has {self._starts[-1]:,} rows of {max(widths)}, and its config "
                f"asks for {shape[0]:,} of {shape[1]}.\nCheck that all the files belong to one model."
            )
        # Models ask the weight where to send their ids.
        self.weight = torch.empty(0, shape[1], dtype=dtype, device="cpu")
        self.key = next(_KEYS)
        _TABLES[self.key] = self

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows: torch.Tensor = _gather(ids.cpu(), self.key, self.weight.shape[1], self.weight.dtype)
        return rows.to(ids.device)

    def rows(self, ids: NDArray[np.int64]) -> torch.Tensor:
        result = self.weight.new_empty(len(ids), self.weight.shape[1])
        homes = np.searchsorted(self._starts, ids, side="right") - 1
        for home in np.unique(homes):
            shard, here = self._shards[home], homes == home
            stored = torch.from_numpy(np.asarray(shard.rows[ids[here] - self._starts[home]]))
            result[torch.from_numpy(here)] = stored.view(shard.dtype).to(result.dtype)
        return result


@torch.library.custom_op("strata::host_table_rows", mutates_args=())
def _gather(ids: torch.Tensor, key: int, width: int, dtype: torch.dtype) -> torch.Tensor:
    return _TABLES[key].rows(ids.reshape(-1).numpy()).reshape(*ids.shape, width)


@_gather.register_fake
def _(ids: torch.Tensor, key: int, width: int, dtype: torch.dtype) -> torch.Tensor:
    return ids.new_empty((*ids.shape, width), dtype=dtype)
