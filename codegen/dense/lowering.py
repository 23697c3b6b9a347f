"""Lowers a graph's steps to launches, and compiles the kernels that those name."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from typing import get_args

from strata_compile.codegen.cache import compile_cached
from strata_compile.codegen.dense.attention import lower_attention
from strata_compile.codegen.dense.delta import lower_delta
from strata_compile.codegen.dense.draft import (
    lower_accept,
    lower_centre,
    lower_join,
    lower_match,
    lower_pair,
    lower_previous,
)
from strata_compile.codegen.dense.index import lower_compress, lower_index
from strata_compile.codegen.dense.kernel import Bound, KernelSpec, Places, render_kernel
from strata_compile.codegen.dense.linear import lower_projection
from strata_compile.codegen.dense.rows import gather, lay_out, lower_chain, lower_lookup, lower_ngrams
from strata_compile.codegen.dense.sample import lower_greedy, lower_sampled
from strata_compile.codegen.dense.scan import lower_scan
from strata_compile.codegen.dense.streams import lower_blending, lower_connection, lower_recall, lower_spread
from strata_compile.codegen.limits import Limits, most_registers
from strata_compile.formats.graph.draft import draft_of
from strata_compile.formats.graph.fusion import (
    AttentionStep,
    Blending,
    Chain,
    Connection,
    Lookup,
    Mixture,
    Projection,
    Unfused,
    beside_experts,
    reads,
    writes,
)
from strata_compile.formats.graph.memory import Pool, crossing, pools, steps_without_drafting
from strata_compile.formats.graph.operators import (
    Centre,
    Compress,
    Delta,
    Draft,
    Index,
    Join,
    ModelGraph,
    Ngrams,
    Pair,
    Recall,
    Receive,
    Scan,
    Send,
    Spread,
)
from strata_compile.formats.graph.weights import all_weights
from strata_compile.formats.kernels.program import (
    DenseKernel,
    Drafting,
    ExpertsCall,
    Launch,
    Program,
    Regime,
    Space,
)
from strata_compile.formats.kernels.scratch import workspace_row_bytes
from strata_compile.formats.model import Model, align

Progress = Callable[[str, int, int], None]  # an architecture, its kernels that are done, and all of them
_FEW_ROWS: tuple[Regime, ...] = "one", "window"


def compile_program(
    model: Model,
    graph: ModelGraph,
    arch: str,
    limits: Limits | None = None,
    pool: Executor | None = None,
    progress: Progress | None = None,
) -> Program:
    """With the `limits` of an older architecture, it takes that one's code path."""
    lowering = _Lowering(model, graph, limits or Limits.of(arch))
    program, kernels = lowering.program(), []
    with ThreadPoolExecutor(os.cpu_count()) as own:
        for kernel in (pool or own).map(lambda spec: _compile(spec, arch, lowering.limits), lowering.names):
            kernels.append(kernel)
            if progress:
                progress(arch, len(kernels), len(lowering.names))
    return replace(program, kernels=tuple(kernels))


def _compile(spec: KernelSpec, arch: str, limits: Limits) -> DenseKernel:
    """Left to itself, the assembler may spill to fit one more block. It then gets more registers."""
    name, registers = spec.name, spec.registers
    while True:
        source = render_kernel(spec, arch, limits, registers)
        compiled = compile_cached(source, arch)
        usage = compiled.usage[name]
        more = min(align(max(usage.registers, registers or 0), 8) + 16, most_registers(spec.threads))
        if spec.registers or not usage.local_bytes or more == registers:
            return DenseKernel(name, spec.grid, spec.threads, spec.shared_bytes, source, compiled.cubin)
        registers = more


def _kernels_of(
    step: Lookup | Projection | AttentionStep | Connection | Blending | Chain | Unfused,
    at: Places,
    regime: Regime,
    limits: Limits,
) -> list[Bound]:
    match step:
        case Lookup():
            return [lower_lookup(step, at)]
        case Ngrams():
            return [lower_ngrams(step, at)]
        case Projection():
            return lower_projection(step, at, regime, limits)
        case Compress():
            return [lower_compress(step, at)]
        case Index():
            return lower_index(step, at, regime)
        case AttentionStep():
            return lower_attention(step, at, regime, limits)
        case Delta():
            return lower_delta(step, at, regime, limits)
        case Scan():
            return lower_scan(step, at, regime)
        case Connection():
            return lower_connection(step, at, regime, limits)
        case Blending():
            return lower_blending(step, at, regime)
        case Spread():
            return [lower_spread(step, at)]
        case Recall():
            return lower_recall(step, at)
        case Chain():
            return [lower_chain(step, at)]
        case Draft():
            return [lower_previous(step, at)]
        case Pair():
            return [lower_pair(step, at)]
        case Centre():
            return [lower_centre(step, at)]
        case Join():
            return [lower_join(step, at)]
        case Receive() | Send():  # the runtime copies their values
            return []


