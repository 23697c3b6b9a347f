"""Prose and code, from files as editors and shells save them."""

import gzip
import json
import re
import warnings
import zlib

from strata_compile.formats.errors import InputError


def decode_text(data: bytes, origin: str) -> str:
    """With plain line ends, and without byte order marks, which joining files leaves in the middle."""
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, OSError, zlib.error) as error:
        raise InputError(f"{origin}: cannot unzip the text ({error}). Copy it again.") from error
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
    text = re.sub(r"\r+\n|\r", "\n", text).replace("\ufeff", "").removesuffix("\x1a")
    if not text.strip():
        raise InputError(f"{origin} holds no text.")
    return text
