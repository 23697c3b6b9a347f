"""Which token each row of a trace belongs to. There may be tens of millions, so nothing sorts them all."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.profiles.narrow import Narrow, spans, tally

Rows = NDArray[np.intp]  # the rising numbers of some rows


def dense_rank(*keys: Narrow) -> Narrow:
    """For each row, the place of its keys among all distinct ones. The first key weighs most."""
    rank = np.zeros(len(keys[0]), np.int32)
    for key in keys:
        values = _distinct(key[span] for span in spans(len(key)))
        if len(values) > 1:
            _refine(rank, key, values)
    return rank


def repeat_number(key: Narrow) -> NDArray[np.int64]:
    """For each row, how many rows before it have the same key, which must be a small number from 0."""
    counts = np.bincount(key)
    number = np.empty(len(key), np.int64)
    number[np.argsort(key, kind="stable")] = np.arange(len(key)) - np.repeat(counts.cumsum() - counts, counts)
    return number


def layers_in(layer: Narrow) -> list[int]:
    return [int(number) for number in np.flatnonzero(tally(layer, int(layer.max()) + 1))]


def by_layer(layer: Narrow) -> Iterator[tuple[int, Rows]]:
    """Each layer that has rows, rising, with its rows."""
    return ((number, np.flatnonzero(layer == number)) for number in layers_in(layer))


def all_differ(*keys: Narrow) -> bool:
    return int(dense_rank(*keys).max(initial=-1)) + 1 == len(keys[0])


def number_tokens(
    part: Narrow, place: Narrow, layer: Narrow, once: Callable[[Rows], list[Narrow]] = lambda _: []
) -> Narrow:
    """Each row's token. `part` is its file among joined ones.

    A token has one row in a layer, or one for each value of the keys that `once` gives for a layer's rows.
    Where a place has more, the joined traces each count from the start.
    """
    if all(all_differ(place[rows], *once(rows)) for _, rows in by_layer(layer)):
        return place
    repeat = np.zeros(len(place), np.int32)
    for _, rows in by_layer(layer):
        repeat[rows] = repeat_number(dense_rank(part[rows], place[rows], *once(rows)))
    return dense_rank(part, repeat, place)


def _refine(rank: Narrow, key: Narrow, values: Narrow) -> None:
    """Divides the rows of each rank by `key`, whose distinct `values` are given."""

    def paired(span: slice) -> Narrow:
        return rank[span].astype(np.int64) * len(values) + values.searchsorted(key[span])

    pairs = _distinct(map(paired, spans(len(key))))
    for span in spans(len(key)):
        rank[span] = pairs.searchsorted(paired(span))


def _distinct(pieces: Iterable[Narrow]) -> Narrow:
    """Rising. Pieces are merged once they outweigh what is known, which bounds both time and memory."""
    found: list[Narrow] = []
    unmerged = 0
    for piece in pieces:
        found.append(_without_repeats(piece))
        if (unmerged := unmerged + len(found[-1])) > len(found[0]):
            found, unmerged = [_without_repeats(np.concatenate(found))], 0
    return _without_repeats(np.concatenate(found)) if found else np.empty(0, np.int8)


def _without_repeats(values: Narrow) -> Narrow:
    """`np.unique` hashes, which is many times slower on numbers that are nearly in order."""
    rising = np.sort(values)
    kept: Narrow = rising[np.append(True, rising[1:] != rising[:-1])]
    return kept
