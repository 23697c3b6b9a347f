"""Long CSVs: `layer` and `expert` among other columns, with a row for each routed expert or each count."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.limits import MOST_EXPERTS, MOST_LAYERS, MOST_TOP_K
from strata_compile.formats.profiles.counts import Counts, counts_of_pairs
from strata_compile.formats.profiles.csv_table import Column, read_cells
from strata_compile.formats.profiles.csv_text import Header, Lines
from strata_compile.formats.profiles.numbering import dense_rank, number_tokens, repeat_number
from strata_compile.formats.profiles.trace import SKIPPED, Routes, blank_routes

_COUNTS = ("count", "counts", "heat", "uses", "hits", "frequency", "freq", "activations", "tokens", "n")
_SEQUENCES = ("seq", "sequence", "request", "prompt", "turn", "phase")  # outermost first
_POSITIONS = ("step", "pos", "position", "token")
_LAYER = Column("layer", 0, MOST_LAYERS - 1)
_ROUTED = Column("expert", SKIPPED, MOST_EXPERTS - 1)


def parse_long_csv(first: Header, body: Iterable[Lines]) -> Counts | Routes:
    if counts := _among(_COUNTS, first.names):
        columns = [_LAYER, Column("expert", 0, MOST_EXPERTS - 1), Column(counts[0], 0, grouped=True)]
        _, layer, expert, count = _read(first, body, columns)
        return counts_of_pairs(layer, expert, count.astype(np.float64), first.origin)
    return _routes(first, body) if _among(_POSITIONS, first.names) else _tally(first, body)


def _among(known: tuple[str, ...], names: list[str]) -> list[str]:
    return [name for name in known if name in names]


def _read(first: Header, body: Iterable[Lines], columns: list[Column]) -> NDArray[np.int64]:
    """[1 + columns, rows]: the number of each row's file among joined ones, then its cells."""
    example = ",".join(column.name for column in columns)
    chunks = []
    for lines in body:
        if _among(_COUNTS, lines.header.names) != _among(_COUNTS, first.names):
            raise lines.header.fault("this header has other columns than the file's first")
        if len(cells := read_cells(lines, columns, example)):
            chunks.append(np.vstack([np.full(len(cells), lines.header.part), cells.T]))
    if not chunks:
        raise InputError(f"{first.origin}: the file has a header but no rows.\nRecord it again.")
    return np.concatenate(chunks, axis=1)


def _tally(first: Header, body: Iterable[Lines]) -> Counts:
    """Rows that name no token are one use each."""
    cells = _read(first, body, [_LAYER, _ROUTED])
    _, layer, expert = cells[:, cells[-1] != SKIPPED]
    counts = counts_of_pairs(layer, expert, np.ones(len(layer)), first.origin)
    if np.ptp(counts.uses[counts.uses > 0]) == 0:
        raise first.fault(
            "every expert has as many rows as the others, and no column is named count, pos or step; "
            "give one of those names to the column of counts or of tokens"
        )
    return counts


def _routes(first: Header, body: Iterable[Lines]) -> Routes:
    keys = [Column(name, labels={}) for name in _among(_SEQUENCES + _POSITIONS, first.names)]
    slots = [Column("slot")] if "slot" in first.names else []
    part, layer, expert, *others = _read(first, body, [_LAYER, _ROUTED, *keys, *slots])
    place = dense_rank(*others[: len(keys)])
    # A token has each slot, and each expert, only once in a layer. A repeat belongs to another token.
    once = others[-1] if slots else np.where(expert == SKIPPED, -1 - np.arange(len(expert)), expert)
    token = number_tokens(part, place, dense_rank(layer, once))
    column = repeat_number(dense_rank(token, layer))
    if (top_k := int(column.max()) + 1) > MOST_TOP_K:
        raise first.fault(
            f"one token has {top_k:,} rows in a layer; if they are counts, name that column count"
        )
    routes, row = blank_routes(token, layer, top_k, len(expert), first.origin)
    routes.ids[row, token, column] = expert
    return routes
