"""What a reader of traces makes of its file: a row for each token in each layer."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

SKIPPED = -1
MAX_LAYERS = 2**12
MAX_EXPERTS = 2**16
MAX_TOP_K = 256
MAX_PAIRS = 2**24


@dataclass(frozen=True, eq=False)
class TraceRows:
    token: NDArray[np.int64]  # [rows]: from 0, in the order of time and without gaps
    layer: NDArray[np.int64]  # [rows]: below MAX_LAYERS
    ids: NDArray[np.int32]  # [rows, top_k]: below MAX_EXPERTS, or SKIPPED
    shape: tuple[int, int] | None = None  # layers and experts, if the file states them


def dense_rank(*keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each row, the place of its keys among all distinct ones. The first key weighs most."""
    order = np.lexsort(keys[::-1])
    differs = np.any([key[order[1:]] != key[order[:-1]] for key in keys], axis=0)
    rank = np.zeros(len(order), np.int64)
    rank[order[1:]] = np.cumsum(differs)
    return rank


def repeat_number(key: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each row, how many rows before it have the same key, which must be a small number from 0."""
    counts = np.bincount(key)
    number = np.empty(len(key), np.int64)
    number[np.argsort(key, kind="stable")] = np.arange(len(key)) - np.repeat(counts.cumsum() - counts, counts)
    return number


def number_tokens(
    part: NDArray[np.int64], place: NDArray[np.int64], once: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Each row's token. `part` is its file among joined ones, and `once` something a token has one row of.

    Where that recurs at a place, the joined traces each count from the start.
    """
    if dense_rank(place, once).max() + 1 == len(place):
        return place
    return dense_rank(part, repeat_number(dense_rank(part, place, once)), place)
