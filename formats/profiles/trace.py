"""Traces: the experts that each token was routed to, whichever file they come from."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.profiles.shape import check_length, check_shape

SKIPPED = -1  # the id of no expert

# By rising layer, as the file numbers them: ids [tokens, top_k]. Row t is the same token in every layer.
Trace = Mapping[int, NDArray[np.int32]]

# Gaps are filled in, so without these a small file of stray numbers could ask for gigabytes.
_MOST_CELLS_PER_ID = 16
_FEW_CELLS = 1 << 16


@dataclass(frozen=True, eq=False)
class Routes:
    """What a reader of traces makes of its file."""

    layers: list[int]  # rising
    ids: NDArray[np.int32]  # [layers, tokens, top_k]: below MOST_EXPERTS, or SKIPPED
    shape: tuple[int, int] | None = None  # layers and experts, if the file states them


def trace_of(routes: Routes, origin: Path) -> Trace:
    if (highest := int(routes.ids.max(initial=SKIPPED))) == SKIPPED:
        raise InputError(f"{origin}: the trace names no experts.\nRecord it again, with some tokens.")
    check_shape(routes.layers[-1] + 1, highest + 1, origin)
    return dict(zip(routes.layers, routes.ids, strict=True))


def blank_routes(
    token: NDArray[np.int64], layer: NDArray[np.int64], top_k: int, given_ids: int, origin: Path
) -> tuple[Routes, NDArray[np.int64]]:
    """Routes with every id skipped, for rows of these tokens and layers; and each row's place in its layers.

    Tokens count from 0. What a reader leaves blank keeps the layers in step.
    """
    named = np.bincount(layer) > 0
    layers, tokens = np.flatnonzero(named).tolist(), int(token.max()) + 1
    cells = len(layers) * tokens * top_k
    if cells > max(_MOST_CELLS_PER_ID * given_ids, _FEW_CELLS):
        raise InputError(
            f"{origin}: the trace has only {given_ids:,} ids for {tokens:,} tokens × {len(layers):,} layers "
            f"× top-{top_k}.\nRecord it again, with each token's experts in each layer."
        )
    check_length(cells, origin)
    ids = np.full((len(layers), tokens, top_k), SKIPPED, np.int32)
    return Routes(layers, ids), (named.cumsum() - 1)[layer]


def routes_of_rows(
    token: NDArray[np.int64], layer: NDArray[np.int64], ids: NDArray[np.int32], origin: Path
) -> Routes:
    """From a row of `ids` [rows, top_k] for each token in each layer."""
    routes, place = blank_routes(token, layer, ids.shape[1], ids.size, origin)
    routes.ids[place, token] = ids
    return routes
