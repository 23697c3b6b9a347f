"""Turns a graph into instructions.

The tasks that only some models need are compiled apart from the interpreter, when an operator asks for them.
"""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.codings import CODINGS
from strata_compile.formats.codings.coding import PART_WEIGHTS
from strata_compile.formats.dtypes.quant import TYPES_BY_NAME
from strata_compile.formats.graph import operators as op
from strata_compile.formats.graph.draft import draft_of, drafts_in_place
from strata_compile.formats.graph.weights import relayed
from strata_compile.formats.kernels.batch import ROW
from strata_compile.runtime.cpu import instructions as kinds
from strata_compile.runtime.cpu.caches import SequenceCaches
from strata_compile.runtime.cpu.experts.tasks import NO_TASK
from strata_compile.runtime.cpu.instructions import BLENDING, INSTRUCTION, LISTING
from strata_compile.runtime.cpu.kernels.generator import part_bytes
from strata_compile.runtime.cpu.operators import (
    compress,
    delta,
    draft,
    index,
    recall,
    scan,
    sparse_attention,
    streams,
)
from strata_compile.runtime.cpu.operators.attention import is_listed
from strata_compile.runtime.cpu.store import HostStore
from strata_compile.runtime.cpu.threads.entries import address_of, first_call
from strata_compile.runtime.cpu.workspace import Workspace
from strata_compile.runtime.host.interrupts import allow_interrupt

_MAPS = {
    "add": kinds.ADD,
    "multiply": kinds.MULTIPLY,
    "scale": kinds.SCALE,
    "clamp": kinds.CLAMP,
    "limit": kinds.LIMIT,
    "cap": kinds.CAP,
    "gelu": kinds.GELU,
    "relu2": kinds.RELU2,
    "sigmoid": kinds.SIGMOID,
    "softplus": kinds.SOFTPLUS,
    "silu": kinds.SILU,
}


class _Emit(Protocol):
    """Adds an instruction, whose `out`, `width`, `x`, `y` and `z` are by default those of an operator."""

    def __call__(self, kind: int, **fields: float) -> None: ...


@dataclass(frozen=True)
class LoweredDraft:
    """Spans of instructions, and the addresses of the rows that a Draft names."""

    angles: range
    layer: range  # from just after the Draft, with the gathering
    head: range
    x: int
    out: int
    result: int
    in_place: bool


