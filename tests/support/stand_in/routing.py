"""templates/route.cuh and cpu.cuh. The policy is written again, so that formats/eviction.py can judge it."""

import time

import numpy as np

from strata_compile.formats.eviction import ALWAYS, WHOLE_SHARE
from strata_compile.runtime.cpu.mailbox import LAYER_AT, REQUESTED_AT, SERVED_AT, TOKENS_AT
from strata_compile.runtime.cuda.arguments import (
    CPU_SLOT,
    ELSEWHERE,
    EXPERT,
    NO_SLOT,
    NO_TURN,
    ON_CPU,
    Status,
    jobs_of,
)
from support.stand_in.arithmetic import DTYPES, load_floats, load_ids, store_rows
from support.stand_in.errors import require

CPU_DEADLINE_S = 30.0  # far beyond the kernel's own, since a busy machine must not fail a test
STOPPED_AT, PATIENT_AT = SERVED_AT + 4, SERVED_AT + 8  # as in templates/call.cuh


def route(on, call):
    if on.grid[0] > 1:
        row_bytes = call.x.row_stride * (4 if DTYPES[call.x.dtype] == "float32" else 2)
        on.memory.write(call.x.data, on.memory.read(call.far_x, call.tokens * row_bytes))
    ids, experts = load_ids(on, call, call.tokens), on.memory.read(call.experts, on.experts, EXPERT)
    slots, swapped_in = np.zeros(on.experts, np.uint64), []
    if call.round == 0:
        swapped_in = _step(on, call, experts, np.bincount(ids[ids >= 0], minlength=on.experts))
        on.memory.write(call.experts, experts)
        slots[:] = experts["slot"]

    spare = experts["turn"] - call.round * call.spares
    served = np.flatnonzero((spare >= 0) & (spare < call.spares))
    slots[served] = [call.first_spare + n * call.spare_bytes for n in spare[served].tolist()]
    fetched = [*swapped_in, *served]
    on.work.claim(call.jobs, "the list of jobs", writes=True)
    on.memory.write(call.jobs, jobs_of(experts["matrices"][fetched], slots[fetched]))

    for_cpu = (ids >= 0) & (experts["turn"][ids] == ON_CPU)
    addresses = np.where((ids >= 0) & (slots[ids] > 0), slots[ids], np.uint64(NO_SLOT))
    addresses[for_cpu] = CPU_SLOT
    on.memory.write(call.slots.numbers.data, addresses)
    if for_cpu.any() and call.round == 0:
        _request_cpu(on, call, np.where(for_cpu, ids, -1))


def _step(on, call, experts, pairs):
    """Changes the records, and gives the experts that took a victim's slot."""
    at_home, pinned = experts["turn"] != ELSEWHERE, experts["matrices"][:, 0] > 0
    used, resident = at_home & (pairs > 0), experts["slot"] > 0
    missed = used & ~resident
    for rate, shift in (("fast", 3), ("slow", 7)):
        experts[rate] += at_home * ((used * ALWAYS - experts[rate]) >> shift)
    rising = np.argsort(experts["fast"] + 2 * experts["slow"] + (experts["prior"] >> 3), kind="stable")
    misses, idle = (rising[role[rising]] for role in (missed & pinned, resident & pinned & ~used))

    credit = int(on.memory.read(call.cpu.credit, 1, np.int32)[0]) if call.cpu.mailbox else 0
    for_cpu, credit = divmod(credit + call.cpu.share * len(misses), WHOLE_SHARE)
    if call.cpu.mailbox:
        on.memory.write(call.cpu.credit, np.int32(credit))
    victims = idle[: len(misses) - for_cpu]
    shared, queued, swapped_in = np.split(misses, [for_cpu, len(misses) - len(victims)])

    experts["slot"][swapped_in], experts["slot"][victims] = experts["slot"][victims], 0
    experts["turn"][at_home] = np.where(missed & ~pinned, ON_CPU, NO_TURN)[at_home]
    experts["turn"][shared], experts["turn"][queued] = ON_CPU, np.arange(len(queued))
    for count, among in (("pairs", used), ("missed_pairs", missed), ("cpu_pairs", experts["turn"] == ON_CPU)):
        experts[count] += (pairs * among).astype(np.uint32)
    experts["fetches"][misses[for_cpu:]] += 1
    return swapped_in


def ask_cpu(on, call):
    ids, experts = load_ids(on, call, call.tokens), on.memory.read(call.experts, on.experts, EXPERT)
    only_cpu = (experts["turn"] != ELSEWHERE) & (experts["slot"] == 0) & (experts["matrices"][:, 0] == 0)
    for_cpu = (ids >= 0) & only_cpu[ids]
    on.memory.write(call.slots.numbers.data, np.where(for_cpu, np.uint64(CPU_SLOT), np.uint64(NO_SLOT)))
    if for_cpu.any():
        _request_cpu(on, call, np.where(for_cpu, ids, -1))


def _request_cpu(on, call, ids):
    cpu = call.cpu
    require(cpu.mailbox, f"layer {call.layer} has experts for the CPU, and no mailbox")
    on.memory.write(cpu.ids, ids.astype(np.int32))
    on.memory.write(cpu.x, load_floats(on.memory, call.x, call.tokens, on.hidden))
    on.memory.write(cpu.mailbox + LAYER_AT, np.int32(call.layer))
    on.memory.write(cpu.mailbox + TOKENS_AT, np.int32(call.tokens))
    request = on.memory.read(cpu.requests, 1, np.uint32) + 1
    on.memory.write(cpu.requests, request)
    on.memory.write(cpu.mailbox + REQUESTED_AT, request)


def collect(on, call):
    addresses = on.memory.read(call.slots.numbers.data, on.tokens * on.top_k, np.uint64)
    pairs = [pair for pair in np.flatnonzero(addresses == CPU_SLOT).tolist() if pair % on.top_k < on.grid[1]]
    if not pairs:
        return
    in_time = _await_cpu(on, call.cpu)
    rows = on.memory.read(call.cpu.rows, len(addresses) * on.hidden, np.float32).reshape(-1, on.hidden)
    if not in_time:
        on.memory.write(call.status + Status.cpu_late.offset, np.int32(call.layer + 1))
        rows[:] = np.nan
    store_rows(on, call.rows, {pair: rows[pair] for pair in pairs})


def _await_cpu(on, cpu):
    """The pool's threads are real, so this wait is too."""
    wanted, deadline = on.memory.read(cpu.requests, 1, np.uint32), time.monotonic() + CPU_DEADLINE_S
    while on.memory.read(cpu.mailbox + SERVED_AT, 1, np.uint32) != wanted:
        stopped, patient = (on.memory.read(cpu.mailbox + at, 1, np.int32) for at in (STOPPED_AT, PATIENT_AT))
        if stopped or (time.monotonic() > deadline and not patient):
            return False
        time.sleep(0.0001)
    return True
