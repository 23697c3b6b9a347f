"""The header of one GGUF file: its metadata and its table of tensors."""

import math
import struct
from dataclasses import dataclass

from strata_compile.formats.errors import InputError
from strata_compile.formats.model import align
from strata_compile.formats.models.folder import Starts
from strata_compile.formats.models.head import Head
from strata_compile.formats.models.tensor import Tensor
from strata_compile.formats.quant import TYPES_BY_ID

_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LONGEST_KEPT_ARRAY = 4096  # enough for a value per layer; longer ones belong to the tokenizer
_MAX_ENTRIES = 1 << 18
_MAX_DIMENSIONS = 4
_DEFAULT_ALIGNMENT = 32


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, object]  # without `vocabulary`, arrays of strings and very long arrays are None
    tensors: tuple[Tensor, ...]


@dataclass(frozen=True)
class _Entry:
    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int  # from the end of the header


def read_gguf_header(folder: Starts, name: str, *, vocabulary: bool = False) -> GgufHeader:
    head = Head(folder, name)
    parser = _Parser(head, vocabulary)
    tensor_count, key_count = parser.preamble()
    metadata = {parser.string(): parser.value() for _ in range(key_count)}
    entries = sorted((parser.entry() for _ in range(tensor_count)), key=lambda entry: entry.offset)

    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment <= 0 or alignment.bit_count() != 1:
        raise head.damaged(f"general.alignment is {alignment}, which is no power of two")
    return GgufHeader(metadata, _locate(head, name, entries, align(parser.position, alignment)))


def _locate(head: Head, file: str, entries: list[_Entry], data_start: int) -> tuple[Tensor, ...]:
    """Gives each entry its place in the file, and checks that it has the room."""
    starts = [data_start + entry.offset for entry in entries]
    tensors = []
    for entry, start, limit in zip(entries, starts, [*starts[1:], head.size], strict=False):
        type_name, size_bytes = _type_and_size(head, entry, limit - start)
        if start + size_bytes > limit:
            is_last = entry is entries[-1]
            raise head.cut_short(start + size_bytes) if is_last else head.damaged(f"{entry.name} overlaps")
        tensors.append(Tensor(entry.name, type_name, entry.shape, file, start, size_bytes))
    return tuple(tensors)


def _type_and_size(head: Head, entry: _Entry, room_bytes: int) -> tuple[str, int]:
    quant = TYPES_BY_ID.get(entry.type_id)
    if quant is None:
        # Forks add types of their own. The room ends with padding, which whole rows leave out.
        rows = max(math.prod(entry.shape[:-1]), 1)
        return f"TYPE_{entry.type_id}", max(room_bytes // rows, 1) * rows
    if entry.shape and entry.shape[-1] % quant.block_weights:
        raise head.damaged(f"rows of {entry.shape[-1]} in {entry.name} are not whole {quant.name} blocks")
    return quant.name, quant.size_bytes(math.prod(entry.shape))


class _Parser:
    def __init__(self, head: Head, vocabulary: bool) -> None:
        self._head = head
        self._vocabulary = vocabulary
        self.position = 0

    def preamble(self) -> tuple[int, int]:
        """The numbers of tensors and of metadata keys."""
        source = self._head.source
        if not self._head.data.startswith(b"GGUF"):
            raise InputError(
                f"{source}: this is not a GGUF file: it starts with {self._head.data[:8]!r}.\n"
                "Name a .gguf file, or a folder with config.json and .safetensors files."
            )
        _, version, tensor_count, key_count = self._integers("<IIQQ")
        if version not in (2, 3):
            kind = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
            raise InputError(
                f"{source}: this GGUF is {kind}; only little-endian versions 2 and 3 can be read.\n"
                "Convert the model again with a current llama.cpp."
            )
        if max(tensor_count, key_count) > _MAX_ENTRIES:
            raise self._head.damaged(f"it claims {tensor_count:,} tensors and {key_count:,} metadata keys")
        return tensor_count, key_count

    def string(self) -> str:
        (length,) = self._integers("<Q")
        return self._take(length).decode(errors="replace")

    def value(self) -> object:
        (kind,) = self._integers("<I")
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self._numbers(kind, 1)[0]
        kind, count = self._integers("<IQ")
        if kind == _STRING and self._vocabulary:
            self._head.check_end(self.position + 8 * count)
            return [self.string() for _ in range(count)]
        if kind == _STRING:
            self._skip_strings(count)
        elif count > _LONGEST_KEPT_ARRAY and not self._vocabulary:
            self._take(count * struct.calcsize(self._code(kind)))
        else:
            return self._numbers(kind, count)
        return None

    def entry(self) -> _Entry:
        name = self.string()
        (dimensions,) = self._integers("<I")
        if dimensions > _MAX_DIMENSIONS:
            raise self._head.damaged(f"tensor {name[:60]!r} claims {dimensions:,} dimensions")
        *innermost_first, type_id, offset = self._integers(f"<{dimensions}QIQ")
        return _Entry(name, tuple(reversed(innermost_first)), type_id, offset)

    def _skip_strings(self, count: int) -> None:
        """Vocabulary and merges make half a million strings, so this loop does no more than hop over them."""
        self._head.check_end(self.position + 8 * count)
        length_at = struct.Struct("<Q").unpack_from
        data, position = self._head.data, self.position
        for _ in range(count):
            try:
                position += 8 + length_at(data, position)[0]
            except (struct.error, OverflowError):
                self._head.read_to(position + 8)
                data = self._head.data
                position += 8 + length_at(data, position)[0]
        self._head.check_end(position)
        self.position = position

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self._head.damaged(f"its metadata has a value of unexpected type {kind}")
        return _NUMBERS[kind]

    def _numbers(self, kind: int, count: int) -> list[object]:
        layout = f"<{count}{self._code(kind)}"
        return list(struct.unpack(layout, self._take(struct.calcsize(layout))))

    def _integers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, length: int) -> bytes:
        start = self.position
        self.position += length
        self._head.read_to(self.position)
        return self._head.data[start : self.position]
