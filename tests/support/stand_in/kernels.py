"""The kernels of templates/, in NumPy. A *pair* is one token with one of its routed experts."""

import zlib
from ctypes import c_int32, c_uint64
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from strata_compile.formats.form import Form
from strata_compile.formats.slot import Matrix, to_slot
from strata_compile.runtime.cuda.arguments import EXPERT, CallArguments, Messages, Status
from support.stand_in.arithmetic import (
    decode,
    encode,
    load_floats,
    load_ids,
    load_rows,
    load_stored,
    store_floats,
    store_inputs,
)
from support.stand_in.errors import require
from support.stand_in.expert import down_rows, load_prepared, prepared_inputs, write_inner
from support.stand_in.memory import Access
from support.stand_in.prompts import group, prompt_down, prompt_gate_up
from support.stand_in.routing import ask_cpu, collect, route
from support.stand_in.work import Work

_JOB = np.dtype([("matrices", np.uint64, 3), ("slot", np.uint64)])
_WINDOW = 8


@dataclass(frozen=True)
class Launch:
    memory: Access
    work: Work
    grid: tuple[int, int, int]
    hidden: int
    experts: int
    top_k: int
    matrices: list[Matrix] | None = None  # gate if there is one, up and down, in a layer's own kernels
    form: Form | None = None
    tile_columns: int = 0  # in a prompt's

    @property
    def tokens(self):
        return self.grid[2]


def fill(on, jobs, first, most):
    on.work.claim(jobs.value, "the list of jobs", writes=False)
    (count,) = on.memory.read(jobs.value, 1, np.int32).tolist()
    require(0 <= count <= on.experts, "fill reads a list of jobs that was never written")
    for sources, slot in on.memory.read(jobs.value + 8, count, _JOB)[first.value : first.value + most.value]:
        places = zip(sources[-len(on.matrices) :], on.matrices, strict=True)
        raw = [on.memory.read(int(at), matrix.size_bytes) for at, matrix in places]
        on.work.claim(int(slot), "a slot", writes=True)
        on.memory.write(int(slot), to_slot(on.matrices, raw))
        on.memory.device.filled.append(zlib.crc32(raw[0]))


def gate_up(on, call):
    require(call.tokens == 1, "gate_up is given more than one token")
    x = load_floats(on.memory, call.x, 1, on.hidden)
    for slot, expert, pairs in _pairs_by_slot(on, call, on.grid[1]):
        _count_resident(on, call, slot, pairs)
        inputs = [
            decode(matrix, encode(call, matrix, x.repeat(len(pairs), 0))) for matrix in on.matrices[:-1]
        ]
        write_inner(on, call, slot, expert, pairs, inputs)


def down(on, call):
    require(call.tokens == 1, "down is given more than one token")
    _sum_rows(on, call, _down_rows(on, call))


def prepare(on, call):
    x = load_floats(on.memory, call.x, on.tokens, on.hidden)
    for address, matrix in dict(zip(prepared_inputs(on, call), on.matrices[:-1], strict=True)).items():
        store_inputs(on, call, address, matrix, range(on.tokens), x)


def window_gate_up(on, call):
    for slot, expert, pairs in _pairs_by_slot(on, call, on.top_k):
        _count_resident(on, call, slot, pairs)
        write_inner(on, call, slot, expert, pairs, load_prepared(on, call, pairs))


def window_down(on, call):
    require(on.grid[1:] == (1, 1), "a window's blocks are not all along x")
    for pair, row in _down_rows(on, call).items():
        on.memory.write(call.rows + pair * row.nbytes, row)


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


def _pairs_by_slot(on, call, ks):
    """Each slot, its expert, and its pairs among the first `ks` of each token."""
    require(call.tokens <= _WINDOW and not call.prompt.tile_pairs, "a prompt is given to a window's kernel")
    numbers, slots = load_stored(on.memory, call.slots.numbers, call.tokens, on.top_k), {}
    for pair, number in enumerate(numbers.view(f"u{numbers.itemsize}").ravel().tolist()):
        if number < call.slots.count and pair % on.top_k < ks:
            slots.setdefault(call.slots.first + number * call.slots.step, []).append(pair)
    ids = load_ids(on, call, call.tokens).tolist()
    return [(slot, ids[pairs[0]], pairs) for slot, pairs in slots.items()]


def _count_resident(on, call, slot, pairs):
    if call.slots.first:
        record = call.experts + (slot - call.slots.first) // call.slots.step * EXPERT.itemsize
        expert = on.memory.read(record, 1, EXPERT)
        expert["pairs"] += len(pairs)
        on.memory.write(record, expert)


def _down_rows(on, call):
    each = (down_rows(on, call, *served) for served in _pairs_by_slot(on, call, on.top_k))
    return {pair: row for rows in each for pair, row in rows.items()}


def _sum_rows(on, call, rows):
    """A pair without a row is refused."""
    y = np.zeros((on.tokens, on.hidden), np.float32)
    for pair, weight in enumerate(load_floats(on.memory, call.weights, on.tokens, on.top_k).ravel()):
        y[pair // on.top_k] += weight * rows.get(pair, np.nan)
    if len(rows) < on.tokens * on.top_k:
        on.memory.write(call.status + Status.bad_id.offset, np.int32(call.layer + 1))
    store_floats(on.memory, call.y, y)


_OF_A_CALL = (
    *(route, ask_cpu, collect, combine, gate_up, down),
    *(prepare, window_gate_up, window_down, group, prompt_gate_up, prompt_down),
)
KERNELS = {
    "fill": (fill, [c_uint64, c_int32, c_int32]),
    "send": (send, [CallArguments, Messages]),
    "peer_store": (peer_store, [c_uint64] * 3),
    "combine_prompt": (combine, [CallArguments]),
    **{each.__name__: (each, [CallArguments]) for each in _OF_A_CALL},
}
