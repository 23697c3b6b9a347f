"""The files that `profile record` and `profile merge` write."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from strata_compile.formats.files import write_file
from strata_compile.formats.profiles.counts import Counts, dump_counts
from strata_compile.formats.profiles.trace import Trace

_OPENING = rb'\s*(\Z|seq,pos,layer,e0\b|\{"layers": \[\s*\{"layer": \d+, "heat"|\{"\d+,\d+": \d)'
_OPENING_BYTES = 4096


def write_trace(path: Path, sequences: Iterable[Trace]) -> None:
    """As a wide CSV."""
    text = io.BytesIO()
    for seq, trace in enumerate(sequences):
        ids = np.stack(list(trace.values()), axis=1)
        tokens, layers, top_k = ids.shape
        if not seq:
            text.write(",".join(["seq,pos,layer", *(f"e{k}" for k in range(top_k))]).encode() + b"\n")
        keys = np.full(tokens * layers, seq), np.arange(tokens).repeat(layers), np.tile(list(trace), tokens)
        np.savetxt(text, np.column_stack([*keys, ids.reshape(-1, top_k)]), "%d", ",")
    _write(path, text.getvalue())


def write_counts(path: Path, counts: Counts) -> None:
    """As JSON: by layer, or by pair where the model may have more experts, since a list would deny that."""
    layers = counts.named_layers or range(len(counts.uses))
    rows = {layer: counts.uses[layer].astype(np.int64) for layer in layers}
    if counts.states_experts:
        _write(path, dump_counts(rows))
    else:
        pairs = {f"{layer},{id_}": int(uses) for layer, row in rows.items() for id_, uses in enumerate(row)}
        _write(path, json.dumps(pairs).encode() + b"\n")


def is_written_here(path: Path) -> bool:
    """Whether the file is empty, or opens as one of these does."""
    with path.open("rb") as file:
        opening = file.read(_OPENING_BYTES)
    with suppress(zlib.error):  # it is not gzipped
        opening = zlib.decompressobj(wbits=31).decompress(opening, _OPENING_BYTES) or opening
    return bool(re.match(_OPENING, opening))


def _write(path: Path, data: bytes) -> None:
    write_file(path, gzip.compress(data, 6, mtime=0) if path.suffix.lower() == ".gz" else data)
