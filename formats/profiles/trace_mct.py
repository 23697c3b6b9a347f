"""llama.cpp's `LLAMA_MOE_CACHE_TRACE` file, which covers the layers whose experts stay on the host."""

import struct
import warnings
from array import array
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.gzipped import Data
from strata_compile.formats.limits import MOST_LAYERS, MOST_TOP_K
from strata_compile.formats.profiles.shape import check_shape
from strata_compile.formats.profiles.trace import SKIPPED, Routes, routes_of_rows

MCT_MAGIC = b"MCT1"
_THREE_WORDS = struct.Struct("<3I")
_GROUP_FIGURES_BYTES = 2 * 8 + 3 * 8  # rates and sizes of the cache, which say nothing about routing


def parse_mct(data: Data, origin: Path) -> Routes:
    try:
        layers, top_k, experts, start = _header(data, origin)
    except struct.error as error:
        raise _damaged(origin, "it is cut short inside its header") from error
    check_shape(layers, experts, origin)
    if not 0 < top_k <= min(experts, MOST_TOP_K):
        raise _damaged(origin, f"its header claims top-{top_k:,} of {experts:,} experts")
    records, ids = _records(data, start, layers, top_k, origin)
    if not len(records):
        raise InputError(f"{origin}: the trace has no records.\nRecord it again, with experts on the host.")
    if ids.max() >= experts:
        raise _damaged(origin, f"it names expert {ids.max():,} of {experts:,}")
    layer, lengths = records.T
    routes = routes_of_rows(_tokens(layer, lengths), layer.repeat(lengths), ids.clip(min=SKIPPED), origin)
    return replace(routes, shape=(layers, experts))


def _header(data: Data, origin: Path) -> tuple[int, int, int, int]:
    """Layers, top-k, experts, and where the records start."""
    layers, top_k, groups = _THREE_WORDS.unpack_from(data, len(MCT_MAGIC))
    if groups > MOST_LAYERS:
        raise _damaged(origin, f"its header claims {groups:,} groups of layers")
    position, experts = len(MCT_MAGIC) + _THREE_WORDS.size, 0
    for _ in range(groups):
        _, group_experts, group_layers = _THREE_WORDS.unpack_from(data, position)
        position += _THREE_WORDS.size + 4 * group_layers + _GROUP_FIGURES_BYTES
        position += 4 + 8 * struct.unpack_from("<I", data, position)[0]
        experts = max(experts, group_experts)
    return layers, top_k, experts, position


def _records(
    data: Data, position: int, layers: int, top_k: int, origin: Path
) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """[records, 2] of each one's layer and rows, and all their ids [rows, top_k]."""
    records, ids = array("q"), bytearray()
    while position + _THREE_WORDS.size <= len(data):
        layer, width, count = _THREE_WORDS.unpack_from(data, position)
        if layer >= layers or width != top_k or count % top_k:
            raise _damaged(origin, f"at byte {position:,}, a record claims top-{width:,} in layer {layer:,}")
        start = position + _THREE_WORDS.size
        if start + 4 * count > len(data):
            break
        if count:
            records.extend((layer, count // top_k))
            ids += data[start : start + 4 * count]
        position = start + 4 * count
    if position < len(data):
        warnings.warn(f"{origin}: the last record is cut short, and is left out.", stacklevel=2)
    return np.array(records).reshape(-1, 2), np.frombuffer(ids, "<i4").reshape(-1, top_k)


def _tokens(layer: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each row's token, from each record's layer and rows.

    A batch passes through rising layers. The last layer sees only the tokens whose logits are wanted, so a
    shorter record holds the batch's last tokens.
    """
    opens_batch = np.diff(layer, prepend=MOST_LAYERS) <= 0
    batch_ends = np.maximum.reduceat(lengths, np.flatnonzero(opens_batch)).cumsum()
    shifts = batch_ends[opens_batch.cumsum() - 1] - lengths.cumsum()
    tokens: NDArray[np.int64] = np.arange(lengths.sum()) + shifts.repeat(lengths)
    return tokens


def _damaged(origin: Path, fault: str) -> InputError:
    return InputError(f"{origin}: the trace is damaged: {fault}.\nCopy or record it again.")
