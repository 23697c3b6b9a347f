"""What the ranks tell each other: JSON, with the bytes of its arrays after it."""

import json
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.kernels.batch import Mode
from strata_compile.runtime.model.steps import Batch, Bias, Draw, Feed

Order = list[Any]  # a rank, the name of what it is to do, and the arguments

_ARRAY = "array"


def pack(message: object) -> bytes:
    """Lists and tuples arrive as lists."""
    arrays = list[NDArray[Any]]()

    def stand_in(value: NDArray[Any] | np.generic) -> object:
        if isinstance(value, np.generic):
            return value.item()
        arrays.append(np.ascontiguousarray(value))
        return {_ARRAY: (value.dtype.str, value.shape)}

    text = json.dumps(message, default=stand_in, separators=(",", ":"))
    return b"".join([text.encode(), b"\n", *(each.data for each in arrays)])


def unpack(data: bytearray) -> Any:
    text_end = start = data.index(b"\n") + 1

    def restored(fields: dict[str, Any]) -> object:
        nonlocal start
        if _ARRAY not in fields:
            return fields
        dtype, shape = fields[_ARRAY]
        values = np.ndarray(shape, dtype, data, start).copy()  # which aligns it
        start += values.nbytes
        return values

    return json.loads(data[:text_end], object_hook=restored)


def pack_tokens(tokens: Sequence[int], draws: Sequence[Draw]) -> bytes:
    """With the logits that the draws asked for. The next step waits for this, so it is no JSON."""
    logits = (draw.logits_out.data for draw in draws if draw.logits_out is not None)
    return b"".join([array("i", tokens), *logits])


def unpack_tokens(data: bytearray, draws: Sequence[Draw]) -> list[int]:
    end = len(data)
    for draw in reversed(draws):
        if (logits := draw.logits_out) is not None:
            end -= logits.nbytes
            logits[:] = np.frombuffer(data, np.float32, len(logits), end)
    return array("i", data[:end]).tolist()


def batch_fields(batch: Batch, *, with_ngrams: bool) -> list[object]:
    feeds = [(feed.sequence, list(feed.tokens), feed.outputs) for feed in batch.feeds]
    ngram_rows = batch.read_ngrams() if with_ngrams and batch.read_ngrams else None
    options = batch.ahead, batch.goes_on, batch.looks_up
    return [int(batch.mode), feeds, batch.positions, batch.rows, ngram_rows, *options]


def batch_of(fields: list[Any], receive: Callable[[NDArray[np.uint8]], None]) -> Batch:
    mode, feeds, positions, rows, ngram_rows, ahead, goes_on, looks_up = fields
    feeds, read_ngrams = [Feed(*feed) for feed in feeds], None if ngram_rows is None else lambda: ngram_rows
    return Batch(Mode(mode), feeds, positions, rows, read_ngrams, ahead, goes_on, looks_up, receive)


def draw_fields(draw: Draw) -> dict[str, object]:
    """It makes the draw's mask."""
    return vars(draw) | {
        "seen": None if draw.seen is None or draw.repetition_penalty == 1 else np.packbits(draw.seen),
        "allowed": draw.allowed() if draw.allowed else None,
        "logits_out": draw.logits_out is not None,
    }


def draw_of(fields: dict[str, Any], vocabulary: int) -> Draw:
    seen, bias, allowed = fields["seen"], fields["bias"], fields["allowed"]
    own: dict[str, Any] = {
        "seen": None if seen is None else np.unpackbits(seen, count=vocabulary).view(np.bool_),
        "bias": None if bias is None else Bias(*bias),
        "allowed": None if allowed is None else lambda: allowed,
        "logits_out": np.empty(vocabulary, np.float32) if fields["logits_out"] else None,
    }
    return Draw(**fields | own)
