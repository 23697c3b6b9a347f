"""Traces: the experts that each token was routed to, whichever file they come from."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.profiles.narrow import Narrow
from strata_compile.formats.profiles.shape import check_length, check_shape

SKIPPED = -1  # the id of no expert

# By rising layer, as the file numbers them: ids [tokens, top_k]. Row t is the same token in every layer.
Trace = Mapping[int, Narrow]

# Gaps are filled in, so without these a small file of stray numbers could ask for gigabytes.
_MOST_CELLS_PER_ID = 16
_FEW_CELLS = 1 << 16
# With one expert a token, a zero may be expert 0. So many zeros are no chance:
_LEAST_ZERO_ODDS = 10_000  # against a token's, if routing were even
_LEAST_ZERO_TOKENS = 64  # in a layer or a column that has nothing else


@dataclass(frozen=True, eq=False)
class Routes:
    """What a reader of traces makes of its file."""

    ids: dict[int, Narrow]  # as a `Trace`, but with any padding: below MOST_EXPERTS, or SKIPPED
    shape: tuple[int, int] | None = None  # layers and experts, if the file states them
    models: tuple[str, ...] = ()  # the names that the file gives its model


def check_cells(layers: int, tokens: int, top_k: int, given_ids: int, origin: Path) -> None:
    """Before a reader makes a trace of this size, with gaps where its file has no id."""
    cells = layers * tokens * top_k
    if cells > max(_MOST_CELLS_PER_ID * given_ids, _FEW_CELLS):
        raise InputError(
            f"{origin}: the trace has only {given_ids:,} ids for {tokens:,} tokens × {layers:,} layers "
            f"× top-{top_k}.\nRecord it again, with each token's experts in each layer."
        )
    check_length(cells, origin)


def in_step(ids: Narrow, token: Narrow | slice, tokens: int) -> Narrow:
    """[tokens, top_k], from a layer's rows and the token of each. Gaps keep the layers in step."""
    layer = np.full((tokens, ids.shape[1]), SKIPPED, ids.dtype)
    layer[token] = ids
    return layer


def trace_of(routes: Routes, origin: Path) -> Trace:
    """Without the tokens and layers that are all padding. It takes the routes' arrays, to copy none."""
    trace, last_layer = routes.ids, max(routes.ids)
    _cut_unused_columns(trace)
    if trace[last_layer].shape[1] > 1:
        for ids in trace.values():
            _skip_repeats(ids)
    else:
        _skip_lone_zeros(list(trace.values()))
    routed = np.zeros(len(trace[last_layer]), bool)
    for layer in list(trace):
        if (has_expert := _highest_by_token(trace[layer]) != SKIPPED).any():
            routed |= has_expert
        else:
            del trace[layer]
    if not trace:
        raise InputError(
            f"{origin}: the trace names no experts, or holds only padding such as rows of zeros.\n"
            "Record it again, with some tokens."
        )
    check_shape(last_layer + 1, max(int(ids.max()) for ids in trace.values()) + 1, origin)
    if not routed.all():
        for layer, ids in trace.items():
            trace[layer] = ids[routed]
    return trace


def _highest_by_token(ids: Narrow) -> Narrow:
    """Column by column, since NumPy is slow to reduce many short rows."""
    highest = ids[:, 0].copy()
    for column in ids.T[1:]:
        np.maximum(highest, column, out=highest)
    return highest


def _cut_unused_columns(trace: dict[int, Narrow]) -> None:
    """A buffer may be wider than top-k. Its zeros would count for expert 0, or hide that expert's uses."""
    whole = width = next(iter(trace.values())).shape[1]
    while width > 1 and all(ids[:, width - 1].max(initial=0) == 0 for ids in trace.values()):
        width -= 1
    if width == whole or not any((ids[:, width:] == 0).any() for ids in trace.values()):
        return
    if sum(np.count_nonzero(_highest_by_token(ids) > 0) for ids in trace.values()) >= _LEAST_ZERO_TOKENS:
        for layer, ids in trace.items():
            trace[layer] = ids[:, :width].copy()


def _skip_repeats(ids: Narrow) -> None:
    """No router names an expert twice for a token, so a row of one number is padding. So are two zeros."""
    alike, zeros = np.ones(len(ids), bool), np.zeros(len(ids), np.int16)
    for column in ids.T:
        alike &= column == ids[:, 0]
        zeros += column == 0
    ids[alike] = SKIPPED
    if (filled := (zeros > 1) & ~alike).any():
        ids[filled[:, None] & (ids == 0)] = SKIPPED


def _skip_lone_zeros(layers: list[Narrow]) -> None:
    """For top-1, where only a whole layer or a whole token of zeros shows."""
    routed = []
    for ids in layers:
        if len(ids) >= _LEAST_ZERO_TOKENS and ids.max() <= 0:
            ids[:] = SKIPPED
        else:
            routed.append(ids)
    experts = max((int(ids.max(initial=0)) for ids in routed), default=0) + 1
    if experts ** len(routed) >= _LEAST_ZERO_ODDS:
        padding: NDArray[np.bool_] = np.ones(layers[0].shape, bool)
        for ids in routed:
            padding &= ids <= 0
        for ids in routed:
            ids[padding] = SKIPPED
