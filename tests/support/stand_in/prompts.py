"""templates/group.cuh and prompt.cuh."""

import numpy as np

from strata_compile.runtime.cuda.arguments import ELSEWHERE, EXPERT, jobs_of
from support.stand_in.arithmetic import input_terms, load_ids
from support.stand_in.errors import require
from support.stand_in.expert import down_rows, load_prepared, write_inner

_TILE = np.dtype([("slot", np.uint64), ("first", np.int32), ("count", np.int16), ("expert", np.int16)])


def group(on, call):
    prompt, ids = call.prompt, load_ids(on, call, call.tokens)
    experts = on.memory.read(call.experts, on.experts, EXPERT)
    pairs = np.bincount(ids[ids >= 0], minlength=on.experts) * (experts["turn"] != ELSEWHERE)
    missed, pinned = (pairs > 0) & (experts["slot"] == 0), experts["matrices"][:, 0] > 0
    for count, among in (("pairs", True), ("missed_pairs", missed), ("cpu_pairs", missed & ~pinned)):
        experts[count] += (pairs * among).astype(np.uint32)
    experts["fetches"] += missed & pinned
    on.memory.write(call.experts, experts)

    queue, slots = np.flatnonzero(missed & pinned), experts["slot"].copy()
    require(len(queue) <= prompt.rounds * prompt.lot, "a prompt has too few rounds for its misses")
    slots[queue] = [call.first_spare + turn % call.spares * call.spare_bytes for turn in range(len(queue))]
    on.work.claim(call.jobs, "the list of jobs", writes=True)
    on.memory.write(call.jobs, jobs_of(experts["matrices"][queue], slots[queue]))

    order, resident, streamed, counts = [], [], [], np.zeros(2 + on.experts, np.int32)
    for expert in np.flatnonzero((pairs > 0) & (slots > 0)).tolist():
        for first in range(0, pairs[expert], prompt.tile_pairs):
            tile = slots[expert], len(order) + first, min(prompt.tile_pairs, pairs[expert] - first), expert
            (streamed if missed[expert] else resident).append(tile)
        order += np.flatnonzero(ids == expert).tolist()
        if missed[expert]:
            counts[2 + np.searchsorted(queue, expert) :] = len(streamed)
    counts[0], streamed_at = len(resident), prompt.tiles_end - len(streamed) * _TILE.itemsize
    require(prompt.tiles + len(resident) * _TILE.itemsize <= streamed_at, "a prompt's tiles overlap")
    on.memory.write(prompt.tile_counts, counts)
    on.memory.write(prompt.order, np.array(order, np.int32))
    on.memory.write(prompt.tiles, np.array(resident, _TILE))
    if streamed:
        on.memory.write(streamed_at, np.array(streamed[::-1], _TILE))


def prompt_gate_up(on, call):
    for slot, expert, pairs in _tiles(on, call, on.matrices[:-1]):
        write_inner(on, call, slot, expert, pairs, load_prepared(on, call, pairs))


def prompt_down(on, call):
    for slot, expert, pairs in _tiles(on, call, on.matrices[-1:]):
        for pair, row in down_rows(on, call, slot, expert, pairs).items():
            on.memory.write(call.rows + pair * row.nbytes, row)


def _tiles(on, call, matrices):
    """The round's share of the resident ones, and its lot of the streamed."""
    prompt, round_ = call.prompt, call.round
    terms = 1 if all(matrix.coding.quantised for matrix in matrices) else input_terms(call)
    require(0 < prompt.tile_pairs * terms <= on.tile_columns, "a tile does not fit the kernel's columns")
    require(round_ < prompt.rounds, "a prompt has more rounds than it said")
    residents, *before = on.memory.read(prompt.tile_counts, 2 + on.experts, np.int32).tolist()
    resident = range(residents * round_ // prompt.rounds, residents * (round_ + 1) // prompt.rounds)
    streamed = range(before[round_ * prompt.lot], before[min((round_ + 1) * prompt.lot, on.experts)])
    for address in (
        *(prompt.tiles + number * _TILE.itemsize for number in resident),
        *(prompt.tiles_end - (number + 1) * _TILE.itemsize for number in streamed),
    ):
        slot, first, count, expert = on.memory.read(address, 1, _TILE)[0].tolist()
        yield slot, expert, on.memory.read(prompt.order + 4 * first, count, np.int32).tolist()
