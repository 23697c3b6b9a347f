"""Traces: the experts that each token was routed to, whichever file they come from."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.profiles.trace_rows import MAX_PAIRS, SKIPPED, TraceRows

# By rising layer, as the file numbers them: ids [tokens, top_k]. Row t is the same token in every layer.
Trace = Mapping[int, NDArray[np.int32]]

_MAX_CELLS_PER_ROW = 256  # so that a small file of stray numbers cannot ask for gigabytes


def by_layer(rows: TraceRows, origin: Path) -> Trace:
    """A layer that lacks a token gets a row of skipped ids, which keeps the layers in step."""
    if not (rows.ids != SKIPPED).any():
        raise InputError(f"{origin}: the trace names no experts.\nRecord it again, with some tokens.")
    layers, position = np.unique(rows.layer, return_inverse=True)
    tokens, experts = int(rows.token.max()) + 1, int(rows.ids.max()) + 1
    if (int(layers[-1]) + 1) * experts > MAX_PAIRS:
        raise InputError(
            f"{origin}: the trace names layer {layers[-1]:,} and expert {experts - 1:,}, "
            "and no model is that large.\nCheck the file, or record it again."
        )
    if len(layers) * tokens > _MAX_CELLS_PER_ROW * len(position):
        raise InputError(
            f"{origin}: the trace has only {len(position):,} rows for {tokens:,} tokens in "
            f"{len(layers):,} layers.\nRecord it again, with a row for each token in each layer."
        )
    ids = np.full((len(layers), tokens, rows.ids.shape[1]), SKIPPED, np.int32)
    ids[position, rows.token] = rows.ids
    return dict(zip(layers.tolist(), ids, strict=True))
