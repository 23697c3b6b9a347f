"""A model's JSON, parsed only once it is known to take little time and memory."""

import json
from typing import Any

from strata_compile.formats.limits import MOST_CONFIG_BYTES, MOST_MODEL_JSON_VALUES
from strata_compile.formats.models.bounds import Tally, require_within
from strata_compile.formats.models.folder import Starts
from strata_compile.formats.models.head import Head, damaged
from strata_compile.formats.nesting import check_nesting

_NO_MARKS = bytes(set(range(256)) - set(b",:[{"))


def read_json(folder: Starts, name: str, most_bytes: int) -> dict[str, Any]:
    head = Head(folder, name, Tally())
    require_within(head.source, head.size, "bytes in this file", most_bytes)
    return parse_object(head.take(0, head.size), head.source)


def count_values(text: bytes) -> int:
    """No fewer than a parser would make objects for."""
    return len(text.translate(None, _NO_MARKS))


def parse_object(text: bytes, source: str) -> dict[str, Any]:
    require_within(source, count_values(text), "values in this file's JSON", MOST_MODEL_JSON_VALUES)
    if not text.isascii() or b"\\u" in text:  # one wide character makes a whole string four times as large
        require_within(source, len(text), "bytes of JSON that is not plain ASCII", MOST_CONFIG_BYTES)
    try:
        decoded = text.decode(json.detect_encoding(text))
    except ValueError as error:
        raise damaged(source, f"its JSON does not parse ({error})") from error
    check_nesting(decoded.encode(), source)
    try:
        value = json.loads(decoded)
    except ValueError as error:
        raise damaged(source, f"its JSON does not parse ({error})") from error
    if not isinstance(value, dict):
        raise damaged(source, "its JSON is not an object")
    return value
