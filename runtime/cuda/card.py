"""One card at work: its scratch, and the kernels that a call launches there."""

import ctypes
from ctypes import c_uint64
from dataclasses import asdict, replace

from strata_compile.formats.artifact import Target
from strata_compile.formats.cache import WHOLE_SHARE
from strata_compile.formats.manifest import Card, Manifest
from strata_compile.formats.scratch import Scratch, handoff_bytes, scratch_for
from strata_compile.runtime.backend import Call
from strata_compile.runtime.cpu.mailbox import Mailbox, mailbox_bytes
from strata_compile.runtime.cuda.arguments import CPU_SLOT, CallArguments, Cpu, Slots, Status, Tensor
from strata_compile.runtime.cuda.context import Context
from strata_compile.runtime.cuda.lane import Lane
from strata_compile.runtime.cuda.tables import CardLayer
from strata_compile.runtime.view import View

_FETCH_BLOCKS = 8  # that `route` adds to fetch x from host memory


class CardRunner:
    def __init__(self, context: Context, manifest: Manifest, target: Target) -> None:
        """Takes the scratch. `settle` follows once the experts are in place."""
        self._model, self._settings = manifest.model, manifest.settings
        chunk_tokens = self._settings.chunk_tokens
        self.launches = target.launches
        self.lane = Lane.open(context, target.cubin, target.launches.kernels)
        sizes = asdict(scratch_for(self._model, chunk_tokens))
        self.scratch = Scratch(**{name: context.allocate(size) for name, size in sizes.items()})  # addresses
        self.message = context.allocate(handoff_bytes(self._model, chunk_tokens)) if manifest.cards[1:] else 0
        self.status = Status.from_address(context.allocate_host(ctypes.sizeof(Status)))
        # Taken now, in case the experts leave nothing more to pin.
        mailbox = context.allocate_host(mailbox_bytes(self._model, chunk_tokens))
        self.mailbox = Mailbox(mailbox, self._model, chunk_tokens)
        self.layers: dict[int, CardLayer] = {}
        self._first_spare = self._spares = 0

    def settle(self, card: Card, arena: int, layers: dict[int, CardLayer]) -> None:
        self.layers, self._first_spare, self._spares = layers, arena + card.arena_bytes, card.spare_slots

    def view(self, address: int, shape: tuple[int, ...], dtype: str) -> View:
        return View.packed(address, shape, dtype, self.lane.context.card.ordinal, None)

    def run_alone(self, call: Call, lane: Lane) -> None:
        """A layer whose experts are all at home here. If one `down` has them all, it sums them too."""
        layer, arguments = self.layers[call.layer.index], self.arguments(call)
        early = self.launches.dependent_launch
        if layer.residents == self._model.experts:
            arguments.slots = Slots(arguments.ids, layer.first_slot, call.layer.slot_bytes, layer.residents)
            self._decode(arguments, lane, fused=True)
        elif self._rounds(arguments) == 1 and not layer.uses_cpu:
            self._route(arguments, lane, early=early)
            self._decode(arguments, lane, fused=True)
        else:
            self.write_rows(arguments, lane, early=early)
            self.combine(arguments, lane, early=early)

    def write_rows(self, arguments: CallArguments, lane: Lane, *, early: bool) -> None:
        """A row for each pair whose expert is at home here. `early` is for the first kernel."""
        for round_ in range(self._rounds(arguments)):
            arguments.round = round_
            self._route(arguments, lane, early=early)
            self._decode(arguments, lane, fused=False)
            early, arguments.far_x = self.launches.dependent_launch, 0
        if arguments.cpu.mailbox:
            lane.launch(
                self.launches.collect, arguments, grid_yz=(self._model.top_k, arguments.tokens), early=early
            )

    def combine(self, arguments: CallArguments, lane: Lane, *, early: bool) -> None:
        lane.launch(self.launches.combine, arguments, grid_yz=(1, arguments.tokens), early=early)

    def arguments(self, call: Call) -> CallArguments:
        layer, scratch = self.layers.get(call.layer.index), self.scratch
        addresses = Tensor.of(self.view(scratch.addresses, call.ids.shape, "int64"))
        return CallArguments(
            *map(Tensor.of, (call.x, call.ids, call.weights, call.y)),
            Slots(addresses, 0, 1, CPU_SLOT),
            self._cpu(layer) if layer and layer.uses_cpu else Cpu(),
            inner=scratch.inner,
            rows=scratch.rows,
            status=ctypes.addressof(self.status),
            experts=layer.table if layer else 0,
            jobs=scratch.jobs,
            first_spare=self._first_spare,
            spare_bytes=self._model.largest_slot_bytes,
            spares=self._spares if layer and layer.on_host else 0,
            tokens=call.tokens,
            layer=call.layer.index,
        )

    def _cpu(self, layer: CardLayer) -> Cpu:
        box, share = self.mailbox, round(self._settings.cpu_share * WHOLE_SHARE)
        addresses = box.address, box.ids_address, box.x_address, box.rows_address
        return Cpu(*addresses, requests=self.scratch.counters, credit=layer.credit, share=share)

    def _rounds(self, arguments: CallArguments) -> int:
        """More than one if the call could miss more experts than victims and spare slots can take."""
        layer = self.layers[arguments.layer]
        most_used = min(layer.residents + layer.on_host, arguments.tokens * self._model.top_k)
        most_queued = min(layer.on_host, most_used - layer.evictable) if layer.fetches else 0
        return int(-(-most_queued // self._spares)) if most_queued > 0 else 1

    def _route(self, arguments: CallArguments, lane: Lane, *, early: bool) -> None:
        layer, route = self.layers[arguments.layer], self.launches.route
        lane.launch(
            replace(route, blocks=1 + _FETCH_BLOCKS) if arguments.far_x else route, arguments, early=early
        )
        if layer.fetches:
            lane.launch(layer.kernels.fill, c_uint64(self.scratch.jobs), early=self.launches.dependent_launch)

    def _decode(self, arguments: CallArguments, lane: Lane, *, fused: bool) -> None:
        kernels, early = self.layers[arguments.layer].kernels, self.launches.dependent_launch
        down, pairs = (kernels.down, 1) if fused else (kernels.down_rows, self._model.top_k)
        lane.launch(kernels.gate_up, arguments, grid_yz=(self._model.top_k, arguments.tokens), early=early)
        lane.launch(down, arguments, grid_yz=(pairs, arguments.tokens), early=early)
