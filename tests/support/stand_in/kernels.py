"""The kernels of templates/, in NumPy. A *pair* is one token with one of its routed experts."""

import zlib
from ctypes import c_uint64
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from strata_compile.formats.slot import Matrix, to_slot
from strata_compile.runtime.cuda.arguments import EXPERT, CallArguments, Messages, Status
from support.stand_in.arithmetic import (
    load_floats,
    load_ids,
    load_rows,
    load_stored,
    multiply,
    store_floats,
    store_rows,
)
from support.stand_in.memory import Access
from support.stand_in.routing import collect, route

_JOB = np.dtype([("matrices", np.uint64, 3), ("slot", np.uint64)])


@dataclass(frozen=True)
class Launch:
    memory: Access
    grid: tuple[int, int, int]
    hidden: int
    experts: int
    top_k: int
    matrices: list[Matrix]  # gate, up and down, in a layer's own kernels

    @property
    def tokens(self):
        return self.grid[2]


def fill(on, jobs):
    (count,) = on.memory.read(jobs.value, 1, np.int32).tolist()
    for sources, slot in on.memory.read(jobs.value + 8, count, _JOB):
        raw = [on.memory.read(int(at), m.size_bytes) for at, m in zip(sources, on.matrices, strict=True)]
        on.memory.write(int(slot), to_slot(on.matrices, raw))
        on.memory.device.filled.append(zlib.crc32(raw[0]))


def gate_up(on, call):
    x = load_floats(on.memory, call.x, on.tokens, on.hidden)
    for slot, pairs in _pairs_by_slot(on, call).items():
        pairs = [pair for pair in pairs if pair % on.top_k < on.grid[1]]
        if call.slots.first:
            record = call.experts + (slot - call.slots.first) // call.slots.step * EXPERT.itemsize
            expert = on.memory.read(record, 1, EXPERT)
            expert["pairs"] += len(pairs)
            on.memory.write(record, expert)
        inputs = x[[pair // on.top_k for pair in pairs]]
        gate, up = (multiply(on.memory, slot, matrix, inputs) for matrix in on.matrices[:2])
        for pair, row in zip(pairs, gate / (1 + np.exp(-gate)) * up, strict=True):
            on.memory.write(call.inner + pair * row.nbytes, row)


def down(on, call):
    _sum_rows(on, call, _down_rows(on, call))


def down_rows(on, call):
    store_rows(on, call.rows, _down_rows(on, call))


def combine(on, call):
    near = load_rows(on, call.rows)
    far = load_rows(on, call.far_rows) if call.is_far else near
    is_far = on.memory.read(call.is_far, on.experts) if call.is_far else np.zeros(on.experts)
    ids = enumerate(load_ids(on, call, on.tokens).tolist())
    _sum_rows(on, call, {pair: (far if is_far[id_] else near)[pair] for pair, id_ in ids if id_ >= 0})


def send(on, call, messages):
    x, ids = load_stored(on.memory, call.x, on.tokens, on.hidden), load_ids(on, call, on.tokens)
    for message in takewhile(bool, messages):
        on.memory.write(message, x)
        on.memory.write(message + call.tokens * x[0].nbytes, ids.astype(np.int32))


def peer_store(on, target, source, size):
    if size.value:
        on.memory.write(target.value, on.memory.read(source.value, size.value))


def _pairs_by_slot(on, call):
    numbers, slots = load_stored(on.memory, call.slots.numbers, on.tokens, on.top_k), {}
    for pair, number in enumerate(numbers.view(f"u{numbers.itemsize}").ravel().tolist()):
        if number < call.slots.count:
            slots.setdefault(call.slots.first + number * call.slots.step, []).append(pair)
    return slots


def _down_rows(on, call):
    matrix, rows = on.matrices[2], {}
    for slot, pairs in _pairs_by_slot(on, call).items():
        inner = [
            on.memory.read(call.inner + p * matrix.columns * 4, matrix.columns, np.float32) for p in pairs
        ]
        rows |= zip(pairs, multiply(on.memory, slot, matrix, np.array(inner)), strict=True)
    return rows


def _sum_rows(on, call, rows):
    """A pair without a row is refused."""
    y = np.zeros((on.tokens, on.hidden), np.float32)
    for pair, weight in enumerate(load_floats(on.memory, call.weights, on.tokens, on.top_k).ravel()):
        y[pair // on.top_k] += weight * rows.get(pair, np.nan)
    if len(rows) < on.tokens * on.top_k:
        on.memory.write(call.status + Status.bad_id.offset, np.int32(call.layer + 1))
    store_floats(on.memory, call.y, y)


KERNELS = {
    "fill": (fill, [c_uint64]),
    "send": (send, [CallArguments, Messages]),
    "peer_store": (peer_store, [c_uint64] * 3),
    **{
        each.__name__: (each, [CallArguments]) for each in (route, gate_up, down, down_rows, collect, combine)
    },
}