class Lowered:
    """The instructions before `head` have a row for each token, and the others one for each output.

    A step runs the spans `body` and `ending`. What lies between them is only for drafting.
    """

    def __init__(
        self, graph: op.ModelGraph, dense: op.WeightSource, rows: int, store: HostStore, threads: int
    ) -> None:
        self._graph, self._threads = graph, threads
        self._space = space = Workspace(dense, rows)
        self._records: list[NDArray[Any]] = []
        self._values: dict[op.Value, int] = {}  # the addresses of those that are still to be read
        self._prepared: tuple[op.Value, str, int] | None = (
            None  # the value, type and runs that `_inputs` lists
        )
        runs = max(each.runs for each in graph.operators if isinstance(each, op.Linear))
        self._inputs, self._prepared_buffer = space.array((runs, rows), np.int64).ctypes.data, space.take(0)

        routes = [each for each in graph.operators if isinstance(each, op.Route)]
        self._routes = {route.ids: rank for rank, route in enumerate(routes)}
        self.batch = space.array((rows,), ROW)
        self.outputs = space.array((rows,), np.int32)
        self.ngram_rows: NDArray[np.uint8] | None = None  # as a batch has them
        self.ids = space.array((len(routes), rows, graph.widths[routes[0].ids]), np.int32)
        self.deltas: list[int] = []  # the RECUR instructions
        self.routers: list[int] = []  # each one's instruction, in the order of `ids`
        self.experts: list[tuple[int, int]] = []  # each one's instruction and layer, in that order too
        self.at_head: dict[op.Value, int] = {}  # the addresses of the values that the layers leave
        self._caches = SequenceCaches(graph, space, self.batch.ctypes.data, store)

        self._angles = [self._lower_angles(rotation) for rotation in graph.rotations]
        undone = {each.undone for each in graph.operators if isinstance(each, op.Attend)}
        self._undoing = {
            number: self._lower_angles(replace(rotation, frequencies=tuple(-f for f in rotation.frequencies)))
            for number, rotation in enumerate(graph.rotations)
            if number in undone
        }
        self._ends: dict[op.Value, int] = {}  # of each operator's instructions
        self._buffers: dict[op.Value, int] = {}
        angles, (self.head, gathered) = range(len(self._records)), self._lower_all()
        self.received = {each: self._buffers[each] for each in relayed(graph.operators)[0]}  # addresses
        self.instructions = np.concatenate(self._records)
        self.body, self.ending, self.draft = range(self.head), [range(self.head, len(self._records))], None
        if own := draft_of(graph):
            keeping = (each for each in graph.operators if isinstance(each, op.Paged | op.Draft))
            cached = max(self._ends[each.out] for each in keeping if not op.borrows(each))
            start, end = self._ends[own.out], self._ends[own.logits]
            x, out, result = (self._buffers[each] for each in (own.x, own.out, own.result))
            self.draft = LoweredDraft(
                angles, range(start, gathered), range(gathered, end), x, out, result, drafts_in_place(graph)
            )
            self.body, self.ending = (
                range(cached),
                [range(self.head, gathered), range(end, len(self._records))],
            )

    def _lower_all(self) -> tuple[int, int]:
        """It gives the start and the end of the gathering."""
        graph, space = self._graph, self._space
        last_reader = {value: each for each in graph.operators for value in op.inputs_of(each)}
        head = gathered = 0
        own = draft_of(graph)
        logits, kept = {graph.logits, own and own.logits}, (own.x, own.out) if own else ()
        for operator in graph.operators:
            allow_interrupt()  # a type may take seconds to compile
            if operator.layer == graph.layer_count and not head:
                head, self._prepared, self.at_head = len(self._records), None, dict(self._values)
                for value, x in self._values.items():
                    self._values[value] = out = space.take(4 * graph.widths[value])
                    self._emit(
                        kinds.GATHER, out=out, width=graph.widths[value], x=x, y=self.outputs.ctypes.data
                    )
                gathered = len(self._records)
            width = graph.widths[operator.out]
            out = 0 if operator.out in logits else space.take(4 * width)  # a step says where those go
            self._buffers[operator.out] = out
            inputs = [self._values[value] for value in op.inputs_of(operator)]
            emit = partial(self._emit, out=out, width=width, **dict(zip("xyz", inputs, strict=False)))
            self._lower(operator, emit, width, *inputs)
            self._values[operator.out] = out
            self._ends[operator.out] = len(self._records)
            for value in dict.fromkeys(op.inputs_of(operator)):
                if last_reader[value] is operator:
                    address = self._values.pop(value)
                    if value not in self._routes and value not in kept:
                        space.give_back(address)
        return head, gathered

    def _lower(self, o: op.Operator, emit: _Emit, width: int, *inputs: int) -> None:
        space, widths = self._space, self._graph.widths
        match o:
            case op.Embed():
                table = {"matrix": space.matrix(o.table), "weights": space.blocks(o.table)}
                emit(kinds.EMBED, x=self.batch.ctypes.data, **table)
            case op.Ngrams():
                self._lower_ngrams(o, emit, width)
            case op.Norm():
                emit(kinds.NORM, size=o.weight.shape[0], vector=space.vector(o.weight), constant=o.epsilon)
            case op.Linear():
                matrix = space.matrix(o.weight, o.bias)
                if self._prepared != (
                    o.x,
                    o.weight.type,
                    o.runs,
                ):  # or the Linear before it has done just that
                    prepared = self._prepare_anew(o.weight, o.runs)
                    emit(
                        kinds.PREPARE,
                        out=prepared,
                        y=self._inputs,
                        size=widths[o.x],
                        count=o.runs,
                        matrix=matrix,
                    )
                    self._prepared = o.x, o.weight.type, o.runs
                emit(kinds.LINEAR, matrix=matrix, **self._product(o.weight, o.runs))
            case op.Rope():
                rotation, angles = self._graph.rotations[o.rotation], self._angles[o.rotation]
                pairs = len(rotation.frequencies)
                emit(kinds.ROPE, y=angles, size=o.head_dim, count=pairs, flag=rotation.adjacent)
            case op.Compress():
                record, function = self._caches.of_compress(o), _load(compress.run_task)
                emit(kinds.COMPRESS, cache=record, constant=o.epsilon, function=function)
            case op.Keep():
                attends = (each for each in self._graph.operators if isinstance(each, op.Attend))
                attend = next(each for each in attends if each.summaries == o.out)
                record = self._caches.of_attention(attend, self._threads)
                emit(kinds.KEEP, cache=record, function=_load(compress.run_task))
            case op.Index():
                emit = partial(emit, cache=self._caches.of_index(o), function=_load(index.run_task))
                emit(kinds.CACHE_KEYS, width=o.head_dim, constant=o.epsilon)
                emit(kinds.CHOOSE, constant=o.epsilon)
            case op.Attend():
                self._lower_attend(o, emit, width)
            case op.Delta():
                self._lower_delta(o, emit, *inputs)
            case op.Scan():
                emit = partial(emit, cache=self._caches.of_scan(o, *inputs), function=_load(scan.run_task))
                self.deltas.append(len(self._records))
                emit(kinds.RECUR, count=o.heads, size=o.state_dim)
                emit(
                    kinds.GROUP_NORM, size=width // o.groups, vector=space.vector(o.norm), constant=o.epsilon
                )
                emit(kinds.REMEMBER, width=o.channels, function=_load(delta.run_task))
            case op.Mix():
                self._lower_mix(o, emit, width)
            case op.Blend():
                self._lower_blend(o, emit, width)
            case op.Spread():
                size, count = widths[o.y], width // widths[o.y]
                mixes = o.shares is not None and widths[o.shares] > count
                emit(kinds.SPREAD, size=size, count=count, flag=mixes, function=_load(streams.run_task))
            case op.Recall():
                kept = space.take(4 * width)
                both = {"cache": self._caches.of_recall(o, kept), "function": _load(recall.run_task)}
                for kind in (kinds.AGREE, kinds.CONVOLVE, kinds.REMEMBER):
                    emit(kind, size=widths[o.value], constant=o.epsilon, **both)
                space.give_back(kept)
            case op.Draft():
                for kind in (kinds.PREVIOUS, kinds.REMEMBER):
                    emit(kind, cache=self._caches.of_draft(o), function=_load(draft.run_task))
            case op.Pair():
                size, skipped = width // 2, 2 * width * o.stream
                place = partial(
                    emit, kinds.PLACE, size=size, constant=o.epsilon, function=_load(draft.run_task)
                )
                place(count=size, vector=space.vector(o.embedded_norm))
                hidden = {"x": inputs[1] + skipped, "vector": space.vector(o.hidden_norm) + skipped}
                place(out=self._buffers[o.out] + 4 * size, count=widths[o.hidden], **hidden)
            case op.Centre():
                emit(kinds.CENTRE, function=_load(draft.run_task))
            case op.Join():
                self._join(self._buffers[o.out], width, *inputs)
            case op.Map(function="multiply") if widths[o.inputs[1]] == 1:
                emit(kinds.WEIGH, size=width)
            case op.Map():
                emit(_MAPS[o.function], constant=o.constant, vector=space.vector(o.factor))
            case op.Route():
                self._values[o.ids] = ids = self.ids[self._routes[o.ids]].ctypes.data
                self.routers.append(len(self._records))
                kind = kinds.ROUTE_BY_SIGMOID if o.sigmoid else kinds.ROUTE
                kind = kinds.ROUTE_BY_ROOT if o.root_softplus else kind
                choice = {"vector": space.vector(o.bias), "count": o.groups, "z": o.kept_groups}
                if o.table:
                    choice["cache"] = space.record(LISTING, self.batch.ctypes.data, space.vector(o.table))
                emit(
                    kind,
                    y=ids,
                    size=widths[o.logits],
                    flag=o.normalise,
                    weights=space.vector(o.factors),
                    **choice,
                )
            case op.RoutedExperts():
                rows = space.take(4 * widths[o.ids] * width)
                self.experts.append((len(self._records), o.layer))
                emit(kinds.EXPERTS, out=rows, count=o.layer)
                emit(kinds.COMBINE, x=rows, y=inputs[2], count=widths[o.ids])
                space.give_back(rows)

    def _lower_angles(self, rotation: op.Rotation, batch: int | None = None) -> int:
        width = 2 * len(rotation.frequencies)
        frequencies = self._space.keep(np.array(rotation.frequencies, np.float64))
        out, x = self._space.take(4 * width), batch or self.batch.ctypes.data
        self._emit(kinds.ANGLES, out=out, width=width, x=x, vector=frequencies, constant=rotation.scale)
        return out

    def _lower_ngrams(self, ngrams: op.Ngrams, emit: _Emit, width: int) -> None:
        """The rows that a batch brings are an embedding, in which the n-th row's token is n."""
        space, table = self._space, replace(ngrams.table, shape=(self._space.rows, width))
        self.ngram_rows = space.array((space.rows, TYPES_BY_NAME[table.type].size_bytes(width)), np.uint8)
        numbered = np.zeros(space.rows, ROW)
        numbered["token"] = np.arange(space.rows)
        emit(
            kinds.EMBED,
            x=space.keep(numbered),
            matrix=space.matrix(table),
            weights=self.ngram_rows.ctypes.data,
        )

    def _lower_attend(self, attend: op.Attend, emit: _Emit, width: int) -> None:
        space, record, widths = (
            self._space,
            self._caches.of_attention(attend, self._threads),
            self._graph.widths,
        )
        taken = list[int]()

        def buffer(floats: int) -> int:
            taken.append(space.take(4 * floats))
            return taken[-1]

        def unit(value: op.Value, epsilon: float | None) -> int:
            if epsilon is None:
                return self._values[value]
            ones, out = space.keep(np.ones(attend.head_dim, np.float32)), buffer(widths[value])
            norm = {"size": attend.head_dim, "vector": ones, "constant": epsilon}
            emit(kinds.NORM, out=out, width=widths[value], x=self._values[value], **norm)
            return out

        third = attend.turned[1] if attend.turned else attend.value
        if attend.lender is None:
            emit(kinds.APPEND, cache=record, z=0 if third is None else unit(third, attend.value_epsilon))
        fields = {"cache": record, "vector": space.vector(attend.sinks), "constant": attend.scale}
        fields["x"] = unit(attend.query, attend.query_epsilon)
        if attend.lender is not None:
            self._turn_further(attend, partial(emit, out=(turned := buffer(width)), x=fields["x"]))
            fields["x"] = turned
        if attend.blocks is not None:
            fields |= {"y": self._values[attend.blocks], "count": widths[attend.blocks]}
        if is_listed(attend):
            fields["function"] = _load(sparse_attention.run_task)
        is_last = attend.gate is None and attend.undone is None
        emit(
            kinds.ATTEND, out=(attended := self._buffers[attend.out] if is_last else buffer(width)), **fields
        )
        if attend.undone is not None:
            angles, pairs = (
                self._undoing[attend.undone],
                len(self._graph.rotations[attend.undone].frequencies),
            )
            emit(kinds.ROPE, x=attended, y=angles, size=attend.head_dim, count=pairs, flag=True)
        if attend.gate is not None:
            gates = widths[attend.gate]
            emit(
                _MAPS[attend.gating], out=(shares := buffer(gates)), width=gates, x=self._values[attend.gate]
            )
            emit(kinds.MULTIPLY if gates == width else kinds.WEIGH, x=attended, y=shares, size=width // gates)
        space.give_back(*taken)

    def _turn_further(self, attend: op.Attend, emit: _Emit) -> None:
        """Its queries, by one position."""
        rope = next(each for each in self._graph.operators if each.out == attend.query)
        assert isinstance(rope, op.Rope)
        rotation, rows = self._graph.rotations[rope.rotation], np.zeros(self._space.rows, ROW)
        rows["position"] = 1
        angles = self._lower_angles(replace(rotation, scale=1.0), self._space.keep(rows))
        emit(
            kinds.ROPE,
            y=angles,
            size=attend.head_dim,
            count=len(rotation.frequencies),
            flag=rotation.adjacent,
        )
        self._space.give_back(angles)

    def _lower_delta(self, o: op.Delta, emit: _Emit, mixed: int, *others: int) -> None:
        space = self._space
        if o.apart:
            self._join(joined := space.take(4 * o.channels), o.channels, mixed, *others[3:])
            mixed = joined
        emit = partial(
            emit, cache=self._caches.of_delta(o, mixed, *others[:3]), function=_load(delta.run_task)
        )
        self.deltas.append(len(self._records))
        emit(
            kinds.RECUR, count=o.value_heads, size=o.head_dim, vector=space.vector(o.norm), constant=o.epsilon
        )
        emit(kinds.REMEMBER, width=o.channels)  # only now, as heads share the keys there
        if o.apart:
            space.give_back(mixed)

    def _join(self, out: int, width: int, *parts: int) -> None:
        size = width // len(parts)
        place = partial(self._emit, width=width, size=size, count=size, function=_load(draft.run_task))
        for n, x in enumerate(parts):
            place(kinds.PLACE, out=out + 4 * n * size, x=x)

    def _lower_blend(self, blend: op.Blend, emit: _Emit, width: int) -> None:
        space, widths, shares = self._space, self._graph.widths, 0
        if blend.shares is not None:
            self._values[blend.shares] = shares = space.take(4 * widths[blend.shares])
        logits = blend.bias.shape[0] if blend.bias else 0
        weights = map(space.vector, (blend.matrix, blend.bias, blend.scales))
        fields = {"cache": space.record(BLENDING, logits, *weights, blend.rounds, blend.floor), "z": shares}
        task = partial(emit, constant=blend.epsilon, function=_load(streams.run_task))
        task(kinds.BLEND, count=widths[blend.x] // width, **fields)

    def _lower_mix(self, mix: op.Mix, emit: _Emit, width: int) -> None:
        space, rank, wide = self._space, mix.rank, self._graph.widths[mix.x]
        normed, low, active, gates = (space.take(4 * each) for each in (wide, rank, rank, wide))
        down, up, shares = space.matrix(mix.down), space.matrix(mix.up), 0
        if mix.shares is not None:
            self._values[mix.shares] = shares = space.take(4 * wide // width)
        task = partial(emit, y=self._inputs, count=wide // width, function=_load(streams.run_task))
        norm = {"size": width, "vector": space.vector(mix.norm), "constant": mix.epsilon}

        task(kinds.FEED_DOWN, out=normed, width=wide, z=self._prepare_anew(mix.down), matrix=down, **norm)
        emit(kinds.LINEAR, out=low, width=rank, matrix=down, **self._product(mix.down))
        task(kinds.FEED_UP, out=active, width=rank, x=low, z=self._prepare_anew(mix.up), matrix=up)
        emit(kinds.LINEAR, out=gates, width=wide, matrix=up, **self._product(mix.up))
        task(kinds.MERGE, x=normed, y=gates, z=shares, size=wide, vector=space.vector(mix.inject))
        space.give_back(normed, low, active, gates)

    def _prepare_anew(self, weight: op.Weight, runs: int = 1) -> int:
        """A buffer for that matrix's prepared inputs, in place of the last."""
        self._space.give_back(self._prepared_buffer)
        row_bytes = runs * weight.shape[1] // PART_WEIGHTS * part_bytes(CODINGS[weight.type])
        self._prepared, self._prepared_buffer = None, self._space.take(row_bytes)
        return self._prepared_buffer

    def _product(self, weight: op.Weight, runs: int = 1) -> dict[str, int]:
        space = self._space
        return {
            "x": self._inputs,
            "count": runs,
            "weights": space.blocks(weight),
            "last_strip": space.last_strip(weight),
        }

    def _emit(self, kind: int, **fields: float) -> None:
        record = np.zeros(1, INSTRUCTION)
        for name, value in (fields | {"kind": kind}).items():
            record[name] = value
        self._records.append(record)


@cache
def _load(run_task: Any) -> int:
    """The address of a callback that runs tasks."""
    first_call(run_task, 0, NO_TASK, 0, 0)
    return address_of(run_task)
