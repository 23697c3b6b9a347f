"""Columns of numbers from a CSV, however a person or a spreadsheet saved it."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError

MAX_WHOLE = 2**53  # cells pass through float64, since data frames write 3 as 3.0

_DELIMITERS = ",;\t|"
_LAYER_WORD = re.compile("layer")
_COMMENT = re.compile(r"```|#(?!n/a$|[a-z/0]+[!?]$)")  # Markdown's fence too, but not #N/A or #REF!
_INDEX_SUFFIX = re.compile(r"(?<=[a-z])[ _-](id|idx|index)$")
_GROUPED = re.compile(r"\d{1,3}([,' \u00a0\u202f\u2019]\d{3})+|\d{1,3}(\.\d{3}){2,}")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_CHUNK_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class Column:
    name: str
    lowest: int = -MAX_WHOLE
    highest: int = MAX_WHOLE
    blank: int | None = None  # what an empty cell stands for; None if it is a fault
    grouped: bool = False  # its numbers run into thousands, which a spreadsheet may set apart
    labels: dict[str, int] | None = None  # if text is allowed: the numbers given to it so far


@dataclass(frozen=True)
class Table:
    """A header and the lines under it. Files joined with `cat` make several."""

    origin: Path
    header_line: int
    delimiter: str
    names: list[str]
    text: str  # of the whole file, since a copy of the body may take hundreds of megabytes
    body: range

    def fault(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.origin}, line {line}: {cause}.\nCorrect the file, or record it again.")

    def read(self, columns: Sequence[Column], example: str) -> Iterator[NDArray[np.int64]]:
        """[rows, columns], in chunks that are not empty. `example` is a good header."""
        for column in columns:
            if (count := self.names.count(column.name)) != 1:
                cause = f"has {count} columns named" if count else "lacks the column"
                raise self.fault(
                    self.header_line, f"the header {cause} {column.name}; it should be {example}"
                )
        for line, chunk in self._chunks():
            cells = self._read_plain(chunk, columns)
            if len(cells := self._read_by_line(line, chunk, columns) if cells is None else cells):
                yield cells

    def _chunks(self) -> Iterator[tuple[int, str]]:
        """Whole lines, with the number of the line before them."""
        line, start = self.header_line, self.body.start
        while start < self.body.stop:
            stop = self.text.find("\n", start + _CHUNK_CHARACTERS, self.body.stop) + 1 or self.body.stop
            chunk = self.text[start:stop]
            yield line, chunk
            line, start = line + chunk.count("\n"), stop

    def _read_plain(self, chunk: str, columns: Sequence[Column]) -> NDArray[np.int64] | None:
        """Ten times as fast as by line, for nothing but good numbers. None for anything else."""
        fractions = "." in chunk
        if not chunk.strip() or (fractions and any(column.grouped for column in columns)):
            return None
        try:
            cells = np.loadtxt(
                io.StringIO(chunk),
                np.float64 if fractions else np.int64,
                delimiter=self.delimiter,
                quotechar='"',
                comments=None,
                ndmin=2,
            )
        except ValueError:
            return None
        if cells.shape[1] != len(self.names):
            return None
        cells = cells[:, [self.names.index(column.name) for column in columns]]
        lowest, highest = np.array([(column.lowest, column.highest) for column in columns]).T
        good = (cells >= lowest) & (cells <= highest) & (cells == np.floor(cells))
        return cells.astype(np.int64) if good.all() else None

    def _read_by_line(self, line: int, chunk: str, columns: Sequence[Column]) -> NDArray[np.int64]:
        """Passes over comments, empty rows and columns of text, and names the line of any fault."""
        places = [self.names.index(column.name) for column in columns]
        fewest_cells, most_cells = max(places) + 1, len(self.names)
        reader = csv.reader(io.StringIO(chunk), delimiter=self.delimiter, skipinitialspace=True)
        rows = []
        try:
            for cells in reader:
                if not "".join(cells).strip() or _COMMENT.match(cells[0]):
                    continue
                if len(cells) < fewest_cells or "".join(cells[most_cells:]).strip():
                    raise ValueError(f"the row has {len(cells)} cell(s), but the header has {most_cells}")
                rows.append([_number(cells[at].strip(), of) for at, of in zip(places, columns, strict=True)])
        except (ValueError, csv.Error) as error:
            raise self.fault(line + reader.line_num, str(error)) from error
        return np.array(rows, np.int64).reshape(-1, len(columns))


def plain_text(data: bytes) -> str:
    """In lower case and with plain line ends. Joining files leaves byte order marks in the middle."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace").replace("\ufeff", "")
    else:  # marks go first, as one of them would double the size of the text
        text = data.replace(codecs.BOM_UTF8, b"").decode(errors="replace")
    while "\r\n" in text:
        text = text.replace("\r\n", "\n")
    return text.replace("\r", "\n").replace("\x1a", "").lower()


def find_tables(text: str, origin: Path, is_header: Callable[[list[str]], bool]) -> list[Table]:
    """Those with a column `layer`, whose names also satisfy `is_header`."""
    headers = [header for header in _headers(text) if is_header(header[-1])]
    ends = [start for start, *_ in headers[1:]] + [len(text)]
    tables, line, counted = [], 1, 0
    for (start, stop, delimiter, names), end in zip(headers, ends, strict=False):
        line, counted = line + text.count("\n", counted, start), start
        tables.append(Table(origin, line, delimiter, names, text, range(stop + 1, end)))
    return tables


def _headers(text: str) -> Iterator[tuple[int, int, str, list[str]]]:
    """Each header's start and stop within the text, its delimiter and its names."""
    stop = 0
    while match := _LAYER_WORD.search(text, stop):
        start, stop = text.rfind("\n", 0, match.start()) + 1, text.find("\n", match.end())
        stop = len(text) if stop < 0 else stop
        # A file that lacks its last line end leaves a row glued to the next file's header.
        if glued := re.match(r'[-\d,;\t|." ]*\d"?(?="?[a-z])', text[start:stop]):
            start += glued.end()
        line = text[start:stop]
        delimiter = max(_DELIMITERS, key=line.count)
        # NumPy writes "# seq".
        names = [_INDEX_SUFFIX.sub("", name.strip('#" \t\u00a0')) for name in line.split(delimiter)]
        if "layer" in names:
            yield start, stop, delimiter, names


def _number(cell: str, column: Column) -> int:
    if not cell and column.blank is not None:
        return column.blank
    if column.grouped and _AMBIGUOUS.fullmatch(cell):
        raise ValueError(f"{column.name} is {cell}, whose point may mark thousands or decimals; drop it")
    try:
        value = float(re.sub(r"\D", "", cell) if column.grouped and _GROUPED.fullmatch(cell) else cell)
    except ValueError:
        if column.labels is not None and cell:
            return column.labels.setdefault(cell, len(column.labels) - MAX_WHOLE)
        value = np.nan
    if not value.is_integer():
        raise ValueError(f"{column.name} is {cell[:30]!r}, which is not a whole number")
    if not column.lowest <= value <= column.highest:
        raise ValueError(f"{column.name} is {cell[:30]}, outside {column.lowest:,} to {column.highest:,}")
    return int(value)
