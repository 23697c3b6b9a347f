"""Counts of how often each expert was routed to, as JSON: {"layers": [{"layer": 0, "heat": [...]}, ...]}."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError


def dump_counts(uses: Mapping[int, NDArray[np.int64]]) -> bytes:
    lines = [json.dumps({"layer": layer, "heat": row.tolist()}) for layer, row in uses.items()]
    return ('{"layers": [\n' + ",\n".join(lines) + "\n]}\n").encode()


def parse_counts(data: bytes, origin: Path) -> NDArray[np.float64] | None:
    """[listed layers, experts] by rising layer, or None if the data is not JSON. Other keys are ignored."""
    try:
        text = data.decode(json.detect_encoding(data)).lstrip("\ufeff \t\r\n")
    except UnicodeDecodeError:
        return None
    if not text.startswith("{") or "\0" in text:
        return None
    try:
        layers = json.loads(text)["layers"]
        rows = {int(layer.get("layer", position)): layer["heat"] for position, layer in enumerate(layers)}
        counts = np.array([rows[number] for number in sorted(rows)], np.float64)
    except json.JSONDecodeError as error:
        raise _bad(origin, f"it is not valid JSON ({error})") from error
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise _bad(
            origin, 'it needs "layers", each with a "heat" list of numbers, all of one length'
        ) from error
    if len(rows) < len(layers):
        raise _bad(origin, "it lists a layer twice")
    if counts.ndim != 2 or not (np.isfinite(counts) & (counts >= 0)).all() or not counts.any():
        raise _bad(origin, "its counts must be lists of numbers from 0 up, and not all zero")
    return counts


def _bad(origin: Path, fault: str) -> InputError:
    return InputError(f"{origin}: cannot use these counts: {fault}.\nSave the profile again.")
