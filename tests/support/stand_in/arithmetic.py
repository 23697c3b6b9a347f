"""What the emulated kernels are made of: tensors in memory, and products with a slot's matrices."""

from functools import lru_cache

import numpy as np

from strata_compile.formats.slot import TILE_ROWS, panel_order
from strata_compile.runtime.reference import _round_to_int8, dequantise
from strata_compile.runtime.view import storage_dtype, to_float32, to_stored

DTYPES = ("float32", "float16", "bfloat16", "int32", "int64")  # `Dtype` in templates/call.cuh


def load_stored(memory, tensor, tokens, columns):
    dtype = storage_dtype(DTYPES[tensor.dtype])
    flat = memory.read(tensor.data, (tokens - 1) * tensor.row_stride + columns, dtype)
    return np.ndarray((tokens, columns), dtype, flat, 0, (tensor.row_stride * dtype.itemsize, dtype.itemsize))


def load_floats(memory, tensor, tokens, columns):
    return to_float32(load_stored(memory, tensor, tokens, columns), DTYPES[tensor.dtype])


def store_floats(memory, tensor, values):
    for token, row in enumerate(to_stored(values, DTYPES[tensor.dtype])):
        memory.write(tensor.data + token * tensor.row_stride * row.itemsize, row)


def load_ids(on, call, tokens):
    """By pair, with -1 for one that is out of range."""
    ids = load_stored(on.memory, call.ids, tokens, on.top_k).ravel()
    return np.where((ids >= 0) & (ids < on.experts), ids, -1)


def load_rows(on, address):
    """[pairs, hidden]"""
    return on.memory.read(address, on.tokens * on.top_k * on.hidden, np.float32).reshape(-1, on.hidden)


def store_rows(on, address, rows):
    """`rows` is by pair. Those of the other pairs stay as they are."""
    for pair, row in rows.items():
        if pair % on.top_k < on.grid[1]:
            on.memory.write(address + pair * row.nbytes, row)


def multiply(memory, slot, matrix, inputs):
    """Not by BLAS, whose order of summing depends on the number of rows, and whose threads hog the CPU."""
    weights = _weights(matrix, memory.read(slot + matrix.offset, matrix.size_bytes).tobytes())
    inputs = _round_to_int8(inputs) if matrix.coding.quantised else inputs
    return np.einsum("ti,ri->tr", inputs.astype(np.float32), weights)


@lru_cache(maxsize=128)
def _weights(matrix, slot_bytes):
    """Undoes `to_slot`."""
    order = panel_order(matrix.coding)
    panels = np.frombuffer(slot_bytes, np.uint8).reshape(-1, len(order))[:, np.argsort(order)]
    raw = panels.reshape(-1, matrix.row_blocks, TILE_ROWS, matrix.coding.block_bytes).swapaxes(1, 2).ravel()
    return dequantise(matrix.coding.name, raw).reshape(matrix.rows, matrix.columns)
