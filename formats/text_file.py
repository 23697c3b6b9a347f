"""Prose and code, from files as editors and shells save them."""

import json
import warnings

from strata_compile.formats.errors import InputError
from strata_compile.formats.gzipped import unzipped
from strata_compile.formats.limits import MOST_TEXT_BYTES


def decode_text(data: bytes, origin: str) -> str:
    """With plain line ends, and without byte order marks, which joining files leaves in the middle."""
    if len(data) > MOST_TEXT_BYTES:
        raise InputError(f"{origin} is larger than {MOST_TEXT_BYTES >> 20} MiB, the limit for a text.")
    data = unzipped(data, origin, MOST_TEXT_BYTES)
    try:
        text, guessed = data.decode(json.detect_encoding(data)), False
    except UnicodeDecodeError:
        text, guessed = data.decode("cp1252", errors="replace"), True
    if "\0" in text or text.startswith("%PDF-"):
        raise InputError(f"{origin} is not plain text: it starts with {data[:12]!r}.\nSave it as UTF-8 text.")
    if guessed:
        message = (
            f"{origin} is not Unicode, so it is read as Windows-1252. If it is not that, save it as UTF-8."
        )
        warnings.warn(message, stacklevel=2)
    text = plain_line_ends(text).replace("\ufeff", "").removesuffix("\x1a")
    if not text.strip():
        raise InputError(f"{origin} holds no text.")
    return text


def plain_line_ends(text: str) -> str:
    """CR CR LF is what Windows makes of a CRLF that is written in text mode."""
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
