"""The Strata engine's `--dump-routing` file: records of i32 layer, i32 k, k i32 ids and k f32 weights."""

import struct
import warnings
from array import array
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.gzipped import Data
from strata_compile.formats.limits import MOST_EXPERTS, MOST_LAYERS, MOST_TOP_K
from strata_compile.formats.profiles.numbering import repeat_number
from strata_compile.formats.profiles.trace import SKIPPED, Routes, blank_routes

_HEAD = struct.Struct("<2I")
_WORD_BYTES = 4
_MOST_BEYOND_MODEL = 0.25  # the share of ids; more than this are no strays, but another model's


def is_routing_dump(data: Data) -> bool:
    """Whether it opens with such a record. The format has no magic, but no text opens so."""
    return len(data) >= _HEAD.size and _is_record(*_HEAD.unpack_from(data))


def parse_routing_dump(data: Data, origin: Path, experts: int | None) -> Routes:
    starts = _record_starts(data, origin) // _WORD_BYTES
    words = np.frombuffer(data, "<i4", len(data) // _WORD_BYTES)
    layer, top_k = words[starts].astype(np.int64), words[starts + 1]
    # Records name no token, so a layer's n-th record is taken to be of the n-th token.
    token = repeat_number(layer)
    routes, row = blank_routes(token, layer, int(top_k.max()), int(top_k.sum()), origin)
    for k in np.unique(top_k).tolist():
        alike = top_k == k
        routes.ids[row[alike], token[alike], :k] = sliding_window_view(words, k)[starts[alike] + 2]
    _skip_strays(routes.ids, origin, experts)
    return routes


def _is_record(layer: int, top_k: int) -> bool:
    return layer < MOST_LAYERS and 0 < top_k <= MOST_TOP_K


def _record_starts(data: Data, origin: Path) -> NDArray[np.int64]:
    """The byte at which each whole record starts."""
    starts, position, size_bytes = array("q"), 0, len(data)
    while position + _HEAD.size <= size_bytes:
        layer, top_k = _HEAD.unpack_from(data, position)
        if not _is_record(layer, top_k):
            raise InputError(
                f"{origin}: the trace is damaged at byte {position:,}, where a record claims "
                f"{top_k:,} experts in layer {layer:,}.\nCopy or record it again."
            )
        starts.append(position)
        position += _HEAD.size + 2 * top_k * _WORD_BYTES
    if position > size_bytes:
        starts.pop()
    if not starts:
        raise InputError(f"{origin}: the trace is cut short inside its first record.\nRecord it again.")
    if position != size_bytes:
        warnings.warn(f"{origin}: the last record is cut short, and is left out.", stacklevel=2)
    return np.frombuffer(starts, np.int64)


def _skip_strays(ids: NDArray[np.int32], origin: Path, experts: int | None) -> None:
    ids[(ids < 0) | (ids >= MOST_EXPERTS)] = SKIPPED
    if experts is None:
        return
    beyond = ids >= experts
    if beyond.mean() > _MOST_BEYOND_MODEL:
        raise InputError(
            f"{origin}: the trace names {ids.max() + 1:,} experts a layer, but the model has {experts:,}: "
            f"{beyond.mean():.0%} of its ids are out of range.\nGive a trace of this model."
        )
    if beyond.any():
        message = f"{origin}: {beyond.sum():,} id(s) beyond the model's {experts:,} experts are skipped."
        warnings.warn(message, stacklevel=2)
        ids[beyond] = SKIPPED
