"""The batch record: all that kernels know about a step. C++ gets its structs from these same layouts."""

from enum import IntEnum

import numpy as np

from strata_compile.formats.kernels.scratch import WINDOW_TOKENS

PAGE_TOKENS = 64  # of the KV cache
MOST_SEQUENCES = WINDOW_TOKENS
MOST_ROWS = 8192
NO_TOKEN = -1  # what is sampled from logits that are not numbers


class Mode(IntEnum):
    """It decides a step's kernels, whether the experts' scores adapt, and whether the CPU takes a share."""

    DECODE = 0  # a row for each sequence
    VERIFY = 1  # a few rows for each, which get the bits that they would have one at a time
    PROMPT = 2


ROW = np.dtype([("token", np.int32), ("position", np.int32), ("sequence", np.int32), ("unused", np.int32)])
# The rows of one sequence, which are neighbours.
SEGMENT = np.dtype([(name, np.int32) for name in ("first_row", "rows", "sequence", "position")])
# How one token is sampled, as `Draw` in runtime/model/steps.py describes it.
DRAW = np.dtype(
    [
        *((name, np.float64) for name in ("uniform", "top_p")),
        *((name, np.float32) for name in ("repetition_penalty", "temperature", "min_p")),
        *((name, np.int32) for name in ("top_k", "has_bias", "has_mask")),
    ]
)
BATCH = np.dtype(
    [
        ("outputs", np.int32, (WINDOW_TOKENS,)),  # the rows that go on to the head
        ("draws", DRAW, (WINDOW_TOKENS,)),  # by output
        ("chosen", np.int32, (WINDOW_TOKENS,)),  # the card's copy, which saves its kernels a trip to the host
        ("segments", SEGMENT, (MOST_SEQUENCES,)),
        ("rows", ROW, (MOST_ROWS,)),
    ]
)
STRUCTS = {"Row": ROW, "Segment": SEGMENT, "Draw": DRAW, "Batch": BATCH}


def record_bytes(rows: int) -> int:
    """Of the start of a record that a step of so many rows reads."""
    return BATCH.itemsize - (MOST_ROWS - rows) * ROW.itemsize
