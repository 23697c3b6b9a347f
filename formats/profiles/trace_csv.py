"""Wide CSV traces: `seq,pos,layer,e0,e1,…`, a row for each token in each layer."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from strata_compile.formats.errors import InputError
from strata_compile.formats.limits import MOST_EXPERTS, MOST_LAYERS, MOST_TOP_K
from strata_compile.formats.profiles.csv_table import Column, read_cells
from strata_compile.formats.profiles.csv_text import Header, Lines
from strata_compile.formats.profiles.numbering import dense_rank, number_tokens
from strata_compile.formats.profiles.trace import SKIPPED, Routes, routes_of_rows

_KEYS = (Column("seq"), Column("pos"), Column("layer", 0, MOST_LAYERS - 1))
_ID_COLUMN = re.compile(r"e\d{1,3}")


def parse_wide_csv(body: Iterable[Lines], origin: Path) -> Routes:
    keys, ids = [], []
    for lines in body:
        if len(cells := read_cells(lines, [*_KEYS, *_id_columns(lines.header)], "seq,pos,layer,e0,e1,…")):
            keys.append(np.vstack([np.full(len(cells), lines.header.part), cells[:, : len(_KEYS)].T]))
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
    token = number_tokens(parts, dense_rank(seq, pos), layer)
    return routes_of_rows(token, layer, np.concatenate(ids), origin)


def _id_columns(header: Header) -> list[Column]:
    names = sorted(filter(_ID_COLUMN.fullmatch, header.names), key=lambda name: int(name[1:]))
    if len(names) > MOST_TOP_K:
        raise header.fault(f"the header has {len(names)} experts a token, and the limit is {MOST_TOP_K}")
    return [Column(name, SKIPPED, MOST_EXPERTS - 1, blank=SKIPPED) for name in names]
