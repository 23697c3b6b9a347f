"""Wide CSV traces: `seq,pos,layer,e0,e1,…`, a row for each token in each layer."""

import re
from pathlib import Path

import numpy as np

from strata_compile.formats.errors import InputError
from strata_compile.formats.profiles.csv_table import Column, Table, find_tables
from strata_compile.formats.profiles.trace_rows import (
    MAX_EXPERTS,
    MAX_LAYERS,
    SKIPPED,
    TraceRows,
    dense_rank,
    number_tokens,
)

_KEYS = (Column("seq"), Column("pos"), Column("layer", 0, MAX_LAYERS - 1))
_ID_COLUMN = re.compile(r"e\d{1,3}")


def parse_wide_csv(text: str, origin: Path) -> TraceRows | None:
    """None if the text has no header with `layer` and `e0`."""
    tables = find_tables(text, origin, lambda names: "e0" in names)
    if not tables:
        return None
    keys, ids = [], []
    for part, table in enumerate(tables):
        for cells in table.read([*_KEYS, *_id_columns(table)], "seq,pos,layer,e0,e1,…"):
            keys.append(np.vstack([np.full(len(cells), part), cells[:, : len(_KEYS)].T]))
            ids.append(cells[:, len(_KEYS) :].astype(np.int32))
    if not ids:
        raise InputError(f"{origin}: the trace has a header but no rows.\nRecord it again, with some tokens.")
    if len(top_ks := sorted({chunk.shape[1] for chunk in ids})) > 1:
        raise InputError(
            f"{origin}: the file joins traces of {top_ks[0]} and {top_ks[-1]} experts a token.\n"
            "Join only traces of one model."
        )
    parts, seq, pos, layer = np.concatenate(keys, axis=1)
    keys.clear()
    return TraceRows(number_tokens(parts, dense_rank(seq, pos), layer), layer, np.concatenate(ids))


def _id_columns(table: Table) -> list[Column]:
    names = sorted(filter(_ID_COLUMN.fullmatch, table.names), key=lambda name: int(name[1:]))
    return [Column(name, SKIPPED, MAX_EXPERTS - 1, blank=SKIPPED) for name in names]
