"""Turns a graph into instructions, and takes the memory that they point into.

None of that memory is touched here, so the system supplies it only as steps reach it.
"""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from strata_compile.formats.batch import MOST_SEQUENCES, PAGE_TOKENS, ROW
from strata_compile.formats.codings import CODINGS
from strata_compile.formats.codings.coding import PART_WEIGHTS
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph import operators as op
from strata_compile.formats.graph.memory import (
    cached_head_dim,
    page_bytes,
    recent_row_floats,
    recent_rows,
    sequence_pages,
    state_bytes,
)
from strata_compile.formats.units import format_size
from strata_compile.runtime.cpu import instructions as kinds
from strata_compile.runtime.cpu.attention import choose_tile
from strata_compile.runtime.cpu.compiler import load_attention, load_delta
from strata_compile.runtime.cpu.delta import load_tasks
from strata_compile.runtime.cpu.generator import STRIP_ROWS, part_bytes
from strata_compile.runtime.cpu.host import chosen_path
from strata_compile.runtime.cpu.instructions import CACHE, DELTA, INSTRUCTION
from strata_compile.runtime.cpu.memory import HostMemory
from strata_compile.runtime.cpu.strips import MATRIX, describe
from strata_compile.runtime.interrupts import allow_interrupt

_MAPS = {
    "add": kinds.ADD,
    "multiply": kinds.MULTIPLY,
    "scale": kinds.SCALE,
    "sigmoid": kinds.SIGMOID,
    "silu": kinds.SILU,
}


