"""Runs a graph on the CPU. A step is one native call, which comes back early only to look for Ctrl-C."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.batch import Mode
from strata_compile.formats.graph.operators import (
    Delta,
    Graph,
    Index,
    Linear,
    Mix,
    Operator,
    Paged,
    WeightSource,
)
from strata_compile.formats.scratch import WINDOW_TOKENS
from strata_compile.formats.slot import slot_matrices
from strata_compile.runtime.backend import not_numbers_error
from strata_compile.runtime.cpu.backend import CpuBackend
from strata_compile.runtime.cpu.entries import address_of, first_call
from strata_compile.runtime.cpu.host import chosen_path
from strata_compile.runtime.cpu.instructions import INSTRUCTION_BYTES
from strata_compile.runtime.cpu.interpreter import interpret, run_task
from strata_compile.runtime.cpu.lowering import Lowered
from strata_compile.runtime.cpu.sampling import sample
from strata_compile.runtime.cpu.store import HostStore
from strata_compile.runtime.cpu.tasks import NO_TASK
from strata_compile.runtime.interrupts import allow_interrupt
from strata_compile.runtime.model.steps import AtRouter, Batch, Draw
from strata_compile.runtime.model.store import Bounds
from strata_compile.runtime.view import View

# Other requests and a cancellation wait for a prompt's step, so it has about a second of int8 products.
_STEP_PRODUCTS_A_THREAD = 100 * 10**9
_ATTENTION_COST = 3  # of one of its products, in those
_STATE_COST = 16  # of taking one number of a Delta's state through a token
_EXPERT_COST = 8  # of reading and decoding a weight. A step is long enough to pay for that in every expert
_LEAST_ROWS, _MOST_ROWS = 16, 512


class CpuExecutor:
    streams_misses = False

    def __init__(
        self, backend: CpuBackend, graph: Graph, dense: WeightSource, bounds: Bounds, *, by_layer: bool
    ) -> None:
        settings, threads = backend.manifest.settings, backend.pool.threads
        self._backend, self._vocabulary, self._by_layer = backend, graph.vocabulary, by_layer
        self._graph, self._paged = graph, [each for each in graph.operators if isinstance(each, Paged)]
        model = backend.manifest.model
        expert = sum(m.rows * m.columns for layer in model.layers for m in slot_matrices(model, layer))
        body = (each for each in graph.operators if each.layer < graph.layer_count)
        self._row_products = model.top_k * expert + sum(map(_row_products, body))
        self._step_products = max(threads * _STEP_PRODUCTS_A_THREAD, _EXPERT_COST * model.experts * expert)
        self.most_rows = settings.chunk_tokens if by_layer else self.prompt_rows(0)
        rows = max(self.most_rows, WINDOW_TOKENS)
        store = HostStore(graph, bounds)
        backend.at_close(store.close)
        self.stores, self.name = [store], f"cpu-{chosen_path().name}"
        self._lowered = Lowered(graph, dense, rows, store, threads)
        backend.at_close(partial(delattr, self, "_lowered"))

        first = self._lowered.instructions.ctypes.data
        first_call(run_task, first, NO_TASK, 0, 0)
        self._run_task = address_of(run_task)
        backend.pool.lead(partial(first_call, interpret), self._run_task, first, first)

    def prompt_rows(self, length: int) -> int:
        attention = sum(_paged_products(self._graph, each, length) for each in self._paged)
        rows = self._step_products // (self._row_products + _ATTENTION_COST * attention)
        return min(max(rows, _LEAST_ROWS), _MOST_ROWS, self._backend.manifest.settings.chunk_tokens)

    def logits(self, batch: Batch, at_router: AtRouter | None = None) -> NDArray[np.float32]:
        lowered, outputs = self._lowered, batch.outputs
        logits, instructions = np.empty((len(outputs), self._vocabulary), np.float32), lowered.instructions
        self._describe(batch)
        lowered.outputs[: len(outputs)] = outputs
        instructions["rows"][: lowered.head], instructions["rows"][lowered.head :] = batch.rows, len(outputs)
        instructions["flag"][lowered.deltas] = batch.mode == Mode.PROMPT
        instructions["out"][-1] = logits.ctypes.data
        pauses = at_router or self._by_layer or not self._backend.pool.is_located
        done = self._run_layers(batch.rows, at_router) if pauses else 0
        self._run(done, len(instructions))
        self._backend.follow(lowered.ids[:, : batch.rows], is_prompt=batch.mode == Mode.PROMPT)
        return logits

    def sample(self, batch: Batch, draws: Sequence[Draw]) -> list[int]:
        return [sample(*each) for each in zip(self.logits(batch), draws, strict=True)]

    def _describe(self, batch: Batch) -> None:
        first = 0
        for feed, position in zip(batch.feeds, batch.positions, strict=True):
            rows = self._lowered.batch[first : first + len(feed.tokens)]
            rows["token"], rows["sequence"] = feed.tokens, feed.sequence
            rows["position"] = np.arange(position, position + len(rows))
            first += len(rows)
        if self._lowered.ngram_rows is not None and batch.ngram_rows is not None:
            self._lowered.ngram_rows[: batch.rows] = batch.ngram_rows

    def _run_layers(self, rows: int, at_router: AtRouter | None) -> int:
        """Up to the last experts, with a turn for Python before and after each layer's."""
        lowered, pool, done = self._lowered, self._backend.pool, 0
        for router, (experts, layer), ids in zip(lowered.routers, lowered.experts, lowered.ids, strict=True):
            done = self._run(done, router + 1)
            if at_router:
                self._require_numbers(router, layer, rows)
                at_router(layer, ids[:rows])
            pool.locate(layer, ids[:rows])
            done = self._run(done, experts + 1)
            if self._by_layer:
                pool.release(layer)
        return done

    def _require_numbers(self, router: int, layer: int, rows: int) -> None:
        record = self._lowered.instructions[router]
        logits = View.packed(int(record["x"]), (rows, int(record["size"])), "float32", None, None)
        if not np.isfinite(np.asarray(logits)).all():
            raise not_numbers_error(layer)

    def _run(self, first: int, end: int) -> int:
        """Those instructions. Between two of them no thread is at work, so Ctrl-C does no harm there."""
        at, last = (self._lowered.instructions.ctypes.data + n * INSTRUCTION_BYTES for n in (first, end))
        while at < last:
            allow_interrupt()
            at = self._backend.pool.lead(interpret, self._run_task, at, last)
        return end


def _row_products(operator: Operator) -> int:
    """A row's cost in an operator, unless that grows with the context."""
    match operator:
        case Linear():
            return math.prod(operator.weight.shape)
        case Mix():
            return math.prod(operator.down.shape) + math.prod(operator.up.shape)
        case Delta():
            return _STATE_COST * operator.value_heads * operator.head_dim**2
        case _:
            return 0


def _paged_products(graph: Graph, paged: Paged, length: int) -> int:
    """Of the last row of a sequence so long."""
    if isinstance(paged, Index):
        return paged.heads * paged.head_dim * (length // paged.block_tokens)
    most = paged.window if paged.blocks is None else (graph.widths[paged.blocks] + 1) * paged.block_tokens
    return 2 * paged.heads * paged.head_dim * min(length, most or length)
