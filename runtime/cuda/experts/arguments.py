"""The kernels' arguments, laid out as in templates/experts/call.cuh."""

import ctypes
from ctypes import c_float, c_int32, c_uint64

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.plans.eviction import MOST_ADMITTED
from strata_compile.runtime.tensors.view import DTYPES, View, storage_dtype

NO_SLOT, CPU_SLOT = 2**64 - 1, 2**64 - 2


class TensorArgument(ctypes.Structure):
    _fields_ = (("data", c_uint64), ("row_stride", c_int32), ("dtype", c_int32))

    @classmethod
    def of(cls, view: View) -> "TensorArgument":
        return cls(
            view.address, view.strides[0] // storage_dtype(view.dtype).itemsize, DTYPES.index(view.dtype)
        )

    @property
    def is_bfloat16(self) -> bool:
        return bool(DTYPES[self.dtype] == "bfloat16")

    def from_row(self, row: int) -> "TensorArgument":
        skipped = row * self.row_stride * storage_dtype(DTYPES[self.dtype]).itemsize
        return TensorArgument(self.data + skipped, self.row_stride, self.dtype)


class Slots(ctypes.Structure):
    _fields_ = (("numbers", TensorArgument), ("first", c_uint64), ("step", c_uint64), ("count", c_uint64))


class Cpu(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("mailbox", "ids", "x", "rows", "inner", "requests")),
        *((name, c_int32) for name in ("share", "balances")),
        ("down_part", c_float),
    )


class Passes(ctypes.Structure):
    _fields_ = (*((name, c_uint64) for name in ("hits", "gate_up", "down")), ("down_sums", c_int32))


class Status(ctypes.Structure):
    _fields_ = (("bad_id", c_int32), ("cpu_late", c_int32))


class Prompt(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("tiles", "tiles_end", "tile_counts", "order", "gates")),
        *((name, c_int32) for name in ("tile_pairs", "rounds", "lot")),
    )


class CallArguments(ctypes.Structure):
    _fields_ = (
        *((name, TensorArgument) for name in ("x", "ids", "weights", "y")),
        ("slots", Slots),
        *((name, c_uint64) for name in ("inner", "experts", "biases", "inputs", "rows", "status")),
        *((name, c_int32) for name in ("spares", "round", "tokens", "layer")),
        *((name, c_uint64) for name in ("far_x", "far_rows", "is_far", "jobs", "first_spare", "spare_bytes")),
        *((name, c_uint64) for name in ("cache", "taken_back")),
        ("copies_later", c_int32),
        ("passes", Passes),
        ("cpu", Cpu),
        ("prompt", Prompt),
        ("addend", c_uint64),
        ("runs_beside", c_int32),
    )

    @property
    def is_prompt(self) -> bool:
        return bool(self.prompt.tile_pairs)


Messages = c_uint64 * 7

NO_TURN, ON_CPU, ELSEWHERE = -1, -2, -3
EXPERT = np.dtype(
    [
        ("matrices", np.uint64, 3),
        ("slot", np.uint64),
        *((name, np.int32) for name in ("fast", "slow", "prior")),
        ("turn", np.int16),
        ("used_rows", np.uint16),
        *((name, np.uint32) for name in ("pairs", "missed_pairs", "cpu_pairs", "fetches")),
    ]
)
CACHE = np.dtype(
    [
        *((name, np.int32) for name in ("credit", "rows")),
        *((name, np.float32) for name in ("link_ns", "cpu_ns", "link_load", "cpu_load")),
        *((name, np.uint32) for name in ("start_ns", "link_end_ns", "cpu_us", "downs")),
        ("later", np.uint64, 1 + 4 * MOST_ADMITTED),
    ]
)
FIRST_CACHE_AT = 8  # within the scratch's counters
LINK_END_AT, LATER_AT = 28, 40  # within a `Cache`


def fill_arguments(
    jobs: int, first: int = 0, most: int = 2**31 - 1, *, end_ns: int = 0, before_collect: bool = False
) -> tuple[c_uint64, c_int32, c_int32, c_uint64, c_int32]:
    return c_uint64(jobs), c_int32(first), c_int32(most), c_uint64(end_ns), c_int32(before_collect)


def jobs_of(matrices: NDArray[np.uint64], slots: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A `Jobs`: the count, then each job's three matrices and slot."""
    return np.concatenate([np.array([len(slots)], np.uint64), np.column_stack([matrices, slots]).ravel()])
