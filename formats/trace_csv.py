"""Wide CSV traces: `seq,pos,layer,e0,e1,…`, a row for each token in each layer."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.trace_rows import (
    MAX_EXPERTS,
    MAX_LAYERS,
    SKIPPED,
    TraceRows,
    dense_rank,
    repeat_number,
)

_KEYS = ("seq", "pos", "layer")
_DELIMITERS = ",;\t|"
_LAYER_WORD = re.compile("layer")
_ID_COLUMN = re.compile(r"e\d{1,3}")
_COMMENT = re.compile(r"#(?!n/a$|[a-z/0]+[!?]$)")  # not a spreadsheet's #N/A or #REF!
_MAX_KEY = 2**53  # cells pass through float64, since data frames write 3 as 3.0
_ADVICE = "Correct the file, or record the trace again."


@dataclass(frozen=True)
class _Table:
    """A header and the lines under it. Files joined with `cat` make several."""

    origin: Path
    header_line: int
    delimiter: str
    names: list[str]
    body: str

    @property
    def wanted(self) -> list[str]:
        ids = (name for name in self.names if _ID_COLUMN.fullmatch(name))
        return [*_KEYS, *sorted(ids, key=lambda name: int(name[1:]))]

    def fault(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.origin}, line {line}: {cause}.\n{_ADVICE}")


def parse_wide_csv(data: bytes, origin: Path) -> TraceRows | None:
    """None if the data has no header with `layer` and `e0`."""
    parts = [_read(table) for table in _tables(_text(data), origin)]
    if not parts:
        return None
    parts = [part for part in parts if len(part)]
    if not parts:
        raise InputError(f"{origin}: the trace has a header but no rows.\nRecord it again, with some tokens.")
    if len(top_ks := sorted({part.shape[1] - len(_KEYS) for part in parts})) > 1:
        raise InputError(
            f"{origin}: the file joins traces of {top_ks[0]} and {top_ks[-1]} experts a token.\n"
            "Join only traces of one model."
        )
    cells = np.concatenate(parts)
    seq, pos, layer = cells[:, : len(_KEYS)].T
    part = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    return TraceRows(_tokens(part, dense_rank(seq, pos), layer), layer, cells[:, len(_KEYS) :])


def _tokens(part: NDArray[np.int64], place: NDArray[np.int64], layer: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each row's token. Where a place recurs in a layer, joined traces each count from the start."""
    if not repeat_number(dense_rank(place, layer)).any():
        return place
    return dense_rank(part, repeat_number(dense_rank(part, place, layer)), place)


def _text(data: bytes) -> str:
    """In lower case and with plain line ends. Joining files leaves byte order marks in the middle."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8", errors="replace")
    return re.sub(r"\r+\n?", "\n", text.replace("\ufeff", "").replace("\x1a", "")).lower()


def _tables(text: str, origin: Path) -> Iterator[_Table]:
    headers = list(_headers(text))
    ends = [start for start, *_ in headers[1:]] + [len(text)]
    line, counted = 1, 0
    for (start, stop, delimiter, names), end in zip(headers, ends, strict=False):
        line, counted = line + text.count("\n", counted, start), start
        yield _Table(origin, line, delimiter, names, text[stop + 1 : end])


def _headers(text: str) -> Iterator[tuple[int, int, str, list[str]]]:
    """Each header's start and stop within the text, its delimiter and its names."""
    stop = 0
    while match := _LAYER_WORD.search(text, stop):
        start, stop = text.rfind("\n", 0, match.start()) + 1, text.find("\n", match.end())
        stop = len(text) if stop < 0 else stop
        # A file that lacks its last line end leaves a row glued to the next file's header.
        if glued := re.match(r'[-\d,;\t|." ]*\d"?(?="?seq)', text[start:stop]):
            start += glued.end()
        line = text[start:stop]
        delimiter = max(_DELIMITERS, key=line.count)
        names = [name.strip('#" \t') for name in line.split(delimiter)]  # NumPy writes "# seq"
        if "layer" in names and "e0" in names:
            yield start, stop, delimiter, names


def _read(table: _Table) -> NDArray[np.int64]:
    """[rows, 3 + top_k] of seq, pos, layer and the ids."""
    for name in table.wanted:
        if (count := table.names.count(name)) != 1:
            cause = f"has {count} columns named {name}" if count else f"lacks the column {name}"
            raise table.fault(table.header_line, f"the header {cause}; it should be seq,pos,layer,e0,e1,…")
    cells = _read_plain(table)
    return _read_by_line(table) if cells is None else cells


def _limits(name: str) -> tuple[int, int]:
    """The lowest and highest value of a column."""
    if name == "layer":
        return 0, MAX_LAYERS - 1
    return (-_MAX_KEY, _MAX_KEY) if name in _KEYS else (SKIPPED, MAX_EXPERTS - 1)


def _read_plain(table: _Table) -> NDArray[np.int64] | None:
    """Ten times as fast as by line, for a table of nothing but good numbers. None for any other."""
    if not table.body.strip():
        return None
    try:
        cells = np.loadtxt(
            io.StringIO(table.body), delimiter=table.delimiter, quotechar='"', comments=None, ndmin=2
        )
    except ValueError:
        return None
    if cells.shape[1] != len(table.names):
        return None
    cells = cells[:, [table.names.index(name) for name in table.wanted]]
    lowest, highest = np.array([_limits(name) for name in table.wanted]).T
    good = (cells >= lowest) & (cells <= highest) & (cells == np.floor(cells))
    return cells.astype(np.int64) if good.all() else None


def _read_by_line(table: _Table) -> NDArray[np.int64]:
    """Passes over comments, empty rows and columns of text, and names the line of any fault."""
    columns = [(name, table.names.index(name), *_limits(name)) for name in table.wanted]
    fewest_cells = max(at for _, at, _, _ in columns) + 1
    reader = csv.reader(io.StringIO(table.body), delimiter=table.delimiter, skipinitialspace=True)
    rows = []
    try:
        for cells in reader:
            if not "".join(cells).strip() or _COMMENT.match(cells[0]):
                continue
            if len(cells) < fewest_cells or "".join(cells[len(table.names) :]).strip():
                raise ValueError(f"the row has {len(cells)} cell(s), but the header has {len(table.names)}")
            rows.append([_number(cells[at], name, lowest, highest) for name, at, lowest, highest in columns])
    except (ValueError, csv.Error) as error:
        raise table.fault(table.header_line + reader.line_num, str(error)) from error
    return np.array(rows, np.int64).reshape(-1, len(columns))


def _number(cell: str, name: str, lowest: int, highest: int) -> int:
    try:
        value = float(cell)
    except ValueError:
        if name not in _KEYS and not cell.strip():
            return SKIPPED
        value = np.nan
    if not value.is_integer():
        raise ValueError(f"{name} is {cell[:30]!r}, which is not a whole number")
    if not lowest <= value <= highest:
        raise ValueError(f"{name} is {cell.strip()[:30]}, outside {lowest:,} to {highest:,}")
    return int(value)
