"""A graph as native code reads it: a list of records, each of which is one phase of independent tasks.

A step of the model sets the `rows` of each. All that is not a count or a constant is an address.
"""

from typing import Any

import numpy as np

from strata_compile.formats.kernels.batch import ROW
from strata_compile.runtime.cpu.operators.strips import MATRIX
from strata_compile.runtime.cpu.threads.native import longs_at, native, records_of

# A task of each of these is one row. `x`, `y` and `z` are inputs, and `out` has `width` floats in a row.
EMBED = 0  # from the batch's rows `x`, and the matrix
GATHER = 1  # the rows of x that `y` lists
NORM = 2  # in runs of `size`, by `vector`, with `constant` as epsilon
ANGLES = 3  # the cosines and sines of the batch's rows `x`, from the float64 `vector`, times `constant`
ROPE = 4  # x in heads of `size`, by the `count` pairs of angles y; `flag` if pairs are adjacent
ADD, MULTIPLY, SCALE, SIGMOID, SILU = range(5, 10)
ROUTE = 10  # from `size` logits x in the best `z` of `count` groups, to the ids y; `flag` to normalise
PREPARE = 11  # the `size` floats of x for the matrix, in each of `count` runs, listing where they are in `y`
COMBINE = 12  # `count` rows x of experts, by the weights y
WEIGH = 13  # each run of `size` in x, times its number in y
REMEMBER = 14  # a Delta's, a Recall's or a Draft's inputs, to the ring of the row's sequence
SPREAD = 15  # x of `size` to each of the `count` streams y, by the shares z; `flag` if those mix
# A Mix of `count` streams. The first two prepare their results too, in z, as PREPARE does.
FEED_DOWN = 16  # as NORM, with each run's own part of `vector`
FEED_UP = 17  # the SiLU of x / count
MERGE = 18  # x of `size` by the gates y, with the shares from `vector` going to z
AGREE, CONVOLVE = 19, 20  # a Recall's two gains, for streams of `size`, with `constant` as epsilon
CACHE_KEYS, CHOOSE = 21, 22  # an Index's keys y, queries x and weights z, with `constant` as epsilon
PREVIOUS = 28  # a Draft's rows, from x and the ring
PLACE = 29  # `size` floats of x, whose rows have `count`; through the norm `vector` if there is one
CLAMP, CAP, SOFTPLUS, GELU, RELU2 = range(30, 35)
GROUP_NORM = 36  # as FEED_DOWN, in place, and with no preparing
ROUTE_BY_SIGMOID, ROUTE_BY_ROOT = 35, 37  # as ROUTE, with the bias `vector`. All take `weights` as factors
LIMIT = 38
BLEND = 39  # of the `count` streams x, with the shares going to z
COMPRESS, KEEP = 40, 41  # x by the gates y, with `constant` as epsilon; and x to the cache of summaries
CENTRE = 42  # x less its mean
# These have tasks of their own.
LINEAR = 23  # of the prepared inputs that `x` lists, in `count` runs
APPEND = 24  # keys y and values z to the cache, or if it is latent, turned keys z
ATTEND = (
    25  # queries x and turned ones z, to up to `count` blocks y; `vector` has sinks, `constant` the scale
)
EXPERTS = 26  # of layer `count`, from x and the ids y
RECUR = 27  # a Delta's or a Scan's `count` heads of `size`, and its norm as NORM has it; `flag` for a prompt

INSTRUCTION = np.dtype(
    [
        *((name, np.int64) for name in ("kind", "rows", "out", "width", "x", "y", "z", "size", "count")),
        *((name, np.int64) for name in ("vector", "flag", "matrix", "weights")),
        ("last_strip", np.int64),  # a padded copy, where the rows are not a whole number of strips
        ("cache", np.int64),  # one of the records below
        ("function", np.int64),  # which runs its tasks, unless the interpreter's own does
        ("constant", np.float32),
    ],
    align=True,
)


def _integers(*names: str) -> list[tuple[str, Any]]:
    return [(name, np.int64) for name in names]


