"""Samples of routing, as expert ids [layers, tokens, top_k]."""

import numpy as np

from strata_compile.planner.arrays import Floats, Ints

SAMPLE_IDS = 250_000  # enough to tell placements apart by a few tenths of a per cent, in milliseconds
_TOKENS_PER_SHUFFLE = 16
_MIN_TOKENS, _MAX_TOKENS = 256, 2048


def draw_tokens(heat: Floats, top_k: int) -> Ints:
    """Tokens that use each expert at the rate `heat` [layers, experts], and none twice.

    This is systematic sampling: the experts lie shuffled along a line, each as long as its heat, and a token
    takes those under top_k points that are one apart.
    """
    layers, experts = heat.shape
    shuffles = min(max(SAMPLE_IDS // (layers * top_k), _MIN_TOKENS), _MAX_TOKENS) // _TOKENS_PER_SHUFFLE
    points = np.arange(_TOKENS_PER_SHUFFLE)[:, None] / _TOKENS_PER_SHUFFLE + np.arange(top_k)
    random = np.random.RandomState(0)  # the one generator whose stream NumPy promises never to change
    ids = np.empty((layers, shuffles, *points.shape), np.int64)
    for layer, shuffle in np.ndindex(layers, shuffles):
        order = random.permutation(experts)
        ends = heat[layer, order].cumsum()[:-1]
        ids[layer, shuffle] = order[ends.searchsorted(points + random.rand() / _TOKENS_PER_SHUFFLE)]
    return ids.reshape(layers, -1, top_k)


def thin_out(tokens: Ints, most_ids: int) -> Ints:
    """Evenly spaced tokens that name about `most_ids` experts in all, or every token if that is fewer."""
    layers, count, top_k = tokens.shape
    kept = max(most_ids // (layers * top_k), _MIN_TOKENS)
    return tokens if count <= kept else np.take(tokens, np.arange(kept) * count // kept, axis=1)


def with_every_expert(tokens: Ints, experts: int) -> Ints:
    """Adds tokens that name each expert once, since one that a trace never shows may still be used."""
    layers, _, top_k = tokens.shape
    once = np.resize(np.arange(experts), (-(-experts // top_k), top_k))
    return np.concatenate([tokens, np.broadcast_to(once, (layers, *once.shape))], axis=1)


def count_uses(ids: Ints, values: int) -> Ints:
    """[rows, values]: how often each value occurs in each row of `ids` [rows, ...]."""
    rows = len(ids)
    keys = ids.reshape(rows, -1) + values * np.arange(rows)[:, None]
    return np.bincount(keys.ravel(), minlength=rows * values).reshape(rows, values)
