"""One card's part of a program: its dense weights, and its launches with their addresses."""

import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.codings import CODINGS
from strata_compile.formats.graph import memory
from strata_compile.formats.graph.draft import draft_of
from strata_compile.formats.graph.operators import ModelGraph, Value, Weight, WeightSource
from strata_compile.formats.graph.weights import WARP_ROWS, all_weights, stage_weights, weight_bytes
from strata_compile.formats.kernels.launch import Kernel
from strata_compile.formats.kernels.program import Argument, ExpertsCall, Launch, Program, Regime
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS, workspace_row_bytes
from strata_compile.formats.kernels.slot import TILE_ROWS
from strata_compile.formats.model import Model, align
from strata_compile.runtime.backend import Call
from strata_compile.runtime.cuda.card import CardRunner
from strata_compile.runtime.host.interrupts import allow_interrupt
from strata_compile.runtime.tensors.view import View

_MOST_BAND_BYTES = 64 << 20
_Steps = list[tuple[Launch | ExpertsCall, list[Launch]]]


@dataclass(frozen=True)
class StepRows:
    """Those of one step, and the pool that holds their values."""

    count: int
    segments: int
    longest_segment: int
    pool: int

    @property
    def capacity(self) -> int:
        return align(self.count, WINDOW_TOKENS)

    def address(self, offset: int) -> int:
        return self.pool + offset * self.capacity


