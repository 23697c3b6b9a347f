"""One card at work: its scratch, and the kernels that a call launches there."""

import ctypes
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.artifact import Target
from strata_compile.formats.eviction import WHOLE_SHARE
from strata_compile.formats.launch import Kernel
from strata_compile.formats.manifest import Card, Manifest
from strata_compile.formats.models.weights import Weights
from strata_compile.formats.scratch import (
    WINDOW_TOKENS,
    biased_layers,
    handoff_bytes,
    request_tokens,
    scratch_for,
)
from strata_compile.runtime.backend import Call
from strata_compile.runtime.cpu.mailbox import Mailbox, mailbox_bytes
from strata_compile.runtime.cuda.arguments import (
    CPU_SLOT,
    CallArguments,
    Cpu,
    Prompt,
    Slots,
    Status,
    Tensor,
    fill_arguments,
)
from strata_compile.runtime.cuda.context import Context
from strata_compile.runtime.cuda.few_rows import FewRows
from strata_compile.runtime.cuda.lane import Lane
from strata_compile.runtime.cuda.patience import Patience
from strata_compile.runtime.cuda.prompts import Prompts
from strata_compile.runtime.cuda.slots import Arena
from strata_compile.runtime.cuda.tables import CardLayer, card_layers, enter_pinned, first_tables
from strata_compile.runtime.view import View

_FETCH_BLOCKS = 8  # that `route` adds to fetch x from host memory


