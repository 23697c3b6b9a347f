"""Attention's task for latents, or for chosen blocks. The kernel reads their rows where they lie."""

from typing import Any

from strata_compile.formats.kernels.batch import PAGE_TOKENS
from strata_compile.runtime.cpu.experts.tasks import NO_TASK
from strata_compile.runtime.cpu.instructions import ROW_BYTES, cache_at, instruction_at, row_at
from strata_compile.runtime.cpu.kernels.attention_kernel import SUMS_AT
from strata_compile.runtime.cpu.kernels.sparse_kernels import LIST_BYTES
from strata_compile.runtime.cpu.operators.attention import begin_query, finish_query, head_page, summary_of
from strata_compile.runtime.cpu.threads.entries import callback
from strata_compile.runtime.cpu.threads.native import call, floats_at, ints_at, longs_at, native


@callback
def run_task(instruction: int, task: int, _following: int, own: int) -> None:
    """The tasks are as many as without blocks. But rows share no keys, so a task takes its part of a tile's
    queries row by row: some heads of a lone token, and all of a group for a token of a prompt."""
    if task == NO_TASK:
        return
    o = instruction_at(instruction)
    cache = cache_at(o["cache"])
    group, tile_rows = cache["group"], cache["tile_rows"]
    heads, tile = divmod(task, -(-o["rows"] // tile_rows))
    kv_head, part = divmod(heads, group // cache["tile_heads"])
    queries = min(tile_rows, o["rows"] - tile * tile_rows) * cache["tile_heads"]
    first, end = part * queries, (part + 1) * queries
    while first < end:
        count = min(end - first, group - first % group)
        _attend(o, cache, tile * tile_rows + first // group, kv_head * group + first % group, count, own)
        first += count


@native
def _attend(o: Any, cache: Any, row: int, head: int, heads: int, own: int) -> None:
    size, padded, shift = cache["head_dim"], cache["padded_dim"], cache["block_shift"]
    records, record_bytes, offset = (
        own + LIST_BYTES,
        SUMS_AT + 8 * padded,
        4 * (row * o["width"] + head * size),
    )
    for n in range(heads):
        begin_query(o, cache, o["x"] + offset + 4 * n * size, head + n, records + n * record_bytes)
        turned = floats_at(o["z"] + 4 * (row * cache["group"] + head + n) * cache["turned_dim"])
        for i in range(cache["turned_dim"]):
            floats_at(records + n * record_bytes + SUMS_AT)[padded + size + i] = turned[i] * o["constant"]

    place, blocks = row_at(cache["batch"] + row * ROW_BYTES), ints_at(o["y"] + 4 * row * o["count"])
    whole, kv_head, listed = place["position"] + 1 >> shift, head // cache["group"], longs_at(own)
    chosen = min(whole, o["count"]) if o["count"] else whole
    end, summaries = place["position"] + 1, chosen if cache["summaries"] else 0
    is_gapped = o["count"] and not cache["summaries"]
    tokens = end - (whole - chosen << shift) if is_gapped else min(end, cache["sliding_window"])
    seen = tokens + summaries
    for start in range(-PAGE_TOKENS, seen, PAGE_TOKENS):  # the list runs ahead, for the prefetches
        for n in range(PAGE_TOKENS):
            at = min(start + PAGE_TOKENS + n, seen - 1)
            listed[n] = listed[PAGE_TOKENS + n]
            if at >= tokens:
                block = blocks[at - tokens] if o["count"] else at - tokens
                listed[PAGE_TOKENS + n] = summary_of(cache, place["sequence"], block)
                continue
            slot, position = at >> shift, end - tokens + at
            if is_gapped:
                position = at + ((blocks[slot] if slot < chosen else whole) - slot << shift)
            page = head_page(cache, place["sequence"], position // PAGE_TOKENS, kv_head)
            listed[PAGE_TOKENS + n] = page + cache["row_bytes"] * (position % PAGE_TOKENS)
        if start >= 0:
            call(cache["kernel"], (records, heads, own, size, padded, 0, min(seen - start, PAGE_TOKENS)))

    for n in range(heads):
        finish_query(records + n * record_bytes, o["out"] + offset + 4 * n * size, size)
