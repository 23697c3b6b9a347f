"""Interprets a graph on the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.batch import PAGE_TOKENS, Mode
from strata_compile.formats.codings import CODINGS
from strata_compile.formats.graph import operators as op
from strata_compile.runtime.backend import Call
from strata_compile.runtime.cpu.backend import CpuBackend
from strata_compile.runtime.cpu.compiler import load_kernels
from strata_compile.runtime.cpu.entries import entry, first_call
from strata_compile.runtime.cpu.generator import BATCH, STRIP_ROWS, part_bytes
from strata_compile.runtime.cpu.host import chosen_path
from strata_compile.runtime.cpu.memory import HostMemory
from strata_compile.runtime.cpu.native import call_multiply, call_prepare
from strata_compile.runtime.cpu.sampling import sample
from strata_compile.runtime.dequantise import dequantise
from strata_compile.runtime.model.steps import Batch, Draw


class CpuExecutor:
    def __init__(self, backend: CpuBackend, graph: op.Graph, dense: op.WeightSource, sequences: int) -> None:
        self.most_rows = backend.manifest.settings.chunk_tokens
        self._backend, self._graph, self._path = backend, graph, chosen_path()
        self._layers = {layer.index: layer for layer in backend.manifest.model.layers}
        weights = {weight for each in graph.operators for weight in op.weights_of(each)}
        self._weights: dict[Any, Any] = {
            w: dense.vector(w) if len(w.shape) == 1 else dense.matrix(w).reshape(w.shape[0], -1)
            for w in weights
        }
        self._caches: dict[op.Attend, dict[int, Any]] = {
            each: {} for each in graph.operators if isinstance(each, op.Attend)
        }

    def logits(self, batch: Batch) -> NDArray[np.float32]:
        return self._run(batch)[self._graph.logits]

    def sample(self, batch: Batch, draws: Sequence[Draw]) -> list[int]:
        return [sample(*each) for each in zip(self.logits(batch), draws, strict=True)]

    def routes(self, batch: Batch) -> NDArray[np.int32]:
        values = self._run(batch)
        return np.array([values[each.ids] for each in self._graph.operators if isinstance(each, op.Route)])

    def copy_page(self, window: int | None, source: int, target: int) -> None:
        for attend, pages in self._caches.items():
            if attend.window == window:
                pages[target] = pages[source].copy()

    def _run(self, batch: Batch) -> dict[int, NDArray[Any]]:
        values: dict[int, NDArray[Any]] = {}
        for each in self._graph.operators:
            inputs = [values[value] for value in op.inputs_of(each)]
            if each.layer == self._graph.layer_count:
                inputs = [x if len(x) < batch.rows else x[batch.outputs] for x in inputs]
            with np.errstate(all="ignore"):
                values[each.out] = self._compute(each, inputs, values, batch).astype(np.float32)
        return values

    def _compute(self, o: op.Operator, inputs: list[Any], values: dict[int, Any], batch: Batch) -> Any:
        places = [
            (feed.sequence, at + n)
            for feed, at in zip(batch.feeds, batch.positions, strict=True)
            for n in range(len(feed.tokens))
        ]
        match o:
            case op.Embed():
                raw = self._weights[o.table][np.concatenate([feed.tokens for feed in batch.feeds])]
                return dequantise(o.table.type, raw.ravel()).reshape(len(raw), -1)
            case op.Norm():
                x = inputs[0].reshape(-1, o.weight.shape[0])
                x = x / np.sqrt((x * x).mean(-1, keepdims=True) + o.epsilon)
                return (x * self._weights[o.weight]).reshape(inputs[0].shape)
            case op.Linear():
                return self._linear(o.weight, inputs[0]) + (self._weights[o.bias] if o.bias else 0)
            case op.Rope():
                rotation, heads = (
                    self._graph.rotations[o.rotation],
                    inputs[0].reshape(len(places), -1, o.head_dim).copy(),
                )
                pairs = len(rotation.frequencies)
                first = slice(0, 2 * pairs, 2) if rotation.adjacent else slice(pairs)
                second = slice(1, 2 * pairs, 2) if rotation.adjacent else slice(pairs, 2 * pairs)
                angles = np.array(places)[:, 1, None, None] * np.array(rotation.frequencies)
                cos, sin, a, b = (
                    np.cos(angles) * rotation.scale,
                    np.sin(angles) * rotation.scale,
                    heads[..., first],
                    heads[..., second],
                )
                heads[..., first], heads[..., second] = a * cos - b * sin, a * sin + b * cos
                return heads.reshape(len(places), -1)
            case op.Attend():
                table = batch.pages[o.window].table
                return np.array(
                    [
                        self._attend(o, table[:, s], at, *row)
                        for (s, at), *row in zip(places, *inputs, strict=True)
                    ]
                )
            case op.Map() if len(inputs) == 2:
                return inputs[0] + inputs[1] if o.function == "add" else inputs[0] * inputs[1]
            case op.Map() if o.function == "scale":
                return inputs[0] * o.constant
            case op.Map():
                return (inputs[0] if o.function == "silu" else 1) / (1 + np.exp(-inputs[0]))
            case op.Route():
                ids = np.argsort(-inputs[0], axis=1, kind="stable")[:, : self._graph.widths[o.ids]]
                values[o.ids], terms = (
                    ids.astype(np.int32),
                    np.exp(inputs[0] - inputs[0].max(1, keepdims=True)),
                )
                chosen = np.take_along_axis(terms, ids, axis=1)
                return chosen / (chosen if o.normalise else terms).sum(axis=1, keepdims=True)
            case op.Experts():
                arrays = [*map(np.ascontiguousarray, inputs), np.empty_like(inputs[0])]
                views = (HostMemory(each, each.dtype.name).view for each in arrays)
                self._backend.run(Call(self._layers[o.layer], *views, batch.mode == Mode.PROMPT))
                return arrays[-1]

    def _attend(self, o: op.Attend, table: Any, at: int, q: Any, k: Any, v: Any) -> Any:
        pages, first = self._caches[o], max(at + 1 - (o.window or at + 1), 0)
        page = pages.setdefault(table[at // PAGE_TOKENS], np.zeros((2, PAGE_TOKENS, len(k)), np.float16))
        page[:, at % PAGE_TOKENS] = k, v
        seen = np.concatenate([pages[n] for n in table[first // PAGE_TOKENS : at // PAGE_TOKENS + 1]], 1)
        seen = seen[:, first % PAGE_TOKENS :][:, : at + 1 - first].astype(np.float32)
        keys, values = seen.reshape(2, -1, o.kv_heads, o.head_dim).swapaxes(1, 2)
        scores = q.reshape(o.kv_heads, -1, o.head_dim) @ keys.swapaxes(1, 2) * o.scale
        peaks = scores.max(axis=2, keepdims=True)
        terms, sinks = (
            np.exp(scores - peaks),
            self._weights[o.sinks].reshape(peaks.shape) if o.sinks else -np.inf,
        )
        return (terms @ values / (terms.sum(axis=2, keepdims=True) + np.exp(sinks - peaks))).ravel()

    def _linear(self, weight: op.Weight, x: Any) -> Any:
        coding, (rows, columns), raw = CODINGS[weight.type], weight.shape, self._weights[weight]
        kernels, x = load_kernels(coding, self._path), np.ascontiguousarray(x)
        tail = np.zeros((STRIP_ROWS, raw.shape[1]), np.uint8)
        tail[: rows % STRIP_ROWS] = raw[rows - rows % STRIP_ROWS :]
        strips = raw.ctypes.data + np.arange(0, rows, STRIP_ROWS) * raw.shape[1]
        if rows % STRIP_ROWS:
            strips[-1] = tail.ctypes.data
        prepared = np.empty((len(x), columns // 32 * part_bytes(coding)), np.uint8)
        inputs = prepared.ctypes.data + np.arange(len(x)) * prepared.shape[1]
        sums = np.empty((len(strips), len(x) + BATCH, STRIP_ROWS), np.float32)
        if len(x):
            first_call(
                _multiply,
                kernels.prepare,
                kernels.multiply,
                x,
                strips,
                columns // coding.block_weights,
                inputs,
                sums,
            )
        return sums.swapaxes(0, 1).reshape(len(x) + BATCH, -1)[: len(x), :rows]


@entry
def _multiply(prepare: int, multiply: int, x: Any, strips: Any, blocks: int, inputs: Any, sums: Any) -> None:
    call_prepare(prepare, x.ctypes.data, x.size // 32, inputs[0])
    for n in range(len(strips)):
        for first in range(0, len(x), BATCH):
            ahead, count = strips[min(n + 1, len(strips) - 1)], min(BATCH, len(x) - first)
            call_multiply(
                multiply,
                strips[n],
                ahead,
                blocks,
                inputs.ctypes.data + 8 * first,
                count,
                sums[n, first].ctypes.data,
            )