class Lowered:
    """The instructions before `head` have a row for each token, and the others one for each output."""

    def __init__(
        self, graph: op.Graph, dense: op.WeightSource, rows: int, context: int, sequences: int, threads: int
    ) -> None:
        self._graph, self._dense, self._rows, self._path = graph, dense, rows, chosen_path()
        self._context, self._sequences, self._threads = context, sequences, threads
        self._owners: list[object] = []
        self._matrices: dict[op.Weight, NDArray[np.uint8]] = {}
        self._records: list[NDArray[Any]] = []
        self._values: dict[op.Value, int] = {}  # the addresses of those that are still to be read
        self._spare: defaultdict[int, list[int]] = defaultdict(list)  # buffers, by the bytes of a row
        self._prepared: tuple[op.Value, str, int, int] | None = (
            None  # the latest: a type, its buffer and size
        )

        routes = [each for each in graph.operators if isinstance(each, op.Route)]
        self._routes = {route.ids: rank for rank, route in enumerate(routes)}
        self.batch = self._array((rows,), ROW)
        self.outputs = self._array((rows,), np.int32)
        self.ids = self._array((len(routes), rows, graph.widths[routes[0].ids]), np.int32)
        self.tables: dict[int | None, NDArray[np.int32]] = {}  # by window
        self.pages: defaultdict[int | None, list[NDArray[np.uint8]]] = defaultdict(list)  # for each layer
        self.states: list[NDArray[np.uint8]] = []  # each Delta's, by sequence
        self.deltas: list[int] = []  # each one's RECUR instruction
        self.routers: list[int] = []  # each one's instruction, in the order of `ids`
        self.experts: list[tuple[int, int]] = []  # each one's instruction and layer, in that order too
        self._inputs = self._array((rows,), np.int64).ctypes.data

        # A prompt's passing pages are dead once their layer has attended, so all layers share them.
        sliding = [each for each in graph.operators if isinstance(each, op.Attend) and each.window]
        passing = rows // PAGE_TOKENS + sequences, max(map(page_bytes, sliding), default=0)
        self._passing = self._array(passing, np.uint8).ctypes.data
        self._angles = [self._lower_angles(rotation) for rotation in graph.rotations]
        self.head = self._lower_all()
        self.instructions = np.concatenate(self._records)

    def _lower_all(self) -> int:
        graph = self._graph
        last_reader = {value: each for each in graph.operators for value in op.inputs_of(each)}
        head = 0
        for operator in graph.operators:
            allow_interrupt()  # a type may take seconds to compile
            if operator.layer == graph.layer_count and not head:
                head, self._prepared = len(self._records), None
                for value, x in self._values.items():
                    self._values[value] = out = self._take(4 * graph.widths[value])
                    self._emit(
                        kinds.GATHER, out=out, width=graph.widths[value], x=x, y=self.outputs.ctypes.data
                    )
            width = graph.widths[operator.out]
            out = 0 if operator.out == graph.logits else self._take(4 * width)  # a step says where those go
            self._lower(operator, out, width, *(self._values[value] for value in op.inputs_of(operator)))
            self._values[operator.out] = out
            for value in dict.fromkeys(op.inputs_of(operator)):
                if last_reader[value] is operator:
                    address = self._values.pop(value)
                    if value not in self._routes:
                        self._spare[4 * graph.widths[value]].append(address)
        return head

    def _lower(self, o: op.Operator, out: int, width: int, *inputs: int) -> None:
        x, y, z = (*inputs, 0, 0, 0)[:3]

        def emit(kind: int, **fields: float) -> None:
            self._emit(kind, **{"out": out, "width": width, "x": x, "y": y, "z": z} | fields)

        match o:
            case op.Embed():
                emit(kinds.EMBED, x=self.batch.ctypes.data, **self._matrix(o.table, None))
            case op.Norm():
                emit(kinds.NORM, size=o.weight.shape[0], vector=self._vector(o.weight), constant=o.epsilon)
            case op.Linear():
                matrix = self._matrix(o.weight, o.bias)
                self._prepare(o, x, matrix["matrix"])
                emit(kinds.LINEAR, x=self._inputs, last_strip=self._last_strip(o.weight), **matrix)
            case op.Rope():
                rotation, angles = self._graph.rotations[o.rotation], self._angles[o.rotation]
                emit(
                    kinds.ROPE,
                    y=angles,
                    size=o.head_dim,
                    count=len(rotation.frequencies),
                    flag=rotation.adjacent,
                )
            case op.Attend():
                cache = self._cache(o)
                emit(kinds.APPEND, cache=cache)
                attended = out if o.gate is None else self._take(4 * width)
                emit(kinds.ATTEND, out=attended, cache=cache, vector=self._vector(o.sinks), constant=o.scale)
                if o.gate is not None:
                    shares = self._take(4 * width)
                    emit(kinds.SIGMOID, out=shares, x=inputs[3])
                    emit(kinds.MULTIPLY, x=attended, y=shares)
                    self._spare[4 * width] += attended, shares
            case op.Delta():
                both = {"cache": self._delta(o, *inputs), "function": load_tasks()}
                norm = {"size": o.head_dim, "vector": self._vector(o.norm), "constant": o.epsilon}
                self.deltas.append(len(self._records))
                emit(kinds.RECUR, count=o.value_heads, **norm, **both)
                emit(kinds.REMEMBER, width=o.channels, **both)  # only now, as heads share the keys there
            case op.Map(function="multiply") if self._graph.widths[o.inputs[1]] == 1:
                emit(kinds.WEIGH)
            case op.Map():
                emit(_MAPS[o.function], constant=o.constant)
            case op.Route():
                self._values[o.ids] = ids = self.ids[self._routes[o.ids]].ctypes.data
                self.routers.append(len(self._records))
                emit(kinds.ROUTE, y=ids, size=self._graph.widths[o.logits], flag=o.normalise)
            case op.Experts():
                top_k = self._graph.widths[o.ids]
                rows = self._take(4 * top_k * width)
                self.experts.append((len(self._records), o.layer))
                emit(kinds.EXPERTS, out=rows, count=o.layer)
                emit(kinds.COMBINE, x=rows, y=z, count=top_k)
                self._spare[4 * top_k * width].append(rows)

    def _lower_angles(self, rotation: op.Rotation) -> int:
        width, frequencies = (
            2 * len(rotation.frequencies),
            self._keep(np.array(rotation.frequencies, np.float64)),
        )
        out, x = self._take(4 * width), self.batch.ctypes.data
        self._emit(kinds.ANGLES, out=out, width=width, x=x, vector=frequencies, constant=rotation.scale)
        return out

    def _prepare(self, linear: op.Linear, x: int, matrix: int) -> None:
        """Unless the Linear before it has done just that."""
        if self._prepared:
            value, type_name, address, row_bytes = self._prepared
            if (value, type_name) == (linear.x, linear.weight.type):
                return
            self._spare[row_bytes].append(address)
        columns = linear.weight.shape[1]
        row_bytes = columns // PART_WEIGHTS * part_bytes(CODINGS[linear.weight.type])
        out = self._take(row_bytes)
        self._prepared = linear.x, linear.weight.type, out, row_bytes
        self._emit(kinds.PREPARE, out=out, x=x, y=self._inputs, size=columns, matrix=matrix)

    def _matrix(self, weight: op.Weight, bias: op.Weight | None) -> dict[str, int]:
        rows, columns = weight.shape
        if weight not in self._matrices:
            self._matrices[weight] = np.ascontiguousarray(self._dense.matrix(weight)).reshape(rows, -1)
        biases = self._keep(np.pad(self._dense.vector(bias), (0, -rows % STRIP_ROWS))) if bias else 0
        record = np.array([describe(CODINGS[weight.type], rows, columns, self._path, biases)], MATRIX)
        return {"matrix": self._keep(record), "weights": self._matrices[weight].ctypes.data}

    def _last_strip(self, weight: op.Weight) -> int:
        """Kernels read whole strips, and the file may end with the matrix."""
        rows = self._matrices[weight]
        left = len(rows) % STRIP_ROWS
        return self._keep(np.pad(rows[-left:], ((0, STRIP_ROWS - left), (0, 0)))) if left else 0

    def _cache(self, attend: op.Attend) -> int:
        window, group, padded_dim = attend.window, attend.heads // attend.kv_heads, cached_head_dim(attend)
        if window not in self.tables:
            self.tables[window] = self._array((sequence_pages(None, self._context), MOST_SEQUENCES), np.int32)
        count = self._sequences * sequence_pages(window, self._context)
        self.pages[window].append(self._array((count, page_bytes(attend)), np.uint8))
        addresses = (each.ctypes.data for each in (self.batch, self.tables[window], self.pages[window][-1]))
        sizes = (
            page_bytes(attend),
            window or self._context,
            attend.kv_heads,
            group,
            attend.head_dim,
            padded_dim,
        )
        tile = choose_tile(attend.kv_heads, group, padded_dim, self._threads)
        return self._keep(
            np.array([(load_attention(self._path)[0], *addresses, self._passing, *sizes, *tile)], CACHE)
        )

    def _delta(self, delta: op.Delta, *inputs: int) -> int:
        self.states.append(self._array((self._sequences, state_bytes(delta)), np.uint8))
        taps = np.asarray(self._dense.vector(delta.taps), np.float32).reshape(delta.channels, -1).T.copy()
        weights = self._vector(delta.rate), self._vector(delta.alpha_bias), self._keep(taps)
        sizes = *taps.shape, delta.key_heads, delta.value_heads, delta.head_dim, delta.tiled
        ring_at = 4 * delta.value_heads * delta.head_dim**2
        rows, row_bytes = recent_rows(delta), 4 * recent_row_floats(delta)
        layout = state_bytes(delta), ring_at, rows, row_bytes, ring_at + rows * row_bytes
        addresses = load_delta(self._path)[0], self.batch.ctypes.data, *inputs, *weights
        return self._keep(np.array([(*addresses, *sizes, self.states[-1].ctypes.data, *layout)], DELTA))

    def _emit(self, kind: int, **fields: float) -> None:
        record = np.zeros(1, INSTRUCTION)
        for name, value in (fields | {"kind": kind}).items():
            record[name] = value
        self._records.append(record)

    def _vector(self, weight: op.Weight | None) -> int:
        return self._keep(np.array(self._dense.vector(weight), np.float32)) if weight else 0

    def _take(self, row_bytes: int) -> int:
        spare = self._spare[row_bytes]
        return spare.pop() if spare else self._array((self._rows, row_bytes), np.uint8).ctypes.data

    def _keep(self, array: NDArray[Any]) -> int:
        self._owners.append(array)
        return array.ctypes.data

    def _array(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        try:
            memory = np.asarray(HostMemory.allocate((size_bytes,), "uint8").view)
        except MemoryError as error:
            raise InputError(
                f"The system refuses {format_size(size_bytes)} more for the KV cache and the values. "
                "Ask for a shorter context, or fewer sequences."
            ) from error
        self._owners.append(memory)
        return memory.view(dtype).reshape(shape)