class StageProgram:
    def __init__(
        self, runner: CardRunner, model: Model, graph: ModelGraph, program: Program, layers: range,
        given: Mapping[tuple[str, int], int],
    ) -> None:  # fmt: skip
        """`given` has the arguments that lead to blocks and to host memory. It allocates all the rest."""
        self.runner, self.layers = runner, layers
        self._model, self._graph, self._program = model, graph, program
        self._kernels = {kernel.name: kernel for kernel in program.kernels}
        self.stream = runner.stream
        for each in program.kernels:
            self.stream = self.stream.with_module(
                each.cubin, [Kernel(each.name, 1, each.threads, each.shared_bytes)]
            )

        on_card, tables = stage_weights(graph, layers)
        self._numbers = {weight: n for n, weight in enumerate(all_weights(graph.operators))}
        sizes: dict[tuple[str, int], int] = {("weight", self._numbers[w]): weight_bytes(w) for w in on_card}
        fixed = memory.fixed_bytes(graph, layers, workspace_row_bytes(model))
        sizes |= {(name, 0): size for name, size in fixed.items()}

        self._addresses = dict(given)
        address = self.stream.context.allocate(sum(sizes.values()))
        for key, size in sizes.items():
            self._addresses[key], address = address, address + size
        for table in tables:
            self._addresses["weight", self._numbers[table]] = self.stream.context.allocate_host(
                weight_bytes(table)
            )
        self.stream.upload(self._addresses["tickets", 0], np.zeros(memory.TICKET_BYTES, np.uint8))
        self._weights = on_card + tables
        self._layer_of = {layer.index: layer for layer in model.layers}
        self._bodies = {
            regime: _grouped(each for each in body if each.layer in layers)
            for regime, body in program.bodies.items()
        }
        self.ngrams_at = self._pieces_with(("ngrams", 0))  # it may thus begin a graph
        self._upkeeps: dict[Regime, list[Launch]] = {}  # launches that only fill the draft layer's cache
        draft, context = draft_of(graph), self.stream.context
        for regime, first in (self._pieces_with(("cache", draft.out)) if draft else {}).items():
            if regime != "prompt":
                steps = self._bodies[regime]
                self._upkeeps[regime] = [step for step, _ in steps[first:] if isinstance(step, Launch)]
                del steps[first:]
        self._aside = replace(self.stream, handle=context.stream(urgent=True), event=context.event())

    def _pieces_with(self, argument: Argument) -> dict[Regime, int]:
        """The place of the one in each body that takes it."""
        return {
            regime: n
            for regime, steps in self._bodies.items()
            for n, (step, _) in enumerate(steps)
            if isinstance(step, Launch) and argument in step.arguments
        }

    def load_weights(self, source: WeightSource) -> None:
        for weight in self._weights:
            allow_interrupt()
            target = self._addresses["weight", self._numbers[weight]]
            if len(weight.shape) == 1:
                self.stream.upload(target, np.pad(source.vector(weight), (0, -weight.shape[0] % WARP_ROWS)))
            else:
                self._lay_out(weight, source.matrix(weight).reshape(weight.shape[0], -1), target)

    def _lay_out(self, weight: Weight, rows: NDArray[np.uint8], target: int) -> None:
        """A band of rows at a time, by way of the pool. Even the least pool has room for one tile's."""
        coding, row_bytes, kernel = CODINGS[weight.type], rows.shape[1], self._kernels[self._program.lay_out]
        room_bytes = min(self.runner.pool_bytes, _MOST_BAND_BYTES)
        band_rows = room_bytes // row_bytes // TILE_ROWS * TILE_ROWS
        for first in range(0, len(rows), band_rows):
            band = rows[first : first + band_rows]
            end = first + band_rows if first + band_rows < len(rows) else align(len(rows), WARP_ROWS)
            chunks = (end - first) * row_bytes // 16
            shape = len(band), row_bytes // coding.block_bytes, coding.block_bytes, coding.lead_bytes, chunks
            self.stream.upload(self.runner.pool, band)
            blocks = min(kernel.grid[0].times, -(-chunks // kernel.threads))
            arguments = _packed([self.runner.pool, target + first * row_bytes, *shape])
            self.stream.launch(Kernel(kernel.name, blocks, kernel.threads), arguments)

    def fetch_record(self, source: int, size_bytes: int) -> None:
        self.copy_by_kernel(self._addresses["batch", 0], source, size_bytes)

    def copy_by_kernel(self, target: int, source: int, size_bytes: int) -> None:
        kernel = self.runner.launches.peer_store
        blocks = min(kernel.blocks, -(-size_bytes // (16 * kernel.threads)))
        self.stream.launch(
            replace(kernel, blocks=blocks), *map(ctypes.c_uint64, (target, source, size_bytes))
        )

    def body(
        self, regime: Regime, rows: StepRows, run_experts: Callable[[Call], None], *, early: bool
    ) -> list[Callable[[], None]]:
        """Its pieces, which are to be called in order. `early` says that a kernel comes just before it."""
        late = self.ngrams_at.get(regime)
        return [
            partial(self._run_steps, [step], regime, rows, run_experts, early=(early or n > 0) and n != late)
            for n, step in enumerate(self._bodies[regime])
        ]

    def end_body(self, regime: Regime, rows: StepRows, ending: Callable[[], None]) -> None:
        """After its pieces. A few rows fill a draft layer's cache beside `ending`, which runs the head."""
        if regime not in self._upkeeps:
            ending()
            return
        self._aside.follow(self.stream)
        ending()
        self._launch_on(self._upkeeps[regime], rows, self._aside.handle, False)
        self.stream.follow(self._aside)

    def run_drafts(self, rows: StepRows, count: int, run_experts: Callable[[Call], None]) -> None:
        """After a step whose rows were all outputs, so many for each of its sequences, which are `rows`.

        The n-th drafts are chosen n windows further on in host memory than the step's tokens.
        """
        drafting, chosen = self._program.drafting, self._addresses["chosen", 0]
        regime: Regime = "one" if rows.count == 1 else "window"
        assert drafting
        try:
            for n in range(count):
                self._launch(drafting.later_accept if n else drafting.first_accept, rows, early=n > 0)
                self._addresses["chosen", 0] += 4 * WINDOW_TOKENS
                self._run_steps(_grouped(drafting.layers[regime]), regime, rows, run_experts, early=True)
                self._launch_on((*drafting.heads[regime], *drafting.greedy), rows, self.stream.handle, True)
        finally:
            self._addresses["chosen", 0] = chosen

    def _run_steps(
        self,
        steps: _Steps,
        regime: Regime,
        rows: StepRows,
        run_experts: Callable[[Call], None],
        *,
        early: bool,
    ) -> None:
        for step, beside in steps:
            if isinstance(step, ExpertsCall):
                call = self._call(step, rows, is_prompt=regime == "prompt")
                run_experts(
                    replace(call, make_addend=partial(self._launch_on, beside, rows)) if beside else call
                )
            else:
                self._launch(step, rows, early=early)
            early = True

    def run_head(self, rows: StepRows, outputs: int, then: Sequence[Launch] = ()) -> None:
        for launch in (*self._program.heads["one" if outputs == 1 else "window"], *then):
            self._launch(launch, rows, outputs, early=True)

    def choosers(self, *, greedy: bool, looks_up: bool) -> Sequence[Launch]:
        launches = self._program.greedy if greedy else self._program.sampled
        return (*launches, self._program.match) if looks_up else launches

    def choose(self, rows: StepRows, outputs: int, *, greedy: bool, looks_up: bool) -> None:
        """From the logits of a head that has finished, or is ahead in the stream."""
        for n, launch in enumerate(self.choosers(greedy=greedy, looks_up=looks_up)):
            self._launch(launch, rows, outputs, early=n > 0)

    def read_logits(self, logits: Value, outputs: int, first: int = 0) -> NDArray[np.float32]:
        graph = self._graph
        offset = memory.pools(graph, workspace_row_bytes(self._model)).head.values[logits]
        shape = outputs, memory.value_row_bytes(graph, logits) // 4
        view = View.packed(
            self._address(("head", offset)) + first * shape[1] * 4, shape, "float32", None, None
        )
        return self.stream.download(view)[:, : graph.vocabulary]

    def _launch_on(self, launches: Sequence[Launch], rows: StepRows, stream: int, early: bool) -> None:
        for launch in launches:
            self._launch(launch, rows, early=early, stream=stream)
            early = True

    def _launch(
        self,
        launch: Launch,
        rows: StepRows,
        count: int | None = None,
        *,
        early: bool,
        stream: int | None = None,
    ) -> None:
        kernel, count = self._kernels[launch.kernel], count or rows.count
        quantities = {
            "one": 1,
            "rows": count,
            "segments": rows.segments,
            "longest segment": rows.longest_segment,
        }
        x, y, z = (-(-side.times * quantities[side.quantity] // side.per) for side in kernel.grid)
        values = [
            rows.address(each[1])
            if each[0] == "values"
            else count
            if each[0] == "rows"
            else self._address(each)
            for each in launch.arguments
        ]
        self.stream.on(stream).launch(
            Kernel(kernel.name, x, kernel.threads, kernel.shared_bytes),
            _packed(values),
            grid_yz=(y, z),
            early=early and self.runner.launches.dependent_launch,
        )

    def _address(self, argument: Argument) -> int:
        space, number = argument
        if space in ("weight", "cache", "pages"):
            return self._addresses[argument]
        return (
            0
            if space == "null"
            else self._addresses[space, 0] + number * (WINDOW_TOKENS if space == "head" else 1)
        )

    def _call(self, step: ExpertsCall, rows: StepRows, *, is_prompt: bool) -> Call:
        def view(offset: int, width: int, dtype: str) -> View:
            padded = self.runner.view(rows.address(offset), (rows.count, align(width, WARP_ROWS)), dtype)
            return replace(padded, shape=(rows.count, width))

        hidden, top_k = self._model.hidden, self._model.top_k
        return Call(
            self._layer_of[step.layer],
            view(step.x, hidden, "float32"),
            view(step.ids, top_k, "int32"),
            view(step.weights, top_k, "float32"),
            view(step.y, hidden, "float32"),
            of_a_prompt=is_prompt,
            addend=0 if step.addend is None else rows.address(step.addend),
            workspace=rows.address(step.workspace),
        )


def _grouped(body: Iterable[Launch | ExpertsCall]) -> _Steps:
    """Each call of the experts takes the launches that may run beside it."""
    groups: _Steps = []
    for step in body:
        first = len(groups) - (step.beside if isinstance(step, ExpertsCall) else 0)
        groups[first:] = [(step, [each for each, _ in groups[first:] if isinstance(each, Launch)])]
    return groups


def _packed(values: Sequence[int]) -> "ctypes.Array[ctypes.c_uint64]":
    return (ctypes.c_uint64 * len(values))(*values)