_PAGED = _integers(
    "kernel",
    "batch",  # the rows of the step, as ROW
    "table",  # of the pages' addresses, by place and sequence
    "offset",  # of its part in a page
    *("page_bytes", "head_dim", "padded_dim"),
)
CACHE = np.dtype(
    _PAGED
    + _integers(
        *("passing", "kv_heads"),
        "group",  # query heads for each KV head
        "sliding_window",
        "is_sparse",  # its keys are rows, since it is latent or an Index chooses its blocks,
        "block_shift",  # whose tokens are this power of two
        "is_latent",
        "turned_dim",  # those numbers come last in a latent key
        "tile_rows",  # a task has so many rows,
        "tile_heads",  # and so many heads of one group
        "bits",  # of a cached number, or of its code
        "row_bytes",  # of a cached head
        "key_dim",  # the numbers of a key that count: once they are mixed, all the padded ones
        *("summaries", "summaries_offset", "page_summaries"),  # as `table` and `offset`, if it has any
    )
)
INDEX = np.dtype(
    [
        *_PAGED,
        *_integers("heads", "block_tokens", "query_norm", "key_norm"),
        *_integers("frequencies", "pairs", "adjacent"),  # of its rotation, the first as float64
        ("scale", np.float32),
    ],
    align=True,
)
COMPRESSOR = np.dtype(
    _integers(
        *("batch", "table", "offset", "block_tokens", "halves", "bias", "norm", "norm_bias"),
        *("frequencies", "pairs"),
    )
)
BLENDING = np.dtype([*_integers("logits", "matrix", "bias", "scales", "rounds"), ("floor", np.float32)], True)
LISTING = np.dtype(_integers("batch", "table"))  # of a router that looks its experts up
DELTA = np.dtype(
    [
        ("floor", np.float64),
        *_integers(
            *("kernel", "batch", "mixed", "gate", "alpha", "beta", "rate", "alpha_bias"),
            "taps",  # as [tap_count, channels]
            *("tap_count", "channels", "key_heads", "value_heads", "head_dim", "tiled"),
            "alpha_dim",  # how many alphas a head has
            "is_silu",  # its gating, which is otherwise a sigmoid
            "states",  # each sequence's address. `offset` after it lie the states, the ring and the counts
            *("offset", "ring_at", "ring_rows", "ring_row_bytes", "counts_at"),
            *(
                "state_dim",
                "tap_bias",
                "skip",
            ),  # of a Scan, whose groups count as key heads, and step as alpha
        ),
    ]
)
RECALL = np.dtype(
    _integers(
        "batch",
        "inputs",  # of the convolution, for the rows of the step
        *("query_norm", "key_norm", "value_norm", "taps", "tap_count", "dilation"),
        *("states", "offset", "ring_rows"),  # a sequence's state is its ring
    )
)

RING = np.dtype(_integers("batch", "states", "offset", "ring_rows"))

instruction_at, matrix_at, row_at = map(records_of, (INSTRUCTION, MATRIX, ROW))
cache_at, index_at, delta_at, recall_at, ring_at = map(records_of, (CACHE, INDEX, DELTA, RECALL, RING))
compressor_at, blending_at, listing_at = map(records_of, (COMPRESSOR, BLENDING, LISTING))
ROW_BYTES, INSTRUCTION_BYTES = ROW.itemsize, INSTRUCTION.itemsize


@native
def in_ring(record: Any, sequence: int, position: int, width: int) -> int:
    """The address of that row, by a RECALL or a RING."""
    ring = longs_at(record["states"])[sequence] + record["offset"]
    return int(ring + position % record["ring_rows"] * 4 * width)


@native
def are_of_one_sequence(o: Any, batch: int, row: int, other: int) -> bool:
    """False too if the step has no row `other`."""
    if not 0 <= other < o["rows"]:
        return False
    return bool(row_at(batch + row * ROW_BYTES)["sequence"] == row_at(batch + other * ROW_BYTES)["sequence"])
