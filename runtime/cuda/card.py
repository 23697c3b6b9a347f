"""One card at work: its scratch, and the kernels that a call launches there."""

import ctypes
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.artifact import Target
from strata_compile.formats.kernels.scratch import (
    WINDOW_TOKENS,
    biased_layers,
    handoff_bytes,
    pass_bytes,
    request_tokens,
    scratch_for,
)
from strata_compile.formats.kernels.slot import slot_matrices
from strata_compile.formats.manifest import Card, Manifest
from strata_compile.formats.model import MoeLayer
from strata_compile.formats.models.weights import Weights
from strata_compile.formats.plans.eviction import WHOLE_SHARE
from strata_compile.runtime.backend import Call
from strata_compile.runtime.cpu.experts.mailbox import Mailbox, mailbox_bytes
from strata_compile.runtime.cuda.device.context import Context
from strata_compile.runtime.cuda.device.stream import Stream
from strata_compile.runtime.cuda.experts.arguments import (
    CPU_SLOT,
    FIRST_CACHE_AT,
    CallArguments,
    Cpu,
    Passes,
    Prompt,
    Slots,
    Status,
    TensorArgument,
)
from strata_compile.runtime.cuda.experts.few_rows import FewRows
from strata_compile.runtime.cuda.experts.misses import Misses
from strata_compile.runtime.cuda.experts.patience import Patience
from strata_compile.runtime.cuda.experts.prompts import Prompts
from strata_compile.runtime.cuda.experts.tables import (
    CardLayer,
    card_layers,
    enter_pinned,
    first_caches,
    first_tables,
)
from strata_compile.runtime.cuda.vram.slots import Arena
from strata_compile.runtime.tensors.view import View


