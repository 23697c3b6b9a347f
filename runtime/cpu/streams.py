"""Hyper-connections' tasks: a Spread, and all of a Mix but its two matrices."""

from typing import Any

import numpy as np

from strata_compile.runtime.cpu.entries import callback
from strata_compile.runtime.cpu.heads import normalise
from strata_compile.runtime.cpu.instructions import FEED_DOWN, FEED_UP, MERGE, instruction_at, matrix_at
from strata_compile.runtime.cpu.native import clear_floats, copy_floats, dot, exp, floats_at, native
from strata_compile.runtime.cpu.strips import prepare_row
from strata_compile.runtime.cpu.tasks import NO_TASK

_ONE, _TWO = np.float32(1), np.float32(2)


@callback
def run_task(instruction: int, row: int, _following: int, _own: int) -> None:
    if row == NO_TASK:
        return
    o = instruction_at(instruction)
    if o["kind"] == FEED_DOWN or o["kind"] == FEED_UP:
        _feed(o, row)
    elif o["kind"] == MERGE:
        _merge(o, row)
    else:
        _spread(o, row)


@native
def _feed(o: Any, row: int) -> None:
    width, size = o["width"], o["size"]
    x, out = o["x"] + 4 * row * width, o["out"] + 4 * row * width
    if o["kind"] == FEED_DOWN:
        for at in range(0, 4 * width, 4 * size):
            normalise(x + at, o["vector"] + at, size, o["constant"], out + at)
    else:
        streams = np.float32(o["count"])
        for i in range(width):
            mean = floats_at(x)[i] / streams
            floats_at(out)[i] = mean / (_ONE + exp(-mean))
    prepare_row(matrix_at(o["matrix"]), out, row, o["z"], o["y"])


@native
def _merge(o: Any, row: int) -> None:
    width, wide, part = o["width"], o["size"], _ONE / np.float32(o["count"])
    normed, gates, out = o["x"] + 4 * row * wide, o["y"] + 4 * row * wide, o["out"] + 4 * row * width
    clear_floats(out, width)
    for stream in range(o["count"]):
        x, gate = floats_at(normed + 4 * stream * width), floats_at(gates + 4 * stream * width)
        for i in range(width):
            floats_at(out)[i] += part * x[i] / (_ONE + exp(-gate[i]))
        if o["vector"]:
            logit = part * dot(floats_at(normed), floats_at(o["vector"] + 4 * stream * wide), wide)
            floats_at(o["z"])[row * o["count"] + stream] = _TWO / (_ONE + exp(-logit))


@native
def _spread(o: Any, row: int) -> None:
    size, added = o["size"], o["x"] + 4 * row * o["size"]
    for stream in range(row * o["count"], (row + 1) * o["count"]):
        out = o["out"] + 4 * stream * size
        if o["y"]:
            before, share = floats_at(o["y"] + 4 * stream * size), floats_at(o["z"])[stream]
            for i in range(size):
                floats_at(out)[i] = before[i] + share * floats_at(added)[i]
        else:
            copy_floats(added, out, size)
