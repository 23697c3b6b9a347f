"""Attention's tasks: appending to the paged KV cache, and taking a tile of queries through its pages."""

from typing import Any

import numpy as np

from strata_compile.formats.dtypes.kv_types import KV_BLOCK
from strata_compile.formats.graph.caches import cached_head_dim
from strata_compile.formats.graph.operators import Attend
from strata_compile.formats.kernels.batch import MOST_SEQUENCES, PAGE_TOKENS
from strata_compile.runtime.cpu.experts.tasks import OWN_BYTES
from strata_compile.runtime.cpu.instructions import ROW_BYTES, are_of_one_sequence, cache_at, row_at
from strata_compile.runtime.cpu.kernels.attention_kernel import MOST_LANES, PEAK_AT, SUMS_AT, TOTALS_AT
from strata_compile.runtime.cpu.kernels.sparse_kernels import LIST_BYTES
from strata_compile.runtime.cpu.operators.halves import from_half, to_halves
from strata_compile.runtime.cpu.threads.native import (
    bytes_at,
    call,
    clear_floats,
    copy_floats,
    floats_at,
    longs_at,
    native,
    shorts_at,
)

_MOST_QUERIES = 32  # of a task, so that they stay in L1 beside a page
_APPENDED_ROWS = 32  # of a task: their keys share cache lines


def is_listed(attend: Attend) -> bool:
    """Whether sparse_attention.py serves it."""
    return attend.blocks is not None or attend.value is None


