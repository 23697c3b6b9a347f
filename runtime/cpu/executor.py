"""Runs a graph on the CPU. A step is one native call, which comes back early only to look for Ctrl-C."""

import ctypes
import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.graph.operators import (
    Attend,
    Blend,
    Delta,
    Index,
    Linear,
    Mix,
    ModelGraph,
    Operator,
    Scan,
    Value,
    WeightSource,
)
from strata_compile.formats.graph.weights import relayed_row_bytes
from strata_compile.formats.kernels.batch import Mode
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS
from strata_compile.formats.kernels.slot import slot_matrices
from strata_compile.runtime.backend import not_numbers_error
from strata_compile.runtime.cpu.backend import CpuBackend
from strata_compile.runtime.cpu.experts.tasks import NO_TASK
from strata_compile.runtime.cpu.host import chosen_path
from strata_compile.runtime.cpu.instructions import INSTRUCTION_BYTES
from strata_compile.runtime.cpu.interpreter import interpret, run_task
from strata_compile.runtime.cpu.lowering import Lowered
from strata_compile.runtime.cpu.operators.match import find_match
from strata_compile.runtime.cpu.operators.sampling import sample
from strata_compile.runtime.cpu.store import HostStore
from strata_compile.runtime.cpu.threads.entries import address_of, first_call
from strata_compile.runtime.host.interrupts import allow_interrupt
from strata_compile.runtime.model.steps import AtRouter, Batch, Draw, Feed, accepted
from strata_compile.runtime.model.store import Bounds
from strata_compile.runtime.tensors.view import View

# Other requests and a cancellation wait for a prompt's step, so it has about a second of int8 products.
_STEP_PRODUCTS_A_THREAD = 100 * 10**9
_ATTENTION_COST = 3  # of one of its products, in those
_STATE_COST = 16  # of taking one number of a recurrent state through a token
_EXPERT_COST = 8  # of reading and decoding a weight. A step is long enough to pay for that in every expert
_LEAST_ROWS, _MOST_ROWS = 16, 512


