"""The Strata engine's `--dump-routing` file: records of i32 layer, i32 k, k i32 ids and k f32 weights."""

import logging
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.profiles.trace_rows import (
    MAX_EXPERTS,
    MAX_LAYERS,
    MAX_TOP_K,
    SKIPPED,
    TraceRows,
    repeat_number,
)

_log = logging.getLogger(__name__)

_WORD_BYTES = 4
_FIRST_LOOK_RECORDS = 16
_MOST_BEYOND_MODEL = 0.25  # the share of ids; more than this are no strays, but another model's


def parse_routing_dump(data: bytes, origin: Path, experts: int | None) -> TraceRows | None:
    """None if the data does not open with such a record. The format has no magic, but no text opens so."""
    words = np.frombuffer(data, "<i4", len(data) // _WORD_BYTES)
    if len(words) < 2 or not _is_record(words[0], words[1]):
        return None
    runs = _runs(words, origin)
    if not runs:
        raise InputError(f"{origin}: the trace is cut short inside its first record.\nRecord it again.")
    if sum(run.nbytes for run in runs) < len(data):
        _log.warning(f"{origin}: the last record is cut short, and is left out.")

    layer = np.concatenate([run[:, 0] for run in runs]).astype(np.int64)
    ids = np.full((len(layer), max(int(run[0, 1]) for run in runs)), SKIPPED, np.int32)
    start = 0
    for run in runs:
        top_k = int(run[0, 1])
        ids[start : start + len(run), :top_k] = run[:, 2 : 2 + top_k]
        start += len(run)
    # Records name no token, so a layer's n-th record is taken to be of the n-th token.
    return TraceRows(repeat_number(layer), layer, _skip_strays(ids, origin, experts))


def _is_record(layer: NDArray[np.int32], top_k: NDArray[np.int32]) -> NDArray[np.bool_]:
    return (layer >= 0) & (layer < MAX_LAYERS) & (top_k > 0) & (top_k <= MAX_TOP_K)


def _runs(words: NDArray[np.int32], origin: Path) -> list[NDArray[np.int32]]:
    """The whole records, in runs [records, 2 + 2k] of one k. Looking ever further keeps their number low."""
    runs = []
    start, look_records = 0, _FIRST_LOOK_RECORDS
    while start + 2 <= len(words):
        layer, top_k = words[start], words[start + 1]
        if not _is_record(layer, top_k):
            raise InputError(
                f"{origin}: the trace is damaged at byte {start * _WORD_BYTES:,}, where a record claims "
                f"{top_k:,} experts in layer {layer:,}.\nCopy or record it again."
            )
        width = 2 + 2 * int(top_k)
        count = min((len(words) - start) // width, look_records)
        if count == 0:
            break
        run = words[start : start + count * width].reshape(count, width)
        alike = _is_record(run[:, 0], run[:, 1]) & (run[:, 1] == top_k)
        runs.append(run if alike.all() else run[: alike.argmin()])
        start += runs[-1].size
        look_records = 2 * len(runs[-1])
    return runs


def _skip_strays(ids: NDArray[np.int32], origin: Path, experts: int | None) -> NDArray[np.int32]:
    ids = np.where((ids < 0) | (ids >= MAX_EXPERTS), SKIPPED, ids)
    if experts is None:
        return ids
    beyond = ids >= experts
    if beyond.mean() > _MOST_BEYOND_MODEL:
        raise InputError(
            f"{origin}: the trace names {ids.max() + 1:,} experts a layer, but the model has {experts:,}: "
            f"{beyond.mean():.0%} of its ids are out of range.\nGive a trace of this model."
        )
    if beyond.any():
        _log.warning(f"{origin}: {beyond.sum():,} id(s) beyond the model's {experts:,} experts are skipped.")
    return np.where(beyond, SKIPPED, ids)
