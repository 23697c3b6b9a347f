"""The time of a prompt, from the graph. benchmarks/planner.md has it in words."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from strata_compile.formats.graph.memory import pools
from strata_compile.formats.graph.operators import ModelGraph
from strata_compile.formats.kernels.batch import MOST_ROWS
from strata_compile.formats.kernels.scratch import workspace_row_bytes
from strata_compile.formats.machine import Gpu
from strata_compile.formats.manifest import Limit
from strata_compile.formats.model import Model
from strata_compile.formats.plans.flow import CHUNKS_A_HANDOFF, LEAST_STAGING_PAIRS
from strata_compile.planner.arrays import Floats, Ints
from strata_compile.planner.memory.host_memory import DISK_BYTES_PER_S, Holdings
from strata_compile.planner.placement import (
    Assignment,
    Assignments,
    Placement,
    layout_of,
    moe_rows,
    trunk_rows,
)
from strata_compile.planner.problem import Problem
from strata_compile.planner.routing.reuse import spot_uses
from strata_compile.planner.timing.decode_time import between_steps_us
from strata_compile.planner.timing.rates import Rates, rates_of
from strata_compile.planner.timing.work import expert_work, work_of

Parts = dict[Limit, float]  # microseconds

_TILE_WASTE_PAIRS = 20  # an expert's last tile is part empty, and its weights are decoded for it all the same
_LAUNCH_US = 40  # for each of a step's kernels in decode: here they are several, and each has a ragged end
_EXPERT_LAUNCHES = 2.5  # a layer's experts, counted likewise
_DENSE_GAIN = 1.15  # over the experts' rate, which `probe` measures: no rows are gathered or scattered
_UNHIDDEN = 0.25  # of the shorter of streaming and computing, since the fill takes multiprocessors too
_CPU_OPS_PER_S = 2 * 10**12  # nominal: eight cores
_US = 1e6


@dataclass(frozen=True)
class Chunks:
    count: int
    rows: float
    lent_bytes: int  # of each stage's arena, for the buffers of a chunk that is larger than the plan's


def prompt_parts_us(problem: Problem, placement: Placement, tokens: int) -> Parts:
    """Of a whole prompt. In a split its chunks flow through the stages, at the pace of the slowest."""
    graph = problem.model.graph
    assert graph
    prompt = _Prompt(problem, graph, placement, tokens)
    stages = [
        prompt.stage_us(index) for index, assignment in enumerate(placement.assignments) if assignment.layers
    ]
    slowest = max(stages, key=lambda stage: sum(stage.values()))
    parts = Counter[Limit]()
    for stage in stages:
        parts.update(
            {name: us * (prompt.chunks.count if stage is slowest else 1) for name, us in stage.items()}
        )
    # What they share holds all of the stages up.
    parts.update({name: us * prompt.chunks.count for name, us in prompt.host_us().items()})
    return dict(parts)


def chunks_of(problem: Problem, placement: Placement, tokens: int) -> Chunks:
    """As the runtime cuts a prompt: it borrows slots for larger chunks if that saves more than it costs."""
    model, planned = problem.model, problem.chunk_tokens
    assert model.graph
    row_bytes = _row_bytes(model)
    held = placement.sizes.T @ problem.slot_bytes
    most = min(MOST_ROWS, problem.options.context_tokens, int(held[::2].min()) // row_bytes)
    saved_bytes = (most / planned - 1) * held[1::2].sum() * Holdings.of(problem, placement).fetchable
    if layout_of(placement.assignments) == "peer" or saved_bytes <= 2 * most * row_bytes * len(
        placement.cards
    ):
        most = planned
    count = -(-tokens // most)
    if layout_of(placement.assignments) == "split":
        least = _least_rows(problem, placement.assignments, held[1::2])
        count = max(count, min(flowing_chunks(model, len(placement.cards), tokens), int(tokens // least)))
    rows = -(-tokens // count)
    return Chunks(count, rows, rows * row_bytes * (rows > planned))


def flowing_chunks(model: Model, stages: int, tokens: int) -> int:
    """The most that the runtime makes so as to keep the stages busy. An average expert gets enough pairs."""
    return min(CHUNKS_A_HANDOFF * (stages - 1), tokens * model.top_k // (LEAST_STAGING_PAIRS * model.experts))


def _least_rows(problem: Problem, assignments: Assignments, absent_bytes: Ints) -> float:
    """Of a split's chunk: each stage computes as long as it streams."""
    model, rows = problem.model, [1.0]
    assert model.graph
    work, each = work_of(model.graph), expert_work(model)
    for assignment, size_bytes in zip(assignments, absent_bytes, strict=True):
        gpu, own = (
            problem.machine.gpus[assignment.gpu],
            (assignment.layers.start <= work.layer) & (work.layer < assignment.layers.stop) & ~work.in_head,
        )
        routed = model.top_k * (each.matrix_ops + each.float_ops)[moe_rows(model, assignment.layers)].sum()
        row_us = (routed + (work.matrix_ops + work.float_ops) @ own) / rates_of(gpu).matrix_ops
        rows.append(size_bytes * _US / gpu.link_bytes_per_s / row_us)
    return max(rows)


