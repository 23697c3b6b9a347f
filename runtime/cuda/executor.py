"""Runs a whole model's steps on its cards. A step of a few rows is one replay of a CUDA graph."""

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.batch import BATCH, MOST_ROWS, Mode, record_bytes
from strata_compile.formats.graph import memory
from strata_compile.formats.graph.caches import BlockLayout
from strata_compile.formats.graph.draft import draft_of
from strata_compile.formats.graph.operators import Graph, WeightSource
from strata_compile.formats.graph.weights import ngram_row_bytes, ngrams_of
from strata_compile.formats.program import Program, Regime
from strata_compile.formats.scratch import WINDOW_TOKENS, workspace_row_bytes
from strata_compile.runtime.backend import Call, Transfer, stage_cards
from strata_compile.runtime.cuda.backend import CudaBackend
from strata_compile.runtime.cuda.ring import Ring
from strata_compile.runtime.cuda.stage_program import Rows, StageProgram
from strata_compile.runtime.cuda.store import CardStore
from strata_compile.runtime.model.steps import AtRouter, Batch, Draw
from strata_compile.runtime.model.store import Bounds
from strata_compile.runtime.view import View

_Ending = Literal["body", "logits", "greedy", "sampled"]


def _writer(name: str) -> Callable[..., None]:
    """It takes the batch record's bytes, a place in that field and an entry's values. NumPy is slower."""
    assert BATCH.fields
    entry, start = BATCH[name].base, BATCH.fields[name][1]
    pack = struct.Struct("".join(entry[each].char for each in entry.names or ()) or entry.char).pack_into
    return lambda record, n, *values: pack(record, start + n * entry.itemsize, *values)


_put_output, _put_draw, _put_segment, _put_row = map(_writer, ("outputs", "draws", "segments", "rows"))


def _put_bits(row: NDArray[np.uint8], bits: NDArray[np.uint8]) -> None:
    row[: len(bits)] = bits[: len(row)]
    row[len(bits) :] = 0


