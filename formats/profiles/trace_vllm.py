"""vLLM's `routed_experts`: a `.npy` array [tokens, MoE layers, top_k], or base64 of one."""

import base64
import binascii
import io
import re
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.profiles.trace_rows import MAX_EXPERTS, MAX_LAYERS, MAX_TOP_K, SKIPPED, TraceRows

NPY_MAGIC = b"\x93NUMPY"
_BASE64_MAGIC = b"k05VTVBZ"
_FILLER = b"\0\xef\xbb\xbf\xff\xfe\"' \t\r\n"  # UTF-16's zeros, byte order marks, quotes and line breaks


def is_base64_npy(data: bytes) -> bool:
    return data[:256].translate(None, _FILLER).startswith(_BASE64_MAGIC)


def parse_base64(data: bytes, origin: Path) -> TraceRows:
    """Each of several joined texts has its own padding, so each is decoded by itself."""
    texts = re.split(b"(?=" + _BASE64_MAGIC + b")", data.translate(None, _FILLER))
    try:
        return parse_npy(b"".join(base64.b64decode(text, validate=True) for text in texts), origin)
    except binascii.Error as error:
        raise _bad(origin, f"its base64 is damaged or cut short ({error})") from error


def parse_npy(data: bytes, origin: Path) -> TraceRows:
    """Arrays that are joined with `cat` replay one after the other."""
    file = io.BytesIO(data)
    arrays = [_next_array(file, origin)]
    while file.tell() < len(data):
        arrays.append(_next_array(file, origin))
    if len({array.shape[1:] for array in arrays}) > 1:
        raise _bad(origin, "it joins arrays that differ in their layers or top-k")
    ids = np.concatenate(arrays)
    tokens, layers, top_k = ids.shape
    return TraceRows(
        np.arange(tokens).repeat(layers), np.tile(np.arange(layers), tokens), ids.reshape(-1, top_k)
    )


def _next_array(file: io.BytesIO, origin: Path) -> NDArray[np.int32]:
    try:
        array: NDArray[np.int64] = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, TypeError, SyntaxError, TokenError, MemoryError, OverflowError) as error:
        raise _bad(origin, f"the array is damaged or cut short ({error})") from error
    is_ids = array.dtype.kind in "iu" and array.ndim == 3
    if not is_ids or not 0 < array.shape[1] <= MAX_LAYERS or not 0 < array.shape[2] <= MAX_TOP_K:
        raise _bad(
            origin, f"it holds {array.dtype} {list(array.shape)}, not integers [tokens, layers, top_k]"
        )
    if array.size and not SKIPPED <= int(array.min()) <= int(array.max()) < MAX_EXPERTS:
        raise _bad(origin, f"its ids run from {array.min():,} to {array.max():,}")
    return array.astype(np.int32)


def _bad(origin: Path, fault: str) -> InputError:
    return InputError(
        f"{origin}: cannot use these routed experts: {fault}.\nSave vLLM's routed_experts again."
    )