def resident_us(problem: Problem, gpu: int, rows: int, tokens: int) -> Floats:
    """[all layers]: a mean chunk on a card that holds every expert."""
    model, card = problem.model, problem.machine.gpus[gpu]
    assert model.graph
    pairs = np.full(len(model.layers), float(rows * model.top_k))
    routed_us = experts_us(model, rates_of(card), pairs, np.minimum(pairs, model.experts))
    layers_us: Floats = _dense_us(model.graph, card, rows, tokens).sum(axis=0)
    layers_us[[layer.index for layer in model.layers[: trunk_rows(model)]]] += routed_us[: trunk_rows(model)]
    return layers_us


def overlapped_us(busy_us: Floats, stream_us: Floats) -> Floats:
    return np.asarray(np.maximum(busy_us, stream_us) + _UNHIDDEN * np.minimum(busy_us, stream_us))


def experts_us(model: Model, rates: Rates, pairs: Floats, experts: Floats) -> Floats:
    """[MoE layers]: for so many pairs of a token and an expert, among so many different experts."""
    work = expert_work(model)
    pair_us = work.matrix_ops / rates.matrix_ops + work.float_ops / rates.float_ops
    products_us = (pairs + _TILE_WASTE_PAIRS * experts) * pair_us
    return np.asarray(
        np.hypot(products_us, experts * work.weight_bytes / rates.bytes)
        + pairs * work.value_bytes / rates.bytes
    )


def matrix_ops_per_s(model: Model, gpu: Gpu, tokens: int, layer_us: float) -> float | None:
    """The rate at which the model's one layer takes that long, with all its experts used. None if at none."""
    rates, pairs, experts = rates_of(gpu), np.array([tokens * model.top_k]), np.array([model.experts])
    tried = np.geomspace(1e-2, 1e11, 1024)
    times_us = [experts_us(model, replace(rates, matrix_ops=ops), pairs, experts)[0] for ops in tried]
    return (
        float(np.interp(-layer_us, np.negative(times_us), tried)) * _US if layer_us > times_us[-1] else None
    )


