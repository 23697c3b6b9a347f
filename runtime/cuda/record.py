"""A batch record in pinned memory, from which a stage fetches it."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.kernels.batch import BATCH
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS
from strata_compile.runtime.cuda.device.context import Context
from strata_compile.runtime.model.steps import Batch
from strata_compile.runtime.tensors.view import View


def _writer(name: str) -> Callable[..., None]:
    """It takes the batch record's bytes, a place in that field and an entry's values. NumPy is slower."""
    assert BATCH.fields
    entry, start = BATCH[name].base, BATCH.fields[name][1]
    pack = struct.Struct("".join(entry[each].char for each in entry.names or ()) or entry.char).pack_into
    return lambda record, n, *values: pack(record, start + n * entry.itemsize, *values)


_put_output, _put_draw, _put_segment, _put_row = map(_writer, ("outputs", "draws", "segments", "rows"))


def pinned_array(context: Context, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Of zeros. The context owns it."""
    size_bytes = int(np.prod(shape)) * dtype.itemsize
    view = View.packed(context.allocate_host(size_bytes), (size_bytes,), "uint8", None, None)
    return np.asarray(view).view(dtype).reshape(shape)


class Record:
    def __init__(self, context: Context) -> None:
        self._record = pinned_array(context, (1,), BATCH)
        self._bytes, self.address = self._record.view(np.uint8).data, self._record.ctypes.data

    def write(self, batch: Batch, outputs: Sequence[int]) -> None:
        """All but the draws."""
        record, first = self._bytes, 0
        self.write_outputs(outputs)
        for n, feed in enumerate(batch.feeds):
            count, position = len(feed.tokens), batch.positions[n]
            _put_segment(record, n, first, count, feed.sequence, position)
            if count <= WINDOW_TOKENS:
                for own, token in enumerate(feed.tokens):
                    _put_row(record, first + own, token, position + own, feed.sequence, 0)
            else:
                rows = self._record["rows"][0, first : first + count]
                rows["token"], rows["sequence"] = feed.tokens, feed.sequence
                rows["position"] = np.arange(position, position + count)
            first += count

    def write_outputs(self, outputs: Sequence[int]) -> None:
        for n, output in enumerate(outputs):
            _put_output(self._bytes, n, output)

    def write_draw(self, n: int, *fields: float) -> None:
        _put_draw(self._bytes, n, *fields)