def choose_tile(attend: Attend, threads: int) -> tuple[int, int]:
    """A task's rows and heads. A group is split only as far as one token needs to keep all threads busy."""
    group = attend.heads // attend.kv_heads
    most = min(_MOST_QUERIES, (OWN_BYTES - LIST_BYTES) // (SUMS_AT + 8 * cached_head_dim(attend)))
    divisors = [n for n in range(1, min(group, most) + 1) if not group % n]
    heads = max((n for n in divisors if attend.heads // n >= threads), default=1)
    return (min(most, group) if is_listed(attend) else most) // heads, heads


@native
def append_tasks(o: Any) -> tuple[int, int]:
    """How many, and the bytes of each."""
    cache = cache_at(o["cache"])
    tasks = cache["kv_heads"] * -(-o["rows"] // _APPENDED_ROWS)
    return tasks, 8 * cache["head_dim"] * min(o["rows"], _APPENDED_ROWS)


@native
def append(o: Any, task: int, own: int) -> None:
    cache = cache_at(o["cache"])
    tile, head = divmod(task, cache["kv_heads"])
    size, padded = cache["head_dim"], cache["padded_dim"]
    for row in range(tile * _APPENDED_ROWS, min((tile + 1) * _APPENDED_ROWS, o["rows"])):
        place, offset = row_at(cache["batch"] + row * ROW_BYTES), 4 * size * (row * cache["kv_heads"] + head)
        index, within = divmod(place["position"], PAGE_TOKENS)
        page = head_page(cache, place["sequence"], index, head)
        if cache["is_latent"]:
            _append_latent(cache, o["y"] + offset, o["z"] + 4 * row * cache["turned_dim"], page, within, own)
            continue
        if cache["bits"] < 16:
            _append_codes(cache, o["y"] + offset, o["z"] + offset, page, within, own)
            continue
        to_halves(o["z"] + offset, page + 2 * padded * (PAGE_TOKENS + within), size)
        if cache["is_sparse"]:  # its keys are rows too
            clear_floats(page + 2 * padded * within, padded // 2)
            to_halves(o["y"] + offset, page + 2 * padded * within, size)
        else:
            to_halves(o["y"] + offset, own, size)
            for i in range(size):
                shorts_at(page)[i * PAGE_TOKENS + within] = shorts_at(own)[i]


@native
def _append_latent(cache: Any, latent: int, turned: int, page: int, within: int, own: int) -> None:
    copy_floats(latent, own, cache["head_dim"])
    copy_floats(turned, own + 4 * cache["head_dim"], cache["turned_dim"])
    store_latent(cache, own, page + cache["row_bytes"] * within)


@native
def store_latent(cache: Any, source: int, target: int) -> None:
    if cache["bits"] < 16:
        quantise(source, cache["padded_dim"], cache["bits"], target)
    else:
        to_halves(source, target, cache["padded_dim"])


@native
def _append_codes(cache: Any, key: int, value: int, page: int, within: int, own: int) -> None:
    size, padded, bits, row_bytes = cache["head_dim"], cache["padded_dim"], cache["bits"], cache["row_bytes"]
    clear_floats(own, padded)
    copy_floats(value, own, size)
    quantise(own, padded, bits, page + row_bytes * (PAGE_TOKENS + within))
    copy_floats(key, own, size)
    hadamard(own, padded)
    if cache["is_sparse"]:
        quantise(own, padded, bits, page + row_bytes * within)
        return
    row, codes_bytes = own + 4 * padded, padded * bits // 8
    quantise(own, padded, bits, row)
    for i in range(codes_bytes):
        bytes_at(page)[i * PAGE_TOKENS + within] = bytes_at(row)[i]
    for i in range(codes_bytes // 2, row_bytes // 2):
        shorts_at(page)[i * PAGE_TOKENS + within] = shorts_at(row)[i]


@native
def attend_tasks(o: Any) -> int:
    cache = cache_at(o["cache"])
    return int(
        cache["kv_heads"] * cache["group"] // cache["tile_heads"] * -(-o["rows"] // cache["tile_rows"])
    )


@native
def attend(o: Any, task: int, own: int) -> None:
    """Neighbouring tasks have the same heads, and so find their pages in the processor's cache."""
    cache = cache_at(o["cache"])
    heads, tile = divmod(task, -(-o["rows"] // cache["tile_rows"]))
    first = tile * cache["tile_rows"]
    end = min(first + cache["tile_rows"], o["rows"])
    for row in range(first + 1, end + 1):
        if row == end or not are_of_one_sequence(o, cache["batch"], first, row):
            _attend_rows(o, cache, first, row - first, heads * cache["tile_heads"], own)
            first = row


@native
def _attend_rows(o: Any, cache: Any, first: int, rows: int, head: int, own: int) -> None:
    """Of one sequence. They share a call of the kernel for the pages that all of them see whole."""
    heads, size, padded, reach = (
        cache["tile_heads"],
        cache["head_dim"],
        cache["padded_dim"],
        cache["sliding_window"],
    )
    record_bytes, place = SUMS_AT + 8 * padded, row_at(cache["batch"] + first * ROW_BYTES)
    for n in range(rows * heads):
        offset = 4 * ((first + n // heads) * o["width"] + (head + n % heads) * size)
        begin_query(o, cache, o["x"] + offset, head + n % heads, own + n * record_bytes)
    position, last, key_dim = place["position"], place["position"] + rows - 1, cache["key_dim"]
    for index in range(max(position + 1 - reach, 0) // PAGE_TOKENS, last // PAGE_TOKENS + 1):
        page, start = head_page(cache, place["sequence"], index, head // cache["group"]), index * PAGE_TOKENS
        if last - reach < start and start + PAGE_TOKENS <= position + 1:
            call(cache["kernel"], (own, rows * heads, page, key_dim, padded, 0, PAGE_TOKENS))
            continue
        for row in range(rows):
            end = position + row + 1 - start
            begin, end = max(end - reach, 0), min(end, PAGE_TOKENS)
            if begin < end:
                call(
                    cache["kernel"],
                    (own + row * heads * record_bytes, heads, page, key_dim, padded, begin, end),
                )
    for n in range(rows * heads):
        offset = 4 * ((first + n // heads) * o["width"] + (head + n % heads) * size)
        finish_query(own + n * record_bytes, o["out"] + offset, size)


@native
def begin_query(o: Any, cache: Any, query: int, head: int, record: int) -> None:
    padded, scale = cache["padded_dim"], o["constant"]
    clear_floats(record, SUMS_AT // 4 + 2 * padded)
    for i in range(cache["head_dim"]):
        floats_at(record + SUMS_AT)[padded + i] = floats_at(query)[i] * scale
    if cache["bits"] < 16 and not cache["is_latent"]:
        hadamard(record + SUMS_AT + 4 * padded, padded)
    floats_at(record + PEAK_AT)[0] = floats_at(o["vector"])[head] if o["vector"] else -np.inf
    floats_at(record + TOTALS_AT)[0] = 1 if o["vector"] else 0


@native
def finish_query(record: int, out: int, size: int) -> None:
    total = np.float32(0)
    for lane in range(MOST_LANES):
        total += floats_at(record + TOTALS_AT)[lane]
    for i in range(size):
        floats_at(out)[i] = floats_at(record + SUMS_AT)[i] / total


@native
def summary_of(cache: Any, sequence: int, block: int) -> int:
    """Its address, in the page in which the block ends."""
    place = ((block + 1 << cache["block_shift"]) - 1) // PAGE_TOKENS
    page = longs_at(cache["summaries"])[place * MOST_SEQUENCES + sequence] + cache["summaries_offset"]
    return int(page + block % cache["page_summaries"] * cache["row_bytes"])


@native
def head_page(cache: Any, sequence: int, index: int, head: int) -> int:
    """The address of one KV head's part."""
    entry = longs_at(cache["table"])[index * MOST_SEQUENCES + sequence]
    page = entry + cache["offset"] if entry >= 0 else cache["passing"] + ~entry * cache["page_bytes"]
    return int(page + head * 2 * PAGE_TOKENS * cache["row_bytes"])


@native
def hadamard(head: int, padded_dim: int) -> None:
    """In place."""
    x, size, step = floats_at(head), padded_dim & -padded_dim, 1
    while step < size:
        for start in range(0, padded_dim, 2 * step):
            for i in range(start, start + step):
                x[i], x[i + step] = x[i] + x[i + step], x[i] - x[i + step]
        step *= 2
    factor = np.float32(1 / np.sqrt(size))
    for i in range(padded_dim):
        x[i] *= factor


@native
def quantise(head: int, padded_dim: int, bits: int, row: int) -> None:
    """As formats/dtypes/kv_types.py says, into the row that cached_heads.py reads."""
    zero = 1 << bits - 1
    for block in range(padded_dim // KV_BLOCK):
        start, scale_at = head + 4 * KV_BLOCK * block, row + padded_dim * bits // 8 + 2 * block
        x, codes = floats_at(start), bytes_at(row + KV_BLOCK * bits // 8 * block)
        first = largest = x[0]
        for i in range(KV_BLOCK):
            if abs(x[i]) > abs(largest) or x[i] == abs(largest) or np.isnan(x[i]):
                largest = x[i]
        x[0] = largest / np.float32(-zero)
        to_halves(start, scale_at, 1)
        x[0], scale = first, from_half(shorts_at(scale_at)[0])
        for i in range(KV_BLOCK):
            code = (
                int(min(max(np.rint(x[i] / scale), -zero), zero - 1)) + zero
                if 0 < abs(scale) < np.inf
                else zero
            )
            if bits == 8 or i < KV_BLOCK // 2:
                codes[i] = code
            else:
                codes[i - KV_BLOCK // 2] |= code << 4