class _Prompt:
    """Its mean chunk. Arrays are [MoE layers, spots]."""

    def __init__(self, problem: Problem, graph: ModelGraph, placement: Placement, tokens: int) -> None:
        model = problem.model
        self._problem, self._graph, self._assignments, self._tokens = (
            problem,
            graph,
            placement.assignments,
            tokens,
        )
        self.chunks, self._holdings = chunks_of(problem, placement, tokens), Holdings.of(problem, placement)
        runs = (np.arange(len(model.layers)) < trunk_rows(model))[:, None]
        self._pairs = spot_uses(problem, placement) * self.chunks.rows * runs
        sizes = placement.sizes
        self._experts = sizes * -np.expm1(-self._pairs / np.maximum(sizes, 1))  # those that the chunk uses
        self._blob_bytes = expert_work(model).weight_bytes

    def stage_us(self, index: int) -> Parts:
        """Of a primary with its peers, or of a stage."""
        assignment, gpus = self._assignments[index], self._problem.machine.gpus
        rows = moe_rows(self._problem.model, assignment.layers)
        cards = [index] if assignment.role == "stage" else range(len(self._assignments))
        dense_us = _dense_us(self._graph, gpus[assignment.gpu], self.chunks.rows, self._tokens)
        products_us, attention_us, launches_us = dense_us[
            :, assignment.layers.start : assignment.layers.stop
        ].sum(axis=1)
        computing_us, sending_us = np.array([self._layers_us(card, assignment) for card in cards]).swapaxes(
            0, 1
        )
        layers_us = (computing_us + sending_us).max(axis=0)[rows].sum()
        arithmetic_us = computing_us.max(axis=0)[rows].sum()
        ends = (assignment.layers.start > 0) + (assignment.layers.stop < self._graph.layer_count)
        parts: Parts = {
            "arithmetic": products_us + arithmetic_us,
            "attention": attention_us,
            "launches": launches_us + len(rows) * _EXPERT_LAUNCHES * _LAUNCH_US,
            "cards": layers_us - arithmetic_us + ends * self._rows_us(self.chunks.rows, gpus[assignment.gpu]),
        }
        busy_us, stream_us = sum(parts.values()), max(map(self._streaming_us, cards))
        if stream_us <= busy_us:
            return parts | {"link": _UNHIDDEN * stream_us}
        return {name: _UNHIDDEN * us for name, us in parts.items()} | {"link": stream_us}

    def host_us(self) -> Parts:
        model, holdings = self._problem.model, self._holdings
        work = expert_work(model)
        ops = work.matrix_ops + work.float_ops
        absent_bytes = float(self._experts[:, 1::2].sum(axis=1) @ work.weight_bytes)
        return {
            "cpu": (1 - holdings.fetchable) * (self._pairs[:, 1::2].sum(axis=1) @ ops) * _US / _CPU_OPS_PER_S,
            "disk": holdings.on_disk * absent_bytes * _US / DISK_BYTES_PER_S,
            "host": between_steps_us(self._graph),
        }

    def _layers_us(self, card: int, runner: Assignment) -> tuple[Floats, Floats]:
        """[MoE layers]: computing its experts, and on a peer getting x and sending each pair's row."""
        gpus, assignment = self._problem.machine.gpus, self._assignments[card]
        shares = np.array([1, self._holdings.fetchable])
        pairs, experts = (each[:, 2 * card : 2 * card + 2] @ shares for each in (self._pairs, self._experts))
        computing_us = experts_us(self._problem.model, rates_of(gpus[assignment.gpu]), pairs, experts)
        sent = (self.chunks.rows + pairs) * (pairs > 0) * (assignment.role == "peer")
        ends = [assignment] if assignment.gpu in gpus[runner.gpu].peer_access else [assignment, runner]
        return computing_us, sent * sum(self._rows_us(1, gpus[end.gpu]) for end in ends)

    def _streaming_us(self, card: int) -> float:
        """Lent experts stream too, and are fetched back once."""
        absent_bytes = self._experts[:, 2 * card + 1] @ self._blob_bytes * self._holdings.fetchable
        lent_bytes = self.chunks.lent_bytes * (1 + 1 / self.chunks.count)
        link_bytes_per_s = self._problem.machine.gpus[self._assignments[card].gpu].link_bytes_per_s
        return float((absent_bytes + lent_bytes) * _US / link_bytes_per_s)

    def _rows_us(self, rows: float, gpu: Gpu) -> float:
        return rows * self._problem.model.hidden * 4 * _US / gpu.link_bytes_per_s


@lru_cache(maxsize=256)
def _dense_us(graph: ModelGraph, gpu: Gpu, rows: float, tokens: int) -> Floats:
    """[products, attention and launches; all layers]: for a mean chunk of a prompt of so many tokens."""
    work, rates = work_of(graph), rates_of(gpu)
    each = np.where(work.in_head, 1, rows)
    products_us = each * (work.matrix_ops / rates.matrix_ops / _DENSE_GAIN + work.float_ops / rates.float_ops)
    walking_us = work.walked / rates.walked * np.maximum(work.walkers / rates.multiprocessors, 1)
    reach = np.minimum(work.looks.reach, tokens)
    steps_us = (
        np.hypot(products_us, work.weight_bytes / rates.bytes)
        + each * (work.value_bytes / rates.bytes + walking_us),
        each * work.by_step((reach - reach**2 / (2 * tokens)) * work.looks.prompt_ops) / rates.float_ops,
        work.launches * _LAUNCH_US,
    )
    return np.stack([np.bincount(work.layer, us * ~work.drafting, graph.layer_count) for us in steps_us])


@lru_cache(maxsize=16)
def _row_bytes(model: Model) -> int:
    assert model.graph
    return pools(model.graph, workspace_row_bytes(model)).body.row_bytes
