"""Undoes gzip a piece at a time, so that a small file cannot ask for all the memory."""

import gzip
import io
import mmap
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from strata_compile.formats.errors import InputError
from strata_compile.formats.limits import MOST_GZIP_RATIO, MOST_JOINED_GZIP_BYTES, MOST_ZIPPED_BYTES

Data = bytes | mmap.mmap  # a file's contents

_MAGIC = b"\x1f\x8b"
_PIECE_BYTES = 256 << 10
_ANY_RATIO_BYTES = 16 << 20
_MOST_READS = 2 << 20


class _FewReads:
    """`gzip` reads padding a byte at a time, and empty parts give no bytes for another limit to count."""

    def __init__(self, file: io.BytesIO | mmap.mmap, origin: Path | str) -> None:
        self._file, self._origin, self._left = file, origin, _MOST_READS

    def read(self, size: int) -> bytes:
        self._left -= 1
        if not self._left:
            raise InputError(
                f"{self._origin} has megabytes of padding or of tiny gzip parts. Unzip it first."
            )
        return self._file.read(size)


def is_gzip(data: Data) -> bool:
    return data[: len(_MAGIC)] == _MAGIC


def unzipped(data: bytes, origin: Path | str, most_bytes: int) -> bytes:
    """The data itself, unless it is gzip."""
    return b"".join(unzipped_pieces(data, origin, most_bytes)) if is_gzip(data) else data


def unzipped_pieces(data: Data, origin: Path | str, most_bytes: int) -> Iterator[bytes]:
    if len(data) > MOST_ZIPPED_BYTES:
        raise InputError(f"{origin} is larger than {MOST_ZIPPED_BYTES >> 20} MiB, the limit for gzip.")
    too_large = f"{origin} unzips to more than {most_bytes >> 20:,} MiB, which is the limit"
    # The last four bytes state the size, which saves seconds of finding out. In a cut file they are noise.
    stated_bytes = min(int.from_bytes(data[-4:], "little"), len(data) * MOST_GZIP_RATIO)
    if stated_bytes > max(most_bytes, _ANY_RATIO_BYTES):
        raise InputError(f"{too_large}, or else it is cut short.")
    zipped = io.BytesIO(data) if isinstance(data, bytes) else data
    try:
        with gzip.GzipFile(fileobj=cast(IO[bytes], _FewReads(zipped, origin))) as file:
            while piece := file.read(_PIECE_BYTES):
                if file.tell() > most_bytes:
                    raise InputError(f"{too_large}.")
                if file.tell() > max(stated_bytes, MOST_JOINED_GZIP_BYTES):
                    raise InputError(
                        f"{origin} unzips to more than {MOST_JOINED_GZIP_BYTES >> 20} MiB, which is the "
                        "limit for gzip files that are joined or padded. Unzip it first."
                    )
                if file.tell() > max(_ANY_RATIO_BYTES, MOST_GZIP_RATIO * zipped.tell()):
                    raise InputError(
                        f"{origin} unzips to more than {MOST_GZIP_RATIO} times its size, which is the limit. "
                        "If that is right, unzip it first."
                    )
                yield piece
    except EOFError as error:
        raise InputError(f"{origin}: its gzip stream is cut short. Copy it again.") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{origin} cannot be unzipped ({error}). Copy it again.") from error