class _Lowering:
    def __init__(self, model: Model, graph: ModelGraph, limits: Limits) -> None:
        self._graph, self.limits = graph, limits
        self._pools = pools(graph, workspace_row_bytes(model))
        self._weights = {weight: n for n, weight in enumerate(all_weights(graph.operators))}
        self.names: dict[KernelSpec, str] = {}

    def program(self) -> Program:
        """Without its kernels, which are then in `names`."""
        graph, body_steps, head_steps = self._graph, self._pools.body_steps, self._pools.head_steps
        body, head, drafting = range(len(body_steps)), range(len(head_steps)), None
        if draft := draft_of(graph):
            own = next(n + 1 for n in head if draft.logits in writes(head_steps[n]))
            drafting = self._drafting(draft, body[body_steps.index(draft) + 1 :], head[:own])
            body, head = body[: steps_without_drafting(graph, body_steps)], head[own:]
        logits = self._places("head", self._pools.head, 0).value(graph.logits)
        return Program(
            kernels=(),
            bodies={each: tuple(self._steps("values", body, each)) for each in get_args(Regime)},
            heads=self._heads(head),
            greedy=self._launches(graph.layer_count, lower_greedy(graph.vocabulary, logits)),
            sampled=self._launches(graph.layer_count, lower_sampled(graph.vocabulary, logits)),
            match=self._launches(graph.layer_count, [lower_match()])[0],
            lay_out=self._name(lay_out()),
            drafting=drafting,
        )

    def _drafting(self, draft: Draft, layer: range, head: range) -> Drafting:
        graph, in_body = self._graph, self._places("values", self._pools.body, 0)
        accepts = (lower_accept(draft, x, in_body) for x in (draft.x, draft.result))
        first, later = self._launches(graph.layer_count, accepts)
        layers = {each: tuple(self._steps("values", layer, each)) for each in _FEW_ROWS}
        logits = self._places("head", self._pools.head, 0).value(draft.logits)
        greedy = self._launches(graph.layer_count, lower_greedy(graph.vocabulary, logits))
        return Drafting(first, later, layers, self._heads(head), greedy)

    def _heads(self, places: range) -> dict[Regime, tuple[Launch, ...]]:
        """Those of the head's steps, after gathering what they read of the body."""
        graph, pools = self._graph, self._pools
        read = {value for n in places for value in reads(pools.head_steps[n])}
        at = self._places("values", pools.body, 0), self._places("head", pools.head, 0)
        gathers = [gather(value, *at) for value in crossing(graph, graph.layer_count) if value in read]
        return {
            regime: self._launches(graph.layer_count, gathers)
            + tuple(each for each in self._steps("head", places, regime) if isinstance(each, Launch))
            for regime in _FEW_ROWS
        }

    def _steps(self, space: Space, places: range, regime: Regime) -> Iterator[Launch | ExpertsCall]:
        """Those of the head, or of the body."""
        pools = self._pools
        steps, pool = (pools.head_steps, pools.head) if space == "head" else (pools.body_steps, pools.body)
        beside, counts = beside_experts(steps), dict[int, int]()
        for index in places:
            step = steps[index]
            at = self._places(space, pool, index)
            if isinstance(step, Mixture):
                x, ids, weights, y = (
                    pool.values[each] for each in (step.x, step.ids, step.weights, step.out)
                )
                addend = None if step.addend is None else pool.values[step.addend]
                count = sum(counts[each] for each in beside[index])
                yield ExpertsCall(step.layer, x, ids, weights, y, addend, at.temporaries[0], count)
            else:
                kernels = _kernels_of(step, at, regime, self.limits)
                counts[index] = len(kernels)
                yield from self._launches(step.layer, kernels)

    def _places(self, space: Space, pool: Pool, step: int) -> Places:
        return Places(self._graph, self._weights, space, pool.values, pool.temporaries[step])

    def _launches(self, layer: int, kernels: Iterable[Bound]) -> tuple[Launch, ...]:
        return tuple(Launch(layer, self._name(each.spec), each.arguments) for each in kernels)

    def _name(self, spec: KernelSpec) -> str:
        if spec not in self.names:
            self.names[spec] = spec.name
        return self.names[spec]