class CpuExecutor:
    streams_misses, stages_at_once = False, 1

    def __init__(
        self, backend: CpuBackend, graph: ModelGraph, dense: WeightSource, bounds: Bounds, *, by_layer: bool
    ) -> None:
        settings, threads = backend.manifest.settings, backend.pool.threads
        self._backend, self._vocabulary, self._by_layer = backend, graph.vocabulary, by_layer
        self._graph = graph
        self._paged = [each for each in graph.operators if isinstance(each, Attend | Index)]
        model = backend.manifest.model
        expert = sum(m.rows * m.columns for layer in model.layers for m in slot_matrices(model, layer))
        body = (each for each in graph.operators if each.layer < graph.layer_count)
        self._row_products = model.top_k * expert + sum(map(_row_products, body))
        self._step_products = max(threads * _STEP_PRODUCTS_A_THREAD, _EXPERT_COST * model.experts * expert)
        self.most_rows = settings.chunk_tokens if by_layer else self.prompt_rows(0)
        self.least_rows, rows = self.most_rows, max(self.most_rows, WINDOW_TOKENS)
        store = HostStore(graph, bounds)
        backend.at_close(store.close)
        self.stores, self.name = [store], f"cpu-{chosen_path().name}"
        self._lowered = Lowered(graph, dense, rows, store, threads)
        backend.at_close(partial(delattr, self, "_lowered"))

        self._draft_logits = np.empty((0, graph.vocabulary), np.float32)
        self._histories = np.zeros((bounds.sequences, bounds.longest), np.int32)
        first = self._lowered.instructions.ctypes.data
        first_call(run_task, first, NO_TASK, 0, 0)
        self._run_task = address_of(run_task)
        backend.pool.lead(partial(first_call, interpret), self._run_task, first, first)

    def prompt_rows(self, length: int) -> int:
        attention = sum(_paged_products(self._graph, each, length) for each in self._paged)
        rows = self._step_products // (self._row_products + _ATTENTION_COST * attention)
        return min(max(rows, _LEAST_ROWS), _MOST_ROWS, self._backend.manifest.settings.chunk_tokens)

    def logits(self, batch: Batch, at_router: AtRouter | None = None) -> NDArray[np.float32]:
        return self._run_step(batch, self._lowered.body, self._lowered.ending, at_router)

    def sample(self, batch: Batch, draws: Sequence[Draw]) -> list[int]:
        tokens = [sample(*each) for each in zip(self.logits(batch), draws, strict=True)]
        chosen, matches = tokens, self._matches(batch, tokens) if batch.looks_up else []
        for n in range(batch.ahead):
            batch = self._draft_after(batch, chosen, is_first=not n)
            chosen = [sample(each, Draw()) for each in self._draft_logits]
            tokens = tokens + chosen
        return tokens + matches

    def write_history(self, sequence: int, tokens: NDArray[np.int32]) -> None:
        self._histories[sequence, : len(tokens)] = tokens

    def pass_on(self, batch: Batch, meanwhile: Callable[[], None]) -> NDArray[np.uint8]:
        self._run_step(batch, self._lowered.body, ())
        meanwhile()
        message, pairs = self._message(batch.rows, dict(sorted(self._lowered.at_head.items())))
        for in_message, own in pairs:
            in_message[:] = own
        return message

    def finish(self) -> None:
        """Every step has finished on return."""

    def draft_logits(self, feeds: int) -> NDArray[np.float32]:
        return self._draft_logits[:feeds]

    def take_back(self, rows: int) -> None:
        self._backend.take_back(rows, self._backend.manifest.model.trunk.layer_count)

    def _matches(self, batch: Batch, chosen: Sequence[int]) -> list[int]:
        words, first = list[int](), 0
        for feed, position in zip(batch.feeds, batch.positions, strict=True):
            history, count = self._histories[feed.sequence], accepted(feed.tokens, chosen[first:])
            history[position : position + len(feed.tokens)] = feed.tokens
            words += find_match(history[: position + count], chosen[first + count - 1])
            first += len(feed.tokens)
        return words

    def _draft_after(self, batch: Batch, chosen: Sequence[int], *, is_first: bool) -> Batch:
        """Runs the draft layer on the token after each feed's accepted rows, and gives that batch."""
        draft, feeds, positions, first = self._lowered.draft, list[Feed](), list[int](), 0
        assert draft
        row_bytes = 4 * int(self._lowered.instructions["width"][draft.layer.start - 1])
        for n, (feed, position) in enumerate(zip(batch.feeds, batch.positions, strict=True)):
            count = accepted(feed.tokens, chosen[first:])
            source = (draft.x if is_first else draft.result) + (first + count - 1) * row_bytes
            ctypes.memmove(draft.out + n * row_bytes, source, row_bytes)
            feeds.append(Feed(feed.sequence, [max(chosen[first + count - 1], 0)]))
            positions.append(position + count - draft.in_place)
            first += len(feed.tokens)
        following = Batch(Mode.DECODE, feeds, positions, len(feeds))
        self._describe(following)
        self._run(draft.angles.start, draft.angles.stop)
        self._draft_logits = self._run_step(following, draft.layer, [draft.head])
        return following

    def _run_step(
        self, batch: Batch, body: range, ending: Sequence[range], at_router: AtRouter | None = None
    ) -> NDArray[np.float32]:
        lowered = self._lowered
        logits = np.empty((self._describe(batch), self._vocabulary), np.float32)
        if ending:
            lowered.instructions["out"][ending[-1][-1]] = logits.ctypes.data
        if batch.receive:
            message, pairs = self._message(batch.rows, lowered.received)
            batch.receive(message)
            for in_message, own in pairs:
                own[:] = in_message
        ranks = range(*(bisect_left(lowered.routers, each) for each in (body.start, body.stop)))
        pauses = at_router or self._by_layer or not self._backend.pool.is_located
        done = self._run_layers(body.start, ranks, batch.rows, at_router) if pauses else body.start
        for span in (range(done, body.stop), *ending):
            self._run(span.start, span.stop)
        ids = lowered.ids[ranks.start : ranks.stop, : batch.rows]
        self._backend.follow(ids, ranks.start, is_prompt=batch.mode == Mode.PROMPT)
        return logits

    def _message(
        self, rows: int, addresses: Mapping[Value, int]
    ) -> tuple[NDArray[np.uint8], list[tuple[NDArray[np.float32], NDArray[np.float32]]]]:
        """An empty one between hosts, and for each value its place there and here."""
        message, pairs, start = np.zeros(rows * relayed_row_bytes(self._graph, addresses), np.uint8), [], 0
        for value, address in addresses.items():
            width, end = self._graph.widths[value], start + rows * relayed_row_bytes(self._graph, [value])
            own = np.asarray(View.packed(address, (rows, width), "float32", None, None))
            pairs.append((message[start:end].view(np.float32).reshape(rows, -1)[:, :width], own))
            start = end
        return message, pairs

    def _describe(self, batch: Batch) -> int:
        """It gives the number of outputs."""
        lowered, outputs, first = self._lowered, batch.outputs, 0
        lowered.outputs[: len(outputs)], instructions = outputs, lowered.instructions
        instructions["rows"][: lowered.head], instructions["rows"][lowered.head :] = batch.rows, len(outputs)
        instructions["flag"][lowered.deltas] = batch.mode == Mode.PROMPT
        for feed, position in zip(batch.feeds, batch.positions, strict=True):
            rows = self._lowered.batch[first : first + len(feed.tokens)]
            rows["token"], rows["sequence"] = feed.tokens, feed.sequence
            rows["position"] = np.arange(position, position + len(rows))
            first += len(rows)
        if self._lowered.ngram_rows is not None and batch.read_ngrams:
            self._lowered.ngram_rows[: batch.rows] = batch.read_ngrams()
        return len(outputs)

    def _run_layers(self, done: int, ranks: range, rows: int, at_router: AtRouter | None) -> int:
        """Up to the last of these MoE layers' experts, with a turn for Python before and after each."""
        lowered, pool = self._lowered, self._backend.pool
        for rank in ranks:
            router, (experts, layer), ids = lowered.routers[rank], lowered.experts[rank], lowered.ids[rank]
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
        case Blend() if operator.matrix:
            return _ATTENTION_COST * operator.matrix.shape[0]
        case Delta() | Scan():
            return _STATE_COST * math.prod(operator.state_shape)
        case _:
            return 0


def _paged_products(graph: ModelGraph, paged: Attend | Index, length: int) -> int:
    """Of the last row of a sequence so long."""
    if isinstance(paged, Index):
        return paged.heads * paged.head_dim * (length // paged.block_tokens)
    most = (
        paged.sliding_window
        if paged.blocks is None
        else (graph.widths[paged.blocks] + 1) * paged.block_tokens
    )
    if paged.summaries is not None:
        blocks = length if paged.blocks is None else graph.widths[paged.blocks]
        most = (paged.sliding_window or 0) + min(length // paged.block_tokens, blocks)
    return 2 * paged.heads * paged.head_dim * min(length, most or length)
