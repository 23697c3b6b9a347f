"""Text, from files as editors and shells save them."""

import csv
import json
from pathlib import Path

from strata_compile.formats.disk.gzipped import Data, unzipped
from strata_compile.formats.errors import InputError
from strata_compile.formats.limits import MOST_TEXT_BYTES


def encoding_of(data: Data) -> str:
    """UTF-8, with or without the byte order mark of Windows editors, UTF-16 as from PowerShell, or UTF-32."""
    return json.detect_encoding(data[:4])


def unicode_text(data: bytes, origin: Path | str) -> str:
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{origin}: line {line} is not Unicode text.\nSave it as UTF-8.") from error


def loose_text(data: Data) -> str:
    """For formats in which only comments and labels hold other than ASCII, so a code page does no harm."""
    return str(data, encoding_of(data), "replace")


def decode_text(data: bytes, origin: str) -> str:
    """Prose or code, with plain line ends, and without the byte order marks that joining files leaves."""
    if len(data) > MOST_TEXT_BYTES:
        raise InputError(f"{origin} is larger than {MOST_TEXT_BYTES >> 20} MiB, the limit for a text.")
    data = unzipped(data, origin, MOST_TEXT_BYTES)
    text = unicode_text(data, origin)
    if "\0" in text or text.startswith("%PDF-"):
        raise InputError(f"{origin} is not plain text: it starts with {data[:12]!r}.\nSave it as UTF-8 text.")
    text = plain_line_ends(text).replace("\ufeff", "").removesuffix("\x1a")
    if not text.strip():
        raise InputError(f"{origin} holds no text.")
    return text


def plain_line_ends(text: str) -> str:
    """CR CR LF is what Windows makes of a CRLF that is written in text mode."""
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def csv_delimiter(header: str) -> str:
    """`csv.Sniffer` takes ten times as long as reading a trace, and is misled by one tab among commas."""
    return max(",;\t|", key=header.count)


def csv_cells(line: str, delimiter: str) -> list[str]:
    """Empty if a cell is longer than `csv` allows, as in a file of another kind."""
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []
