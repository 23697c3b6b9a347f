"""A graph as native code reads it: a list of records, each of which is one phase of independent tasks.

A step of the model sets the `rows` of each. All that is not a count or a constant is an address.
"""

import numpy as np

from strata_compile.formats.batch import ROW
from strata_compile.runtime.cpu.native import records_of
from strata_compile.runtime.cpu.strips import MATRIX

# A task of each of these is one row. `x`, `y` and `z` are inputs, and `out` has `width` floats in a row.
EMBED = 0  # from the batch's rows `x`, and the matrix
GATHER = 1  # the rows of x that `y` lists
NORM = 2  # in runs of `size`, by `vector`, with `constant` as epsilon
ANGLES = 3  # the cosines and sines of the batch's rows `x`, from the float64 `vector`, times `constant`
ROPE = 4  # x in heads of `size`, by the `count` pairs of angles y; `flag` if pairs are adjacent
ADD, MULTIPLY, SCALE, SIGMOID, SILU = range(5, 10)
ROUTE = 10  # from `size` logits x, with the ids going to `y`; `flag` to normalise
PREPARE = 11  # the `size` floats of x for the matrix, listing where they are in `y`
COMBINE = 12  # `count` rows x of experts, by the weights y
WEIGH = 13  # x times the one number in a row of y
REMEMBER = 14  # a Delta's inputs, to the ring of the row's sequence
# These have tasks of their own.
LINEAR = 15  # of the prepared inputs that `x` lists
APPEND = 16  # keys y and values z to the cache
ATTEND = 17  # queries x, with `vector` as sinks and `constant` as scale
EXPERTS = 18  # of layer `count`, from x and the ids y
RECUR = 19  # a Delta's `count` heads of `size`, and its norm as NORM has it; `flag` for a prompt

INSTRUCTION = np.dtype(
    [
        *((name, np.int64) for name in ("kind", "rows", "out", "width", "x", "y", "z", "size", "count")),
        *((name, np.int64) for name in ("vector", "flag", "matrix", "weights")),
        ("last_strip", np.int64),  # a padded copy, where the rows are not a whole number of strips
        ("cache", np.int64),  # a CACHE or a DELTA
        ("function", np.int64),  # which runs its tasks, unless the interpreter's own does
        ("constant", np.float32),
    ],
    align=True,
)
CACHE = np.dtype(
    [
        (name, np.int64)
        for name in (
            "kernel",
            "batch",  # the rows of the step, as ROW
            "table",  # as `Pages.table`
            "pages",
            "passing",
            "page_bytes",
            "window",
            "kv_heads",
            "group",  # query heads for each KV head
            "head_dim",
            "padded_dim",
            "tile_rows",  # a task has so many rows,
            "tile_heads",  # and so many heads of one group
        )
    ]
)
DELTA = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("kernel", "batch", "mixed", "gate", "alpha", "beta", "rate", "alpha_bias"),
            "taps",  # as [tap_count, channels]
            *("tap_count", "channels", "key_heads", "value_heads", "head_dim", "tiled"),
            "states",  # `state_bytes` for each sequence: the heads' states, the ring and the heads' counts
            *("state_bytes", "ring_at", "ring_rows", "ring_row_bytes", "counts_at"),
        )
    ]
)

instruction_at, cache_at, delta_at, matrix_at = map(records_of, (INSTRUCTION, CACHE, DELTA, MATRIX))
row_at = records_of(ROW)
ROW_BYTES, INSTRUCTION_BYTES = ROW.itemsize, INSTRUCTION.itemsize