class CudaExecutor:
    name = "cuda"

    def __init__(
        self,
        backend: CudaBackend,
        graph: Graph,
        programs: Mapping[str, Program],
        source: WeightSource,
        bounds: Bounds,
    ) -> None:
        """`programs` is by architecture. All that it allocates belongs to the back end's contexts."""
        plan = backend.manifest
        self._backend, self._graph = backend, graph
        runners = [backend.runners[card.gpu] for card in stage_cards(plan)]

        def on_host(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
            size_bytes = int(np.prod(shape)) * dtype.itemsize
            address = runners[0].lane.context.allocate_host(size_bytes)
            return (
                np.asarray(View.packed(address, (size_bytes,), "uint8", None, None))
                .view(dtype)
                .reshape(shape)
            )

        self._record = on_host((1,), BATCH)
        self._record_bytes = self._record.view(np.uint8).data
        padded = -(-graph.vocabulary // 32) * 32
        self._seen = on_host((WINDOW_TOKENS, padded // 8), np.dtype(np.uint8))
        self._allowed = on_host((WINDOW_TOKENS, padded // 8), np.dtype(np.uint8))
        self._bias = on_host((WINDOW_TOKENS, padded), np.dtype(np.float32))
        self._bias[:] = 0
        self._biased = [np.empty(0, np.intp)] * WINDOW_TOKENS  # where each output's row may not be 0
        self._chosen = on_host((WINDOW_TOKENS, WINDOW_TOKENS), np.dtype(np.int32))  # then each draft's
        shared = {"seen": self._seen, "allowed": self._allowed, "bias": self._bias, "chosen": self._chosen}
        spaces = {(name, 0): array.ctypes.data for name, array in shared.items()}
        if ngrams := ngrams_of(graph):
            self._ngram_rows = on_host((MOST_ROWS, ngram_row_bytes(ngrams)), np.dtype(np.uint8))
            spaces["ngrams", 0] = self._ngram_rows.ctypes.data
        ring = Ring(runners[0].lane.context, BlockLayout.of(graph, range(graph.layer_count)))
        self.stores = [CardStore(backend, stage, graph, bounds, ring) for stage in range(len(runners))]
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
        self._replays: dict[tuple[int, int, _Ending], Callable[[int | None], None]] = {}
        self._drafts: dict[tuple[int, int], Callable[[int | None], None]] = {}  # by sequences and count
        self._trunk_layers = plan.model.trunk.layer_count
        for stage in self._stages:
            stage.load_weights(source)
        self._wait()

    @property
    def most_rows(self) -> int:
        return self._backend.loans.most_rows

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
                self._record["outputs"][0, : len(some)] = some
                last.fetch_record(self._record.ctypes.data, record_bytes(0))
                last.run_head(rows[-1], len(some))
            logits[first : first + len(some)] = last.read_logits(self._graph.logits, len(some))
        return logits

    def sample(self, batch: Batch, draws: Sequence[Draw]) -> list[int]:
        greedy = all(draw.is_greedy for draw in draws)
        for n, draw in enumerate(() if greedy else draws):
            self._write_draw(n, draw)
        try:
            for draw in draws:
                if draw.logits_out is not None or draw.allowed:
                    self._sample_apart(batch, draws, greedy)
                    break
            else:
                self._start(batch, batch.outputs, "greedy" if greedy else "sampled")
            if batch.ahead:
                self._start_drafts(len(batch.feeds), batch.ahead)
        finally:
            self._wait()
        chosen: list[int] = self._chosen[0, : len(draws)].tolist()
        if batch.ahead:
            chosen += self._chosen[1 : 1 + batch.ahead, : len(batch.feeds)].ravel().tolist()
        return chosen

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
            rows = Rows(sequences, sequences, 1, last.runner.pool)
            launch = partial(last.run_drafts, rows, count, self._backend.launch)
            self._drafts[sequences, count] = self._backend.capture_launches(launch)
        self._drafts[sequences, count](None)

    def _write_draw(self, n: int, draw: Draw) -> None:
        floats = draw.uniform, draw.top_p, draw.repetition_penalty, draw.temperature, draw.min_p
        top_k, bias, allowed = min(draw.top_k, self._graph.vocabulary), draw.bias, draw.allowed
        _put_draw(self._record_bytes, n, *floats, top_k, bias is not None, allowed is not None)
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
        last.choose(rows[-1], len(draws), greedy=greedy)

    def _tell_and_launch(self, at_router: AtRouter, call: Call) -> None:
        lane = next(stage.lane for stage in self._stages if call.layer.index in stage.layers)
        padded = View.packed(call.ids.address, (call.tokens, call.ids.strides[0] // 4), "int32", None, None)
        at_router(call.layer.index, lane.download(padded)[:, : call.ids.shape[1]])
        self._backend.launch(call)

    def _run(
        self,
        batch: Batch,
        outputs: Sequence[int],
        ending: _Ending,
        run_experts: Callable[[Call], None] | None = None,
    ) -> list[Rows]:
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
    ) -> list[Rows]:
        """A replay gives no rows."""
        key = batch.rows, len(outputs), ending
        self._write_record(batch, outputs)
        if batch.mode == Mode.PROMPT or run_experts:
            regime, rows = self._shape_of(batch)
            self._launch(regime, rows, len(outputs), ending, run_experts or self._backend.launch)
            return rows
        if key not in self._replays:
            launch = partial(self._launch, *self._shape_of(batch), *key[1:], self._backend.launch)
            self._replays[key] = self._backend.capture_launches(launch)
        self._replays[key](None)
        return []

    def _shape_of(self, batch: Batch) -> tuple[Regime, list[Rows]]:
        """It readies each stage's pool."""
        count, longest = batch.rows, max(len(feed.tokens) for feed in batch.feeds)
        regime: Regime = "prompt" if batch.mode == Mode.PROMPT else "one" if count == 1 else "window"
        pools = self._backend.loans.pools(count if regime == "prompt" else 0)
        return regime, [Rows(count, len(batch.feeds), longest, pool) for pool in pools]

    def _launch(
        self,
        regime: Regime,
        rows: Sequence[Rows],
        outputs: int,
        ending: _Ending,
        run_experts: Callable[[Call], None],
    ) -> None:
        for n, stage in enumerate(self._stages):
            stage.fetch_record(self._record.ctypes.data, record_bytes(rows[n].count))
            for offset, row_bytes in self._messages[n]:
                source, target = (
                    View.packed(each.address(offset), (each.count, row_bytes), "uint8", None, None)
                    for each in rows[n - 1 : n + 1]
                )
                self._backend.hand_off(Transfer(n, source, target))
            stage.run_body(regime, rows[n], run_experts, early=n == 0)
        if ending != "body":
            stage.run_head(
                rows[-1], outputs, () if ending == "logits" else stage.choosers(greedy=ending == "greedy")
            )

    def _write_record(self, batch: Batch, outputs: Sequence[int]) -> None:
        record, first = self._record_bytes, 0
        if batch.ngram_rows is not None:
            self._ngram_rows[: batch.rows, : batch.ngram_rows.shape[1]] = batch.ngram_rows
        for n, output in enumerate(outputs):
            _put_output(record, n, output)
        for n, (feed, position) in enumerate(zip(batch.feeds, batch.positions, strict=True)):
            count = len(feed.tokens)
            _put_segment(record, n, first, count, feed.sequence, position)
            if count == 1:
                _put_row(record, first, feed.tokens[0], position, feed.sequence, 0)
            else:
                rows = self._record["rows"][0, first : first + count]
                rows["token"], rows["sequence"] = feed.tokens, feed.sequence
                rows["position"] = np.arange(position, position + count)
            first += count

    def _wait(self) -> None:
        for stage in self._stages:
            stage.lane.wait()
