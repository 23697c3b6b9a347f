"""A CSV's headers and the lines under them, a piece at a time, since a trace may be a gigabyte."""

import codecs
import csv
import io
import re
from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from strata_compile.formats.disk.gzipped import Data
from strata_compile.formats.disk.text_file import csv_cells, csv_delimiter, encoding_of
from strata_compile.formats.errors import InputError
from strata_compile.formats.limits import MOST_CSV_COLUMNS, MOST_CSV_LINE, MOST_JOINED_FILES
from strata_compile.formats.profiles.model_names import NAME_KEYS, tidy_names
from strata_compile.formats.profiles.narrow import release_pages

_INDEX_SUFFIX = re.compile(r"(?<=[a-z])[ _-](id|idx|index)$")
# Not within a sentence or a tensor's name, which every row may have, since sniffing is slow.
_LAYER = re.compile(r"layer(?<![a-z._]layer)(?<![a-z] layer)(?:[ _-](?:id|idx|index))?(?![\w.]| [a-z])")
_GLUED_ROW = re.compile(r'[-\d,;\t|." ]*\d"?(?="?[a-z])')
# As in `# model=a.gguf arch=qwen3moe` or `Model: Qwen3 30B`, which a spreadsheet may quote or cut in cells.
_MODEL_NOTE = re.compile(
    r'model(?<![\w./-]model)(?:[ _](?:name|id|path))?"? {0,8}[=:][ \t,;"]{0,8}'
    r'([^\n,;\t|"=]{1,256}?)(?= +\w+[=:]|[\n,;\t|"]|$)'
)
_PIECE_BYTES = 1 << 20
_SAMPLE_ROWS = 64


@dataclass(frozen=True)
class Header:
    """A line that names `layer`. Files joined with `cat` have several."""

    origin: Path
    part: int  # how many come before it
    line: int
    delimiter: str
    names: list[str]

    def fault(self, cause: str, line: int | None = None) -> InputError:
        return _fault(self.origin, line or self.line, cause)


@dataclass(frozen=True)
class Lines:
    """Whole lines in lower case, or none."""

    header: Header
    before: int  # the number of the line before them
    text: str

    def sample(self) -> Iterator[tuple[str, str]]:
        """The column and the text of each cell in the first few rows, unless it is empty."""
        rows = (row for row in self.text.split("\n", _SAMPLE_ROWS)[:_SAMPLE_ROWS] if not row.startswith("#"))
        with suppress(csv.Error):  # whoever reads the cells names the fault
            for cells in csv.reader(rows, delimiter=self.header.delimiter, skipinitialspace=True):
                if len(cells) > 1:
                    named = zip(self.header.names, map(str.strip, cells), strict=False)
                    yield from ((name, cell) for name, cell in named if cell)


class ModelNotes:
    """Gathers what a CSV calls its model: above a header, in a comment, or in a column."""

    def __init__(self) -> None:
        self.names: tuple[str, ...] = ()

    def read_text(self, text: str) -> None:
        self.names = tidy_names([*self.names, *_MODEL_NOTE.findall(text)])

    def read_lines(self, lines: Lines) -> Lines:
        if "#" in lines.text:
            self.read_text("\n".join(re.findall(r'(?m)^"?#.*', lines.text)))
        if key := next((key for key in NAME_KEYS if key in lines.header.names), None):
            cells = (cell for name, cell in lines.sample() if name == key and not cell.isdecimal())
            self.names = tidy_names([*self.names, *cells])
        return lines


def first_header(data: Data, origin: Path, keys: Set[str]) -> Header | None:
    """The first that names any of `keys`. Only the opening is searched, as the file may be anything."""
    text = next(_decoded(data), "")
    for start, _, delimiter, names in _headers(text, keys):
        return Header(origin, 0, text.count("\n", 0, start) + 1, delimiter, names)
    return None


def lines_under(data: Data, origin: Path, key: str, notes: ModelNotes) -> Iterator[Lines]:
    """All that follows the headers that name `key`."""
    header, parts = None, 0
    for before, text in _whole_lines(data, origin):
        position = 0
        for start, end, delimiter, names in _headers(text, {key}):
            if header:
                yield notes.read_lines(Lines(header, before, text[position:start]))
            else:
                notes.read_text(text[:start])
            before += text.count("\n", position, start) + 1
            header, parts, position = Header(origin, parts, before, delimiter, names), parts + 1, end + 1
            if parts > MOST_JOINED_FILES:
                raise header.fault(f"the file has more than {MOST_JOINED_FILES:,} headers, the limit")
        if header:
            yield notes.read_lines(Lines(header, before, text[position:]))


def _decoded(data: Data) -> Iterator[str]:
    """In lower case, with plain line ends. Joining files leaves byte order marks in the middle."""
    characters = codecs.getincrementaldecoder(encoding_of(data))("replace")
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    for start in range(0, len(data), _PIECE_BYTES):
        text = decoder.decode(data[start : start + _PIECE_BYTES], start + _PIECE_BYTES >= len(data))
        release_pages(data)
        yield text.replace("\ufeff", "").replace("\x1a", "").lower()


def _whole_lines(data: Data, origin: Path) -> Iterator[tuple[int, str]]:
    """Pieces, each with the number of lines before it."""
    before, rest = 0, ""
    for piece in _decoded(data):
        text = rest + piece
        if len(text) > MOST_CSV_LINE and text.find("\n", 0, MOST_CSV_LINE + 1) < 0:
            raise _fault(origin, before + 1, f"it has more than {MOST_CSV_LINE:,} characters, the limit")
        lines, end, rest = text.rpartition("\n")
        yield before, lines + end
        before += text.count("\n")
    yield before, rest


def _headers(text: str, keys: Set[str]) -> Iterator[tuple[int, int, str, list[str]]]:
    """Each one's start and end within the text, its delimiter and its names."""
    end = 0
    while found := _LAYER.search(text, end):
        start, end = text.rfind("\n", 0, found.start()) + 1, text.find("\n", found.end())
        end = len(text) if end < 0 else end
        if not any(key in text[start:end] for key in keys):
            continue
        # A file that lacks its last line end leaves a row glued to the next file's header.
        if glued := _GLUED_ROW.match(text, start, end):
            start = glued.end()
        delimiter = csv_delimiter(line := text[start:end])
        if len(cells := csv_cells(line, delimiter)) <= MOST_CSV_COLUMNS:
            # NumPy writes "# seq".
            names = [_INDEX_SUFFIX.sub("", name.strip('#" \t\u00a0')) for name in cells]
            if "layer" in names and not keys.isdisjoint(names):
                yield start, end, delimiter, names


def _fault(origin: Path, line: int, cause: str) -> InputError:
    return InputError(f"{origin}, line {line}: {cause}.\nCorrect the file, or record it again.")
