"""numba kernels over slots, compiled from the types' descriptions and cached on disk."""

import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic, overload, register_jitable
from numpy.typing import NDArray

from strata_compile.formats import coding as primitives
from strata_compile.formats.coding import PART_WEIGHTS, Coding
from strata_compile.formats.slot import TILE_ROWS, Matrix, panel_order

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


def fill(matrix: Matrix, raw: Bytes, slot: Bytes) -> None:
    """Lays out one of an expert's matrices in its slot."""
    _fill(raw, slot[matrix.span], _fill_sources(matrix), matrix.row_blocks, matrix.coding.block_bytes)


def multiply(matrix: Matrix, slot: Bytes, x: Floats) -> Floats:
    """[tokens, columns] times the transpose of a matrix in a slot. A quantised type rounds x to int8."""
    out = np.empty((len(x), matrix.rows), np.float32)
    rounded = _round_to_int8(x) if matrix.coding.quantised else x
    _multiplier(matrix.coding)(slot[matrix.span], _order(matrix.coding), rounded, out)
    return out


def _compile(function: Callable[..., Any], **options: Any) -> Any:
    try:
        return njit(function, nogil=True, cache=True, error_model="numpy", **options)
    except RuntimeError:  # numba found no folder that it may write
        return njit(function, nogil=True, error_model="numpy", **options)


@cache
def _order(coding: Coding) -> NDArray[np.uint32]:
    return panel_order(coding).astype(np.uint32)


@cache
def _fill_sources(matrix: Matrix) -> NDArray[np.uint32]:
    """For each byte of a tile's first panel, its offset within the tile's rows in the file."""
    row, byte = np.divmod(panel_order(matrix.coding), matrix.coding.block_bytes)
    return np.asarray(row * matrix.row_blocks * matrix.coding.block_bytes + byte, np.uint32)


@_compile
def _fill(raw: Bytes, target: Bytes, sources: NDArray[np.uint32], row_blocks: int, block_bytes: int) -> None:
    for panel in range(len(target) // len(sources)):
        tile, block = divmod(panel, row_blocks)
        source, into = (
            raw[(tile * TILE_ROWS * row_blocks + block) * block_bytes :],
            target[panel * len(sources) :],
        )
        for i in range(len(sources)):
            into[i] = source[sources[i]]


@_compile
def _round_to_int8(x: Floats) -> Floats:
    """Each part of 32 as a scale times integers of at most 127, with the GPU's arithmetic."""
    parts = x.reshape(-1, PART_WEIGHTS)
    rounded = np.empty_like(parts)
    for part in range(len(parts)):
        peak = np.float32(0)
        for value in parts[part]:
            if abs(value) > peak or np.isnan(value):
                peak = abs(value)
        inverse = np.float32(127) / peak if peak > 1e-30 else np.float32(0)
        for i in range(PART_WEIGHTS):
            rounded[part, i] = np.rint(parts[part, i] * inverse) * (peak * np.float32(1 / 127))
    return rounded.reshape(x.shape)


@cache
def _multiplier(coding: Coding) -> Any:
    block_weights, block_bytes, group_weights = coding.block_weights, coding.block_bytes, coding.group_weights
    bias = coding.bias
    code, scale, minimum = (
        _jitable(coding.code),
        _jitable(coding.scale or _one),
        _jitable(coding.minimum or _zero),
    )
    group_scale, group_minimum = _jitable(coding.group_scale or _one), _jitable(coding.group_minimum or _one)

    def kernel(matrix: Bytes, order: NDArray[np.uint32], x: Floats, out: Floats) -> None:
        row_blocks = x.shape[1] // block_weights
        blocks = np.empty(TILE_ROWS * block_bytes, np.int32)
        tile = np.empty((TILE_ROWS, x.shape[1]), np.float32)
        for first_row in range(0, out.shape[1], TILE_ROWS):
            for column in range(row_blocks):
                panel = matrix[(first_row * row_blocks + column * TILE_ROWS) * block_bytes :]
                for i in range(TILE_ROWS * block_bytes):
                    blocks[order[i]] = panel[i]
                for row in range(TILE_ROWS):
                    block, weights = blocks[row * block_bytes :], tile[row, column * block_weights :]
                    for group in range(block_weights // group_weights):
                        factor = np.float32(scale(block)) * np.float32(group_scale(block, group))
                        shift = np.float32(minimum(block)) * np.float32(group_minimum(block, group))
                        for j in range(group_weights):
                            i = group * group_weights + j
                            weights[i] = factor * np.float32(code(block, i) - bias) - shift
            for token in range(len(x)):
                for row in range(TILE_ROWS):
                    total = np.float32(0)
                    for i in range(x.shape[1]):
                        total += tile[row, i] * x[token, i]
                    out[token, first_row + row] = total

    # numba's cache sees a change only in this file, so the name tells the types and their revisions apart.
    kernel.__qualname__ = f"multiply_{coding.name}_{_revision(coding)}"
    return _compile(kernel, fastmath={"reassoc", "contract"})


def _revision(coding: Coding) -> str:
    files = (inspect.getfile(coding.code), inspect.getfile(Coding), inspect.getfile(Matrix))
    return hashlib.sha256(b"".join(Path(file).read_bytes() for file in files)).hexdigest()[:12]


@cache
def _jitable(function: Callable[..., Any]) -> Any:
    return register_jitable(forceinline=True)(function)


def _one(block: Any, group: int = 0) -> int:
    return 1


def _zero(block: Any) -> int:
    return 0


# The primitives of formats/coding.py. Python's own are written for NumPy, which numba cannot compile.

_HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _bit_cast(_typing_context: Any, _bits: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.FloatType())

    return types.float32(types.uint32), emit


_float_from_bits = intrinsic(_bit_cast)
overload(primitives.half, strict=False)(lambda bits: lambda bits: _HALVES[np.uint16(bits)])
overload(primitives.single, strict=False)(lambda bits: lambda bits: _float_from_bits(np.uint32(bits)))
overload(primitives.signed, strict=False)(lambda byte: lambda byte: np.int8(byte))
overload(primitives.lookup, strict=False)(lambda index, book: lambda index, book: book[index])
