"""What the emulated kernels are made of: tensors in memory, and products with a slot's matrices."""

from functools import lru_cache

import numpy as np

from strata_compile.formats.slot import TILE_ROWS, panel_order
from strata_compile.runtime.dequantise import dequantise
from strata_compile.runtime.view import storage_dtype, to_float32, to_stored

DTYPES = ("float32", "float16", "bfloat16", "int32", "int64")  # `Dtype` in templates/call.cuh
_PART = np.dtype({"names": ["codes", "scale"], "formats": [(np.int8, 32), np.float32], "itemsize": 48})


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


def input_row_bytes(matrix):
    return matrix.columns // 32 * _PART.itemsize if matrix.coding.quantised else matrix.columns * 4


def encode(call, matrix, values):
    """Rows of a matrix's input as bytes, each as large as templates/input.cuh makes it."""
    values = np.ascontiguousarray(values, np.float32)
    if matrix.coding.quantised:
        parts = values.reshape(len(values), -1, 32)
        peaks = np.abs(parts).max(axis=2, keepdims=True)
        values = np.zeros(parts.shape[:2], _PART)
        values["codes"] = np.rint(parts * np.where(peaks > 1e-30, np.float32(127) / peaks, 0))
        values["scale"] = peaks[..., 0] / 127
    elif call.prompt.tile_pairs:
        first = _nearest_bfloat(values)
        values = first + _nearest_bfloat(values - first) if input_terms(call) == 2 else first
    return values.view(np.uint8)


def decode(matrix, rows):
    if not matrix.coding.quantised:
        return rows.view(np.float32)
    parts = rows.view(_PART)
    return (parts["codes"] * parts["scale"][..., None]).reshape(len(rows), -1)


def store_inputs(on, call, address, matrix, numbers, values):
    for number, row in zip(numbers, encode(call, matrix, values), strict=True):
        on.memory.write(address + number * row.nbytes, row)


def load_inputs(on, address, matrix, numbers):
    size = input_row_bytes(matrix)
    return decode(matrix, np.array([on.memory.read(address + number * size, size) for number in numbers]))


def input_terms(call):
    return 1 if DTYPES[call.x.dtype] == "bfloat16" else 2


def _nearest_bfloat(values):
    return to_float32(to_stored(values, "bfloat16"), "bfloat16")


def multiply(on, call, slot, matrix, inputs):
    """Not by BLAS, whose order of summing depends on the number of rows, and whose threads hog the CPU.

    A prompt sums in another order, as on a card, so that nothing comes to rely on its having a window's bits.
    """
    on.work.claim(slot, "a slot", writes=False)
    weights = _weights(matrix, on.memory.read(slot + matrix.offset, matrix.size_bytes).tobytes())
    half = matrix.columns // 2
    spans = [slice(half), slice(half, None)] if call.prompt.tile_pairs else [slice(None)]
    return sum(np.einsum("ti,ri->tr", inputs[:, span], weights[:, span]) for span in spans)


@lru_cache(maxsize=128)
def _weights(matrix, slot_bytes):
    """Undoes `to_slot`."""
    order = panel_order(matrix.coding)
    panels = np.frombuffer(slot_bytes, np.uint8).reshape(-1, len(order))[:, np.argsort(order)]
    raw = panels.reshape(-1, matrix.row_blocks, TILE_ROWS, matrix.coding.block_bytes).swapaxes(1, 2).ravel()
    return dequantise(matrix.coding.name, raw).reshape(matrix.rows, matrix.columns).astype(np.float32)
