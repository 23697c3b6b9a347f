"""llama.cpp's `LLAMA_MOE_CACHE_TRACE` file, which covers the layers whose experts stay on the host."""

import logging
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.profiles.trace_rows import MAX_EXPERTS, MAX_LAYERS, MAX_PAIRS, SKIPPED, TraceRows

_log = logging.getLogger(__name__)

MCT_MAGIC = b"MCT1"
_THREE_WORDS = struct.Struct("<3I")
_GROUP_FIGURES_BYTES = 2 * 8 + 3 * 8  # rates and sizes of the cache, which say nothing about routing


def parse_mct(data: bytes, origin: Path) -> TraceRows:
    try:
        layers, top_k, experts, start = _header(data)
    except struct.error as error:
        raise _damaged(origin, "it is cut short inside its header") from error
    if not (0 < layers <= MAX_LAYERS and 0 < top_k <= experts <= min(MAX_EXPERTS, MAX_PAIRS // layers)):
        raise _damaged(origin, f"its header claims {layers:,} layers × {experts:,} experts, top-{top_k:,}")
    records = list(_records(data, start, layers, top_k, origin))
    if not records:
        raise InputError(f"{origin}: the trace has no records.\nRecord it again, with experts on the host.")
    layer, lengths = np.array([(layer, len(ids)) for layer, ids in records]).T
    ids = np.concatenate([ids for _, ids in records])
    if ids.max() >= experts:
        raise _damaged(origin, f"it names expert {ids.max():,} of {experts:,}")
    return TraceRows(_tokens(layer, lengths), layer.repeat(lengths), ids.clip(min=SKIPPED), (layers, experts))


def _header(data: bytes) -> tuple[int, int, int, int]:
    """Layers, top-k, experts, and where the records start."""
    layers, top_k, groups = _THREE_WORDS.unpack_from(data, len(MCT_MAGIC))
    position, experts = len(MCT_MAGIC) + _THREE_WORDS.size, 0
    for _ in range(groups):
        _, group_experts, group_layers = _THREE_WORDS.unpack_from(data, position)
        position += _THREE_WORDS.size + 4 * group_layers + _GROUP_FIGURES_BYTES
        position += 4 + 8 * struct.unpack_from("<I", data, position)[0]
        experts = max(experts, group_experts)
    return layers, top_k, experts, position


def _records(
    data: bytes, position: int, layers: int, top_k: int, origin: Path
) -> Iterator[tuple[int, NDArray[np.int32]]]:
    """Each record's layer and ids [tokens, top_k]."""
    while position + _THREE_WORDS.size <= len(data):
        layer, width, count = _THREE_WORDS.unpack_from(data, position)
        if layer >= layers or width != top_k or count % top_k:
            raise _damaged(origin, f"at byte {position:,}, a record claims top-{width:,} in layer {layer:,}")
        start = position + _THREE_WORDS.size
        if start + 4 * count > len(data):
            break
        if count:
            yield layer, np.frombuffer(data, "<i4", count, start).reshape(-1, top_k)
        position = start + 4 * count
    if position < len(data):
        _log.warning(f"{origin}: the last record is cut short, and is left out.")


def _tokens(layer: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each row's token, from each record's layer and rows.

    A batch passes through rising layers. The last layer sees only the tokens whose logits are wanted, so a
    shorter record holds the batch's last tokens.
    """
    opens_batch = np.diff(layer, prepend=MAX_LAYERS) <= 0
    batch_ends = np.maximum.reduceat(lengths, np.flatnonzero(opens_batch)).cumsum()
    shifts = batch_ends[opens_batch.cumsum() - 1] - lengths.cumsum()
    tokens: NDArray[np.int64] = np.arange(lengths.sum()) + shifts.repeat(lengths)
    return tokens


def _damaged(origin: Path, fault: str) -> InputError:
    return InputError(f"{origin}: the trace is damaged: {fault}.\nCopy or record it again.")
