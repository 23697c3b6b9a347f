"""Which format a profile is in, going by its content alone."""

import gzip
import mmap
import re
import zlib
from collections.abc import Callable
from pathlib import Path

from strata_compile.formats.errors import InputError
from strata_compile.formats.files import read_file
from strata_compile.formats.profiles.counts import Counts
from strata_compile.formats.profiles.csv_table import plain_text
from strata_compile.formats.profiles.long_csv import parse_long_csv
from strata_compile.formats.profiles.profile_json import parse_json
from strata_compile.formats.profiles.ranks import STRP_MAGIC, Ranks, parse_strp
from strata_compile.formats.profiles.trace_csv import parse_wide_csv
from strata_compile.formats.profiles.trace_mct import MCT_MAGIC, parse_mct
from strata_compile.formats.profiles.trace_rows import TraceRows
from strata_compile.formats.profiles.trace_strata import parse_routing_dump
from strata_compile.formats.profiles.trace_vllm import NPY_MAGIC, is_base64_npy, parse_base64, parse_npy

Contents = Ranks | Counts | TraceRows

_GZIP_MAGIC = b"\x1f\x8b"
_GGUF_MAGIC = b"GGUF"
# Files that are recognised only to say why they will not do.
_REFUSED = {
    # The number of entries, the length of the first one's name, and that name.
    rb"..\0\0.\0\0\0[\w.]+\.weight": "this imatrix is in llama.cpp's older .dat format, which has no counts "
    "of experts.\nRun llama-imatrix again, with an output name that ends in .gguf.",
    rb"\x80.\x8a\x0a": "this .pt file is in torch's format from before version 1.6.\n"
    "Load it, and save it again with a current torch.save.",
}


def read_contents(path: Path, what: str, experts: int | None) -> Contents:
    """A GGUF is mapped, not read: little of it is needed, and it may be a whole model, given by mistake."""
    try:
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(_GGUF_MAGIC)) == _GGUF_MAGIC:
                    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                        return _imatrix(mapped, path)
    except OSError as error:
        raise InputError(f"{path}: cannot read the {what}: {error.strerror}.") from error
    return parse_contents(read_file(path, what), path, experts)


def parse_contents(data: bytes, origin: Path, experts: int | None) -> Contents:
    if data.startswith(_GZIP_MAGIC):
        data = _gunzip(data, origin)
    for pattern, refusal in _REFUSED.items():
        if re.match(pattern, data, re.DOTALL):
            raise InputError(f"{origin}: {refusal}")
    for magic, parse in _BY_MAGIC.items():
        if data.startswith(magic):
            return parse(data, origin)
    if is_base64_npy(data):
        return parse_base64(data, origin)
    if contents := parse_routing_dump(data, origin, experts) or parse_json(data, origin):
        return contents
    found = f"it starts with {data[:24]!r}" if data else "it is empty"
    text = plain_text(data)
    del data  # a long trace is hundreds of megabytes
    if contents := parse_wide_csv(text, origin) or parse_long_csv(text, origin):
        return contents
    raise InputError(
        f"{origin} is not a profile or a trace: {found}.\n"
        "Give a CSV whose header has layer,expert or seq,pos,layer,e0,e1,…; JSON counts; an imatrix GGUF; "
        "or the routing that Strata, llama.cpp, SGLang or vLLM records."
    )


def _imatrix(data: bytes | mmap.mmap, origin: Path) -> Counts:
    from strata_compile.formats.profiles.counts_imatrix import parse_imatrix  # which imports gguf

    return parse_imatrix(data, origin)


def _pt(data: bytes, origin: Path) -> Counts:
    from strata_compile.formats.profiles.counts_pt import parse_pt  # which imports zipfile and pickle

    return parse_pt(data, origin)


_BY_MAGIC: dict[bytes, Callable[[bytes, Path], Contents]] = {
    STRP_MAGIC: parse_strp,
    MCT_MAGIC: parse_mct,
    NPY_MAGIC: parse_npy,
    _GGUF_MAGIC: _imatrix,
    b"PK\3\4": _pt,
}


def _gunzip(data: bytes, origin: Path) -> bytes:
    try:
        return gzip.decompress(data)
    except (EOFError, OSError, zlib.error) as error:
        cut = isinstance(error, EOFError)
        fault = "its gzip stream is cut short" if cut else f"it cannot be unzipped ({error})"
        raise InputError(f"{origin}: the profile is damaged: {fault}. Copy or record it again.") from error
