"""Which token each row of a trace belongs to."""

import numpy as np
from numpy.typing import NDArray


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
