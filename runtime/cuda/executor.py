"""Runs a whole model's steps on its cards. A step of a few rows is replayed from CUDA graphs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from strata_compile.formats.graph import memory
from strata_compile.formats.graph.caches import BlockLayout
from strata_compile.formats.graph.draft import draft_of
from strata_compile.formats.graph.memory import value_row_bytes
from strata_compile.formats.graph.operators import ModelGraph, Value, WeightSource
from strata_compile.formats.graph.weights import ngram_row_bytes, ngrams_of, relayed
from strata_compile.formats.kernels.batch import MOST_ROWS, Mode, record_bytes
from strata_compile.formats.kernels.program import Program, Regime
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS, workspace_row_bytes
from strata_compile.formats.plans.flow import LEAST_STAGING_PAIRS
from strata_compile.runtime.backend import Call, Transfer, stage_cards
from strata_compile.runtime.cuda.backend import CudaBackend
from strata_compile.runtime.cuda.flow import Chunk, Flow, Work
from strata_compile.runtime.cuda.histories import Histories
from strata_compile.runtime.cuda.record import Record, pinned_array
from strata_compile.runtime.cuda.stage_program import StageProgram, StepRows
from strata_compile.runtime.cuda.transfers.link import WINDOW_BYTES
from strata_compile.runtime.cuda.transfers.ring import Ring
from strata_compile.runtime.cuda.vram.store import CardStore
from strata_compile.runtime.model.chunks import RowCost
from strata_compile.runtime.model.steps import AtRouter, Batch, Draw
from strata_compile.runtime.model.store import Bounds
from strata_compile.runtime.tensors.view import View

_Ending = Literal["body", "logits", "greedy", "sampled"]
_PRODUCTS_A_BYTE = 16  # of a prompt, in the time that a card reads a byte. From Qwen3-30B on an H200


class Relay:
    """On a host of a cluster: a step's values between a card and the pinned memory that the network uses.

    For one direction. Its copies are on the stage's stream, and those of a few rows can be captured.
    """

    def __init__(
        self, stage: StageProgram, graph: ModelGraph, values: Sequence[Value], offsets: Mapping[Value, int]
    ) -> None:
        self._stage = stage
        self._values = [(offsets[each], value_row_bytes(graph, each)) for each in values]
        self._row_bytes = sum(row_bytes for _, row_bytes in self._values)
        self._memory = pinned_array(stage.stream.context, (MOST_ROWS * self._row_bytes,), np.dtype(np.uint8))

    def message(self, rows: int) -> NDArray[np.uint8]:
        return self._memory[: rows * self._row_bytes]

    def copy(self, rows: StepRows, *, to_card: bool) -> None:
        on_host = self._memory.ctypes.data
        for offset, row_bytes in self._values:
            ends = (rows.address(offset), on_host) if to_card else (on_host, rows.address(offset))
            if (size_bytes := rows.count * row_bytes) <= WINDOW_BYTES:
                self._stage.copy_by_kernel(*ends, size_bytes)
            else:
                self._stage.stream.do(
                    cu.cuMemcpyHtoDAsync if to_card else cu.cuMemcpyDtoHAsync, *ends, size_bytes
                )
            on_host += size_bytes


def _run_all(launches: Sequence[Work]) -> None:
    for launch in launches:
        launch()


def _put_bits(row: NDArray[np.uint8], bits: NDArray[np.uint8]) -> None:
    row[: len(bits)] = bits[: len(row)]
    row[len(bits) :] = 0


class CudaExecutor:
    name = "cuda"

    def __init__(
        self,
        backend: CudaBackend,
        graph: ModelGraph,
        programs: Mapping[str, Program],
        source: WeightSource,
        bounds: Bounds,
    ) -> None:
        """`programs` is by architecture. All that it allocates belongs to the back end's contexts."""
        plan = backend.manifest
        self._backend, self._graph = backend, graph
        runners = [backend.runners[card.gpu] for card in stage_cards(plan)]
        context = runners[0].stream.context
        on_host, self._record = partial(pinned_array, context), Record(context)
        padded = -(-graph.vocabulary // 32) * 32
        self._seen = on_host((WINDOW_TOKENS, padded // 8), np.dtype(np.uint8))
        self._allowed = on_host((WINDOW_TOKENS, padded // 8), np.dtype(np.uint8))
        self._bias = on_host((WINDOW_TOKENS, padded), np.dtype(np.float32))
        self._bias[:] = 0
        self._biased = [np.empty(0, np.intp)] * WINDOW_TOKENS  # where each output's row may not be 0
        chosen = on_host((WINDOW_TOKENS**2,), np.dtype(np.int32))  # a window for the step, and for each draft
        self._chosen, self._histories = chosen.data, Histories(context, bounds)
        shared = {"seen": self._seen, "allowed": self._allowed, "bias": self._bias, "chosen": chosen}
        spaces = {(name, 0): array.ctypes.data for name, array in shared.items()} | self._histories.arguments
        self._ngram_rows: NDArray[np.uint8] | None = None
        if ngrams := ngrams_of(graph):
            self._ngram_rows = on_host((MOST_ROWS, ngram_row_bytes(ngrams)), np.dtype(np.uint8))
            spaces["ngrams", 0] = self._ngram_rows.ctypes.data
        received, sent = relayed(graph.operators)
        self.stages_at_once = 1 if received or sent else len(runners)  # in a cluster, the hosts work at once
        # The last has the draws too.
        self._stage_records = [*(Record(context) for _ in range(self.stages_at_once - 1)), self._record]
        self._flow = Flow(len(runners), self._take_in, self._wait)
        backend.clear_the_way = self._flow.clear_the_way
        ring = Ring(context, BlockLayout.of(graph, range(graph.layer_count)))
        self.stores = [CardStore(backend, n, graph, bounds, ring, self._flow) for n in range(len(runners))]
        self._stages = [
            StageProgram(
                runner, plan.model, graph, programs[runner.launches.arch], store.layers,
                spaces | store.arguments,
            )
            for runner, store in zip(runners, self.stores, strict=True)
        ]  # fmt: skip
        offsets = memory.pools(graph, workspace_row_bytes(plan.model)).body.values
        self._messages = [
            [
                (offsets[each], memory.value_row_bytes(graph, each))
                for each in memory.crossing(graph, stage.layers.start)
            ]
            for stage in self._stages
        ]
        self._inward = Relay(self._stages[0], graph, received, offsets) if received else None
        self._outward = Relay(self._stages[-1], graph, sent, offsets) if sent else None
        self._row_products = [RowCost.of(plan.model, graph, stage.layers).fixed for stage in self._stages]
        self._replays: dict[tuple[int, int, _Ending, bool], list[Callable[[int | None], None]]] = {}
        self._drafts: dict[tuple[int, int], Callable[[int | None], None]] = {}  # by sequences and count
        self._trunk_layers = plan.model.trunk.layer_count
        for stage in self._stages:
            stage.load_weights(source)
        self._wait()

    @property
    def most_rows(self) -> int:
        return self._backend.loans.most_rows

    @property
    def least_rows(self) -> int:
        """An average expert has enough pairs, and each card's products last as long as its misses stream."""
        plan = self._backend.manifest
        rows = [LEAST_STAGING_PAIRS * plan.model.experts // plan.model.top_k]
        for card, products, size_bytes in zip(
            stage_cards(plan), self._row_products, self._backend.loans.streamed_bytes, strict=True
        ):
            gpu = plan.machine.gpus[card.gpu]
            read_bytes = size_bytes * gpu.bandwidth_bytes_per_s / gpu.link_bytes_per_s
            rows.append(int(_PRODUCTS_A_BYTE * read_bytes / products))
        return max(rows)

    @property
    def streams_misses(self) -> bool:
        runners = self._backend.runners.values()
        return any(layer.on_host for runner in runners for layer in runner.layers.values())

    def prompt_rows(self, length: int) -> int:
        return self.most_rows

    def logits(self, batch: Batch, at_router: AtRouter | None = None) -> NDArray[np.float32]:
        outputs, last = batch.outputs, self._stages[-1]
        logits = np.empty((len(outputs), self._graph.vocabulary), np.float32)
        run_experts = partial(self._tell_and_launch, at_router) if at_router else None
        rows = self._run(batch, outputs[:WINDOW_TOKENS], "logits" if outputs else "body", run_experts)
        for first in range(0, len(outputs), WINDOW_TOKENS):
            some = outputs[first : first + WINDOW_TOKENS]
            if first:
                self._record.write_outputs(some)
                last.fetch_record(self._record.address, record_bytes(0))
                last.run_head(rows[-1], len(some))
            logits[first : first + len(some)] = last.read_logits(self._graph.logits, len(some))
        return logits

    def sample(self, batch: Batch, draws: Sequence[Draw]) -> list[int]:
        greedy, is_apart = True, False
        for draw in draws:
            greedy = greedy and draw.is_greedy
            is_apart = is_apart or draw.logits_out is not None or draw.allowed is not None
        for n, draw in enumerate(() if greedy else draws):
            self._write_draw(n, draw)
        if batch.looks_up:
            self._histories.append(batch)
        try:
            if is_apart:
                self._sample_apart(batch, draws, greedy)
            else:
                self._start(batch, batch.outputs, "greedy" if greedy else "sampled")
            if batch.ahead:
                self._start_drafts(len(batch.feeds), batch.ahead)
        finally:
            self._wait()
        chosen: list[int] = self._chosen[: len(draws)].tolist()
        for n in range(1, 1 + batch.ahead):
            chosen += self._chosen[n * WINDOW_TOKENS :][: len(batch.feeds)].tolist()
        if batch.looks_up:
            chosen += self._histories.matches(batch)
        return chosen

    def write_history(self, sequence: int, tokens: NDArray[np.int32]) -> None:
        self._histories.write(sequence, tokens)

    def pass_on(self, batch: Batch, meanwhile: Callable[[], None]) -> NDArray[np.uint8]:
        assert self._outward
        try:
            self._start(batch, (), "body")
            meanwhile()
        finally:
            self._wait()
        return self._outward.message(batch.rows)

    def finish(self) -> None:
        self._flow.finish()

    def draft_logits(self, feeds: int) -> NDArray[np.float32]:
        draft = draft_of(self._graph)
        assert draft
        return self._stages[-1].read_logits(draft.logits, feeds)

    def take_back(self, rows: int) -> None:
        self._backend.take_back(rows, self._trunk_layers)

    def _start_drafts(self, sequences: int, count: int) -> None:
        """They follow the step on the card, which finds for itself what was accepted."""
        if (sequences, count) not in self._drafts:
            last = self._stages[-1]
            rows = StepRows(sequences, sequences, 1, last.runner.pool)
            launch = partial(last.run_drafts, rows, count, self._backend.launch)
            self._drafts[sequences, count] = self._backend.capture_launches(launch)
        self._drafts[sequences, count](None)

    def _write_draw(self, n: int, draw: Draw) -> None:
        floats = draw.uniform, draw.top_p, draw.repetition_penalty, draw.temperature, draw.min_p
        top_k, bias, allowed = min(draw.top_k, self._graph.vocabulary), draw.bias, draw.allowed
        self._record.write_draw(n, *floats, top_k, bias is not None, allowed is not None)
        if draw.repetition_penalty != 1:
            _put_bits(
                self._seen[n], np.packbits([False] if draw.seen is None else draw.seen, bitorder="little")
            )
        if bias is not None:
            row = self._bias[n]
            row[self._biased[n]] = 0
            self._biased[n] = bias.tokens.copy()
            row[bias.tokens] = bias.amounts

    def _sample_apart(self, batch: Batch, draws: Sequence[Draw], greedy: bool) -> None:
        """Masks are made while the cards work. Choosing overwrites the logits, so those are read first."""
        last = self._stages[-1]
        rows = self._start(batch, batch.outputs, "logits") or self._shape_of(batch)[1]
        for n, draw in enumerate(draws):
            if draw.allowed:
                _put_bits(self._allowed[n], draw.allowed())
        if len(self._stages) > 1:  # a replay is on the first stage's stream
            self._wait()
        for n, draw in enumerate(draws):
            if draw.logits_out is not None:
                draw.logits_out[:] = last.read_logits(self._graph.logits, 1, n)[0]
        last.choose(rows[-1], len(draws), greedy=greedy, looks_up=batch.looks_up)

    def _tell_and_launch(self, at_router: AtRouter, call: Call) -> None:
        stream = next(stage.stream for stage in self._stages if call.layer.index in stage.layers)
        padded = View.packed(call.ids.address, (call.tokens, call.ids.strides[0] // 4), "int32", None, None)
        at_router(call.layer.index, stream.download(padded)[:, : call.ids.shape[1]])
        self._backend.launch(call)

    def _run(
        self,
        batch: Batch,
        outputs: Sequence[int],
        ending: _Ending,
        run_experts: Callable[[Call], None] | None = None,
    ) -> list[StepRows]:
        """It waits even after an error, since the next step rewrites the record."""
        try:
            return self._start(batch, outputs, ending, run_experts)
        finally:
            self._wait()

    def _start(
        self,
        batch: Batch,
        outputs: Sequence[int],
        ending: _Ending,
        run_experts: Callable[[Call], None] | None = None,
    ) -> list[StepRows]:
        """A replay gives no rows."""
        may_flow = batch.mode == Mode.PROMPT and not run_experts and self.stages_at_once > 1
        if may_flow and (batch.goes_on or self._flow.is_busy):
            chunk = self._flow.add(batch, outputs)
            if not batch.goes_on:
                self._flow.finish()
                self._end(chunk.rows[-1], len(outputs), ending, looks_up=batch.looks_up)
            return chunk.rows
        self._flow.finish()
        key = batch.rows, len(outputs), ending, batch.looks_up
        self._record.write(batch, outputs)
        if batch.receive and self._inward:
            batch.receive(self._inward.message(batch.rows))
        if batch.mode == Mode.PROMPT or run_experts:
            regime, rows = self._shape_of(batch)
            self._write_ngram_rows(batch)
            for part in self._parts(regime, rows, *key[1:], run_experts or self._backend.launch):
                _run_all(part)
            return rows
        if key not in self._replays:
            regime, rows = self._shape_of(batch)
            parts = self._parts(regime, rows, *key[1:], self._backend.launch)
            self._replays[key] = [self._backend.capture_launches(partial(_run_all, each)) for each in parts]
        for n, replay in enumerate(self._replays[key]):
            if n:
                self._write_ngram_rows(batch)
            replay(None)
        return []

    def _shape_of(self, batch: Batch) -> tuple[Regime, list[StepRows]]:
        """It readies each stage's pool."""
        regime: Regime = "prompt" if batch.mode == Mode.PROMPT else "one" if batch.rows == 1 else "window"
        return regime, [self._rows_on(stage, batch) for stage in range(len(self._stages))]

    def _rows_on(self, stage: int, batch: Batch) -> StepRows:
        pool = self._backend.loans.pool(stage, batch.rows if batch.mode == Mode.PROMPT else 0)
        return StepRows(batch.rows, len(batch.feeds), max(len(feed.tokens) for feed in batch.feeds), pool)

    def _parts(
        self,
        regime: Regime,
        rows: Sequence[StepRows],
        outputs: int,
        ending: _Ending,
        looks_up: bool,
        run_experts: Callable[[Call], None],
    ) -> list[list[Work]]:
        """A step's launches. A second part begins where n-gram rows are needed, so that the host can read
        those while the card runs the first."""
        parts: list[list[Work]] = [[]]
        if self._inward:
            parts[0].append(partial(self._inward.copy, rows[0], to_card=True))
        for n, stage in enumerate(self._stages):
            body, late = stage.body(regime, rows[n], run_experts, early=n == 0), stage.ngrams_at.get(regime)
            parts[-1] += [partial(self._enter, n, self._record, rows), *body[:late]]
            if late is not None:
                parts.append(body[late:])
        end = partial(self._end, rows[-1], outputs, ending, looks_up=looks_up)
        parts[-1].append(partial(self._stages[-1].end_body, regime, rows[-1], end))
        return parts

    def _enter(self, stage: int, record: Record, rows: Sequence[StepRows]) -> None:
        """The stage gets its record, and the values that the one before it has left."""
        self._stages[stage].fetch_record(record.address, record_bytes(rows[stage].count))
        for offset, row_bytes in self._messages[stage]:
            source, target = (
                View.packed(each.address(offset), (each.count, row_bytes), "uint8", None, None)
                for each in rows[stage - 1 : stage + 1]
            )
            self._backend.hand_off(Transfer(stage, source, target))

    def _end(self, rows: StepRows, outputs: int, ending: _Ending, *, looks_up: bool) -> None:
        last = self._stages[-1]
        if self._outward:
            self._outward.copy(rows, to_card=False)
        elif ending != "body":
            choosers = last.choosers(greedy=ending == "greedy", looks_up=looks_up)
            last.run_head(rows, outputs, () if ending == "logits" else choosers)

    def _take_in(self, chunk: Chunk) -> list[Work]:
        n, batch = len(chunk.rows), chunk.batch
        stage, record = self._stages[n], self._stage_records[n]
        chunk.rows.append(self._rows_on(n, batch))
        record.write(batch, chunk.outputs)
        if ngrams_of(self._graph, stage.layers):
            self._write_ngram_rows(batch)
        self._enter(n, record, chunk.rows)
        return stage.body("prompt", chunk.rows[n], self._backend.launch, early=n == 0)

    def _write_ngram_rows(self, batch: Batch) -> None:
        if batch.read_ngrams and self._ngram_rows is not None:
            rows = batch.read_ngrams()
            self._ngram_rows[: batch.rows, : rows.shape[1]] = rows

    def _wait(self) -> None:
        for stage in self._stages:
            stage.stream.wait()