class CardRunner:
    def __init__(self, context: Context, manifest: Manifest, target: Target, pool_bytes: int = 0) -> None:
        """Takes the scratch, with a pool of `pool_bytes` or more. `start` follows the experts' placing."""
        self._model, self._settings = manifest.model, manifest.settings
        chunk_tokens = self._settings.chunk_tokens
        self.launches = target.launches
        self.stream = Stream.open(context, target.cubin, target.launches.kernels)
        sizes = scratch_for(self._model, chunk_tokens)
        self.pool_bytes = max(pool_bytes, sizes.pool_bytes)
        self.pool = context.allocate(self.pool_bytes + sizes.total_bytes - sizes.pool_bytes)
        self.scratch = sizes.placed(self.pool, self.pool + self.pool_bytes)  # addresses
        self._sizes_for = lru_cache(maxsize=16)(partial(scratch_for, self._model))
        self.message = context.allocate(handoff_bytes(self._model, chunk_tokens)) if manifest.cards[1:] else 0
        self.status = Status.from_address(context.allocate_host(ctypes.sizeof(Status)))
        layers = self._model.layer_count
        self._taken_back_at = context.allocate_host(layers)
        self.taken_back = np.asarray(View.packed(self._taken_back_at, (layers,), "uint8", None, None))
        # Taken now, in case the experts leave nothing more to pin.
        cpu_tokens = request_tokens(self._model, chunk_tokens)
        mailbox = context.allocate_host(mailbox_bytes(self._model, cpu_tokens))
        self.mailbox = Mailbox(mailbox, self._model, cpu_tokens)
        self.patience = context.own(Patience(context, self.mailbox), Patience.close)
        capacity = {each.name: self.stream.capacity(each) for each in self.launches.kernels}
        self._prompts = Prompts(self._model, self.launches, self.stream, capacity)
        self._few_rows = FewRows(self._model, self.launches, capacity)
        *self._passes, inputs = (self.scratch.passes + n * pass_bytes(self._model) for n in range(4))
        self.misses = Misses(self._model, self.launches, self.stream, capacity, inputs)
        self._biases: dict[int, int] = {}
        self.layers: dict[int, CardLayer] = {}
        self.spares = range(0)  # their addresses
        self.idle_slots = range(0)  # in the pool, which a whole model's prompt may take for those
        self._cpu_shares = self._settings.cpu_share > 0

    def load_biases(self, card: Card, weights: Weights) -> None:
        for layer in biased_layers(self._model, card.role, range(card.first_layer, card.end_layer)):
            biases = weights.biases(layer.index)
            self._biases[layer.index] = self.stream.context.allocate(biases.nbytes)
            self.stream.upload(self._biases[layer.index], biases)

    def start(self, manifest: Manifest, arena: Arena, matrices: NDArray[np.uint64]) -> None:
        """A card that starts without the CPU's help never asks for it."""
        self.stream.upload(self.scratch.counters, np.zeros(FIRST_CACHE_AT, np.uint8))
        self.stream.upload(
            self.scratch.counters + FIRST_CACHE_AT, first_caches(manifest, arena).view(np.uint8)
        )
        self.settle(arena, first_tables(manifest, arena), matrices, arena.spares)
        self._cpu_shares &= any(layer.uses_cpu for layer in self.layers.values())

    def settle(
        self, arena: Arena, tables: NDArray[np.void], matrices: NDArray[np.uint64], spares: range
    ) -> None:
        """`tables` say where the experts now lie, and `matrices` where they are pinned."""
        enter_pinned(tables, matrices, static=self._settings.static)
        self.stream.upload(self.scratch.experts, tables.view(np.uint8))
        self.layers = card_layers(
            self.launches,
            self.scratch,
            arena,
            tables,
            cpu_shares=self._cpu_shares,
            balances=self._settings.balances,
        )
        self.spares = spares

    def step_launches(self) -> list[object]:
        """While this stays the same, so do the launches of every call but a prompt's."""
        windows, spares = range(1, WINDOW_TOKENS + 1), len(self.spares)
        return [
            (
                not each.on_host,
                not each.fetchable,
                not each.evictable,
                each.uses_cpu,
                [self.misses.rounds(each, n, spares) for n in windows],
            )
            for each in self.layers.values()
        ]

    def view(self, address: int, shape: tuple[int, ...], dtype: str) -> View:
        return View.packed(address, shape, dtype, self.stream.context.card.ordinal, None)

    def run_alone(self, call: Call, stream: Stream) -> None:
        """A layer whose experts are all at home here."""
        layer, arguments = self.layers[call.layer.index], self.arguments(call)
        early = self.launches.dependent_launch
        if layer.uses_cpu:
            self.patience.begin()
        if not call.is_prompt and layer.residents < self._model.experts:
            self.misses.run(layer, arguments, stream, call.make_addend)
            return
        if call.make_addend:
            call.make_addend(stream.handle, True)
        if call.is_prompt:
            self.write_rows(arguments, stream, early=early)
            self.combine(arguments, stream, early=early)
            return
        arguments.slots = Slots(arguments.ids, layer.first_slot, layer.slot_step, layer.residents)
        arguments.runs_beside = bool(call.make_addend)
        self._few_rows.gate_up(layer.kernels, arguments, stream, early=early)
        if down := self._few_rows.summing_down(layer.kernels, call.tokens):
            stream.launch(down, arguments, grid_yz=(1, call.tokens), early=early)
        else:
            self._few_rows.down_to_rows(layer.kernels, arguments, stream, early=early)
            self.combine(arguments, stream, early=early)

    def write_rows(self, arguments: CallArguments, stream: Stream, *, early: bool) -> None:
        """A row for each pair whose expert is at home here. `early` is for the first kernel."""
        layer = self.layers[arguments.layer]
        if layer.uses_cpu:
            self.patience.begin()
        if not arguments.is_prompt:
            self.misses.write_rows(layer, arguments, stream, None, early=early)
            return
        self._prompts.write_rows(
            layer, arguments, stream, early=early and not self.misses.await_copies(stream)
        )
        if layer.fetchable < layer.on_host:
            self._ask_cpu(layer, arguments, stream)

    def combine(self, arguments: CallArguments, stream: Stream, *, early: bool) -> None:
        kernel = self.launches.combine_prompt if arguments.is_prompt else self.launches.combine
        stream.launch(kernel, arguments, grid_yz=(1, arguments.tokens), early=early)

    def arguments(self, call: Call) -> CallArguments:
        layer, scratch = self.layers.get(call.layer.index), self.scratch
        sizes = self._sizes_for(call.tokens if call.workspace else self._settings.chunk_tokens)
        if call.workspace:
            scratch = sizes.moved(scratch, call.workspace)
        spares = max(self.spares, self.idle_slots if call.workspace else range(0), key=len)
        tiles = scratch.tiles, scratch.tiles + sizes.tiles, scratch.tile_counts
        addresses = TensorArgument.of(self.view(scratch.addresses, call.ids.shape, "int64"))
        return CallArguments(
            *map(TensorArgument.of, (call.x, call.ids, call.weights, call.y)),
            Slots(addresses, 0, 1, CPU_SLOT),
            cpu=self._cpu(layer, call.layer) if layer and layer.uses_cpu else Cpu(),
            prompt=Prompt(
                *tiles, scratch.order, scratch.gates, tile_pairs=call.is_prompt
            ),  # until it is chosen
            addend=call.addend,
            biases=self._biases.get(call.layer.index, 0),
            inputs=scratch.inputs,
            inner=scratch.inner,
            rows=scratch.rows,
            status=ctypes.addressof(self.status),
            experts=layer.table if layer else 0,
            cache=layer.cache if layer else 0,
            taken_back=self._taken_back_at + call.layer.index,
            passes=Passes(*self._passes),
            jobs=scratch.jobs,
            first_spare=spares.start,
            spare_bytes=self._model.largest_slot_bytes,
            spares=len(spares) if layer and layer.on_host else 0,
            tokens=call.tokens,
            layer=call.layer.index,
        )

    def _cpu(self, layer: CardLayer, shape: MoeLayer) -> Cpu:
        box = self.mailbox
        return Cpu(
            *(box.address, box.ids_address, box.x_address, box.rows_address, box.inner_address),
            requests=self.scratch.counters,
            share=round(self._settings.cpu_share * WHOLE_SHARE),
            balances=layer.balances,
            down_part=slot_matrices(self._model, shape)[-1].size_bytes / shape.slot_bytes,
        )

    def _ask_cpu(self, layer: CardLayer, arguments: CallArguments, stream: Stream) -> None:
        """For a prompt's pairs whose experts are not pinned, a mailbox full of tokens at a time."""
        request, most = CallArguments.from_buffer_copy(arguments), self.mailbox.most_tokens
        request.passes.gate_up = request.passes.down = arguments.slots.numbers.data
        for first in range(0, arguments.tokens, most):
            request.tokens = min(most, arguments.tokens - first)
            request.x, request.ids = arguments.x.from_row(first), arguments.ids.from_row(first)
            request.rows = arguments.rows + first * self._model.top_k * self._model.hidden * 4
            stream.launch(self.launches.ask_cpu, request)
            self.misses.collect(layer, request, stream)