class CardRunner:
    def __init__(self, context: Context, manifest: Manifest, target: Target, pool_bytes: int = 0) -> None:
        """Takes the scratch, with a pool of `pool_bytes` or more. `start` follows the experts' placing."""
        self._model, self._settings = manifest.model, manifest.settings
        chunk_tokens = self._settings.chunk_tokens
        self.launches = target.launches
        self.lane = Lane.open(context, target.cubin, target.launches.kernels)
        self._side = replace(self.lane, stream=context.stream(), event=context.event())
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
        capacity = {each.name: self.lane.capacity(each) for each in self.launches.kernels}
        self._prompts = Prompts(self._model, self.launches, self.lane, capacity)
        self._few_rows = FewRows(self._model, self.launches, capacity)
        self._biases: dict[int, int] = {}
        self.layers: dict[int, CardLayer] = {}
        self.spares = range(0)  # their addresses
        self.idle_slots = range(0)  # in the pool, which a whole model's prompt may take for those
        self._cpu_shares = self._settings.cpu_share > 0

    def load_biases(self, card: Card, weights: Weights) -> None:
        for layer in biased_layers(self._model, card.role, range(card.first_layer, card.end_layer)):
            biases = weights.biases(layer.index)
            self._biases[layer.index] = self.lane.context.allocate(biases.nbytes)
            self.lane.upload(self._biases[layer.index], biases)

    def start(self, manifest: Manifest, arena: Arena, matrices: NDArray[np.uint64]) -> None:
        """A card that starts without the CPU's help never asks for it."""
        self.lane.upload(self.scratch.counters, np.zeros(1 + 2 * len(arena.layers), np.int32))
        self.settle(arena, first_tables(manifest, arena), matrices, arena.spares)
        self._cpu_shares &= any(layer.uses_cpu for layer in self.layers.values())

    def settle(
        self, arena: Arena, tables: NDArray[np.void], matrices: NDArray[np.uint64], spares: range
    ) -> None:
        """`tables` say where the experts now lie, and `matrices` where they are pinned."""
        enter_pinned(tables, matrices, static=self._settings.static)
        self.lane.upload(self.scratch.experts, tables.view(np.uint8))
        self.layers = card_layers(self.launches, self.scratch, arena, tables, cpu_shares=self._cpu_shares)
        self.spares = spares

    def step_launches(self) -> list[object]:
        """While this stays the same, so do the launches of every call but a prompt's."""
        windows = range(1, WINDOW_TOKENS + 1)
        return [
            (not each.on_host, not each.fetchable, each.uses_cpu, [self._rounds(each, n) for n in windows])
            for each in self.layers.values()
        ]

    def view(self, address: int, shape: tuple[int, ...], dtype: str) -> View:
        return View.packed(address, shape, dtype, self.lane.context.card.ordinal, None)

    def run_alone(self, call: Call, lane: Lane) -> None:
        """A layer whose experts are all at home here."""
        layer, arguments = self.layers[call.layer.index], self.arguments(call)
        early, join = self.launches.dependent_launch, self._start_addend(call, lane)
        if call.is_prompt or self._rounds(layer, call.tokens) > 1 or layer.uses_cpu:
            self.write_rows(arguments, lane, early=early)
            self.combine(arguments, lane, early=join())
            return
        if layer.residents == self._model.experts:
            arguments.slots = Slots(arguments.ids, layer.first_slot, layer.slot_step, layer.residents)
        else:
            self._route(arguments, lane, early=early)
        self._few_rows.gate_up(layer.kernels, arguments, lane, early=early)
        if down := self._few_rows.summing_down(layer.kernels, call.tokens):
            lane.launch(down, arguments, grid_yz=(1, call.tokens), early=join())
        else:
            self._few_rows.down_to_rows(layer.kernels, arguments, lane, early=early)
            self.combine(arguments, lane, early=join())

    def _start_addend(self, call: Call, lane: Lane) -> Callable[[], bool]:
        """Where a layer may wait for the link or the CPU, its shared expert runs on a second stream.

        The result is to be called before the kernel that adds it, and says whether that one may start early.
        """
        aside = (
            call.make_addend is not None and self.layers[call.layer.index].on_host > 0 and not call.is_prompt
        )
        if aside:
            self._side.follow(lane)
        if call.make_addend:
            call.make_addend((self._side if aside else lane).stream, not aside)

        def join() -> bool:
            if aside:
                lane.follow(self._side)
            return self.launches.dependent_launch and not aside

        return join

    def write_rows(self, arguments: CallArguments, lane: Lane, *, early: bool) -> None:
        """A row for each pair whose expert is at home here. `early` is for the first kernel."""
        layer = self.layers[arguments.layer]
        if layer.uses_cpu:
            self.patience.begin()
        if arguments.is_prompt:
            self._prompts.write_rows(layer, arguments, lane, early=early)
            if layer.fetchable < layer.on_host:
                self._ask_cpu(arguments, lane)
            return
        for round_ in range(self._rounds(layer, arguments.tokens)):
            arguments.round = round_
            self._route(arguments, lane, early=early)
            early = self.launches.dependent_launch
            self._few_rows.gate_up(layer.kernels, arguments, lane, early=early)
            self._few_rows.down_to_rows(layer.kernels, arguments, lane, early=early)
            arguments.far_x = 0
        if arguments.cpu.mailbox:
            self._launch_by_pair(self.launches.collect, arguments, lane)

    def combine(self, arguments: CallArguments, lane: Lane, *, early: bool) -> None:
        kernel = self.launches.combine_prompt if arguments.is_prompt else self.launches.combine
        lane.launch(kernel, arguments, grid_yz=(1, arguments.tokens), early=early)

    def arguments(self, call: Call) -> CallArguments:
        layer, scratch = self.layers.get(call.layer.index), self.scratch
        sizes = self._sizes_for(call.tokens if call.workspace else self._settings.chunk_tokens)
        if call.workspace:
            scratch = sizes.moved(scratch, call.workspace)
        spares = max(self.spares, self.idle_slots if call.workspace else range(0), key=len)
        tiles = scratch.tiles, scratch.tiles + sizes.tiles, scratch.tile_counts
        addresses = Tensor.of(self.view(scratch.addresses, call.ids.shape, "int64"))
        return CallArguments(
            *map(Tensor.of, (call.x, call.ids, call.weights, call.y)),
            Slots(addresses, 0, 1, CPU_SLOT),
            cpu=self._cpu(layer) if layer and layer.uses_cpu else Cpu(),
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
            jobs=scratch.jobs,
            first_spare=spares.start,
            spare_bytes=self._model.largest_slot_bytes,
            spares=len(spares) if layer and layer.on_host else 0,
            tokens=call.tokens,
            layer=call.layer.index,
        )

    def _cpu(self, layer: CardLayer) -> Cpu:
        box, share = self.mailbox, round(self._settings.cpu_share * WHOLE_SHARE)
        addresses = box.address, box.ids_address, box.x_address, box.rows_address
        return Cpu(*addresses, requests=self.scratch.counters, share=share)

    def _rounds(self, layer: CardLayer, tokens: int) -> int:
        """More than one if the call could miss more experts than victims and spare slots can take."""
        most_used = min(layer.residents + layer.on_host, tokens * self._model.top_k)
        most_queued = min(layer.on_host, most_used - layer.evictable) if layer.fetchable else 0
        return int(-(-most_queued // len(self.spares))) if most_queued > 0 else 1

    def _route(self, arguments: CallArguments, lane: Lane, *, early: bool) -> None:
        layer, route = self.layers[arguments.layer], self.launches.route
        lane.launch(
            replace(route, blocks=1 + _FETCH_BLOCKS) if arguments.far_x else route, arguments, early=early
        )
        if layer.fetchable:
            jobs = fill_arguments(self.scratch.jobs)
            lane.launch(layer.kernels.fill, *jobs, early=self.launches.dependent_launch)

    def _ask_cpu(self, arguments: CallArguments, lane: Lane) -> None:
        """For a prompt's pairs whose experts are not pinned, a mailbox full of tokens at a time."""
        request, most = CallArguments.from_buffer_copy(arguments), self.mailbox.most_tokens
        for first in range(0, arguments.tokens, most):
            request.tokens = min(most, arguments.tokens - first)
            request.x, request.ids = arguments.x.from_row(first), arguments.ids.from_row(first)
            request.rows = arguments.rows + first * self._model.top_k * self._model.hidden * 4
            lane.launch(self.launches.ask_cpu, request)
            self._launch_by_pair(self.launches.collect, request, lane)

    def _launch_by_pair(self, kernel: Kernel, arguments: CallArguments, lane: Lane) -> None:
        grid_yz = self._model.top_k, arguments.tokens
        lane.launch(kernel, arguments, grid_yz=grid_yz, early=self.launches.dependent_launch)
