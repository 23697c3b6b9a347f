"""Refuses JSON that is nested too deeply, before a parser recurses into it."""

from pathlib import Path

import numpy as np

from strata_compile.formats.errors import InputError
from strata_compile.formats.limits import MOST_NESTING

_PIECE_BYTES = 1 << 20
_PLAIN = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


def check_nesting(text: bytes, source: Path | str) -> None:
    """`text` is UTF-8. Brackets inside strings do not count."""
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _PLAIN)
    depth, quoted = 0, False
    for start in range(0, len(marks), _PIECE_BYTES):
        piece = np.frombuffer(marks[start : start + _PIECE_BYTES], np.uint8)
        in_string = np.logical_xor.accumulate(piece == ord('"')) ^ quoted
        depths = depth + np.cumsum(np.where(in_string, 0, _STEPS[piece]))
        if depths.max() > MOST_NESTING:
            raise InputError(f"{source} is nested more than {MOST_NESTING} levels deep, which is the limit.")
        depth, quoted = int(depths[-1]), bool(in_string[-1])
