"""Long CSVs: `layer` and `expert` among other columns, with a row for each routed expert or each count."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.profiles.counts import Counts, counts_of_pairs
from strata_compile.formats.profiles.csv_table import Column, Table, find_tables
from strata_compile.formats.profiles.trace_rows import (
    MAX_EXPERTS,
    MAX_LAYERS,
    MAX_TOP_K,
    SKIPPED,
    TraceRows,
    dense_rank,
    number_tokens,
    repeat_number,
)

_COUNTS = ("count", "counts", "heat", "uses", "hits", "frequency", "freq", "activations", "tokens", "n")
_SEQUENCES = ("seq", "sequence", "request", "prompt", "turn", "phase")  # outermost first
_POSITIONS = ("step", "pos", "position", "token")
_LAYER = Column("layer", 0, MAX_LAYERS - 1)
_ROUTED = Column("expert", SKIPPED, MAX_EXPERTS - 1)


def parse_long_csv(text: str, origin: Path) -> Counts | TraceRows | None:
    """None if the text has no header with `layer` and `expert`."""
    tables = find_tables(text, origin, lambda names: "expert" in names)
    if not tables:
        return None
    names = tables[0].names
    for table in tables:
        if _among(_COUNTS, table.names) != _among(_COUNTS, names):
            raise table.fault(table.header_line, "this header has other columns than the file's first")
    if counts := _among(_COUNTS, names):
        columns = [_LAYER, Column("expert", 0, MAX_EXPERTS - 1), Column(counts[0], 0, grouped=True)]
        _, layer, expert, count = _read(tables, columns)
        return counts_of_pairs(layer, expert, count.astype(np.float64), origin)
    return _routes(tables) if _among(_POSITIONS, names) else _tally(tables)


def _among(known: tuple[str, ...], names: list[str]) -> list[str]:
    return [name for name in known if name in names]


def _read(tables: list[Table], columns: list[Column]) -> NDArray[np.int64]:
    """[1 + columns, rows]: the number of each row's table, then its cells."""
    example = ",".join(column.name for column in columns)
    chunks = [
        np.vstack([np.full(len(cells), part), cells.T])
        for part, table in enumerate(tables)
        for cells in table.read(columns, example)
    ]
    if not chunks:
        raise InputError(f"{tables[0].origin}: the file has a header but no rows.\nRecord it again.")
    return np.concatenate(chunks, axis=1)


def _tally(tables: list[Table]) -> Counts:
    """Rows that name no token are one use each."""
    cells = _read(tables, [_LAYER, _ROUTED])
    _, layer, expert = cells[:, cells[-1] != SKIPPED]
    counts = counts_of_pairs(layer, expert, np.ones(len(layer)), tables[0].origin)
    if np.ptp(counts.uses[counts.uses > 0]) == 0:
        raise tables[0].fault(
            tables[0].header_line,
            "every expert has as many rows as the others, and no column is named count, pos or step; "
            "give one of those names to the column of counts or of tokens",
        )
    return counts


def _routes(tables: list[Table]) -> TraceRows:
    first = tables[0]
    keys = [Column(name, labels={}) for name in _among(_SEQUENCES + _POSITIONS, first.names)]
    slots = [Column("slot")] if "slot" in first.names else []
    part, layer, expert, *others = _read(tables, [_LAYER, _ROUTED, *keys, *slots])
    place = dense_rank(*others[: len(keys)])
    # A token has each slot, and each expert, only once in a layer. A repeat belongs to another token.
    once = others[-1] if slots else np.where(expert == SKIPPED, -1 - np.arange(len(expert)), expert)
    token = number_tokens(part, place, dense_rank(layer, once))
    row = dense_rank(token, layer)
    column = repeat_number(row)
    if column.max() >= MAX_TOP_K:
        raise first.fault(
            first.header_line,
            f"one token has {column.max() + 1:,} rows in a layer; if they are counts, name that column count",
        )
    tokens, layers = np.empty((2, row.max() + 1), np.int64)
    ids = np.full((len(tokens), column.max() + 1), SKIPPED, np.int32)
    tokens[row], layers[row], ids[row, column] = token, layer, expert
    return TraceRows(tokens, layers, ids)
