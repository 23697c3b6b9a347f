"""The kernels of templates/, in NumPy. A *pair* is one token with one of its routed experts."""

from ctypes import c_int32, c_uint64
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from strata_compile.formats.slot import Matrix, to_slot
from strata_compile.runtime.cuda.arguments import NO_SLOT, CallArguments, Messages
from support.stand_in.arithmetic import DTYPES, load_floats, load_stored, multiply, store_floats
from support.stand_in.memory import Access

_EXPERT = np.dtype([("matrices", np.uint64, 3), ("slot", np.uint64)])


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


def fill(on, jobs, count):
    for sources, slot in on.memory.read(jobs.value, count.value, _EXPERT):
        if not slot:
            return
        raw = [on.memory.read(int(at), m.size_bytes) for at, m in zip(sources, on.matrices, strict=True)]
        on.memory.write(int(slot), to_slot(on.matrices, raw))


def route(on, call):
    if on.grid[0] > 1:
        row_bytes = call.x.row_stride * (4 if DTYPES[call.x.dtype] == "float32" else 2)
        on.memory.write(call.x.data, on.memory.read(call.far_x, call.tokens * row_bytes))
    ids, homes = _ids(on, call, call.tokens), on.memory.read(call.homes, on.experts, _EXPERT)
    routed = np.unique(ids[ids >= 0])
    missing = [e for e in routed if not homes[e]["slot"] and homes[e]["matrices"][0]]
    slots = {e: homes[e]["slot"] for e in routed if homes[e]["slot"] and call.round == 0}
    jobs = np.zeros(call.spares, _EXPERT)
    for spare, expert in enumerate(missing[call.round * call.spares :][: call.spares]):
        slots[expert] = call.first_spare + spare * call.spare_bytes
        jobs[spare] = homes[expert]["matrices"], slots[expert]
    on.memory.write(call.jobs, jobs)
    on.memory.write(call.slots.numbers.data, np.array([slots.get(e, NO_SLOT) for e in ids], np.uint64))


def gate_up(on, call):
    x = load_floats(on.memory, call.x, on.tokens, on.hidden)
    for slot, pairs in _pairs_by_slot(on, call).items():
        pairs = [pair for pair in pairs if pair % on.top_k < on.grid[1]]
        inputs = x[[pair // on.top_k for pair in pairs]]
        gate, up = (multiply(on.memory, slot, matrix, inputs) for matrix in on.matrices[:2])
        for pair, row in zip(pairs, gate / (1 + np.exp(-gate)) * up, strict=True):
            on.memory.write(call.inner + pair * row.nbytes, row)


def down(on, call):
    _sum_rows(on, call, _down_rows(on, call))


def down_rows(on, call):
    for pair, row in _down_rows(on, call).items():
        on.memory.write(call.rows + pair * row.nbytes, row)


def combine(on, call):
    rows = {}
    for pair, expert in enumerate(_ids(on, call, on.tokens).tolist()):
        if expert >= 0:
            far = call.is_far and on.memory.read(call.is_far + expert, 1)[0]
            first = call.far_rows if far else call.rows
            rows[pair] = on.memory.read(first + pair * on.hidden * 4, on.hidden, np.float32)
    _sum_rows(on, call, rows)


def send(on, call, messages):
    x, ids = load_stored(on.memory, call.x, on.tokens, on.hidden), _ids(on, call, on.tokens)
    for message in takewhile(bool, messages):
        on.memory.write(message, x)
        on.memory.write(message + call.tokens * x[0].nbytes, ids.astype(np.int32))


def peer_store(on, target, source, size):
    if size.value:
        on.memory.write(target.value, on.memory.read(source.value, size.value))


def _ids(on, call, tokens):
    """By pair, with -1 for one that is out of range."""
    ids = load_stored(on.memory, call.ids, tokens, on.top_k).ravel()
    return np.where((ids >= 0) & (ids < on.experts), ids, -1)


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
        on.memory.write(call.status, np.int32(call.layer + 1))
    store_floats(on.memory, call.y, y)


KERNELS = {
    "fill": (fill, [c_uint64, c_int32]),
    "send": (send, [CallArguments, Messages]),
    "peer_store": (peer_store, [c_uint64] * 3),
    **{kernel.__name__: (kernel, [CallArguments]) for kernel in (route, gate_up, down, down_rows, combine)},
}
