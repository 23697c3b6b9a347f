"""One card at work: its scratch, its experts, and the kernels that a call launches there."""

import ctypes
from ctypes import c_int32, c_uint64
from dataclasses import asdict, dataclass, replace

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.artifact import Target
from strata_compile.formats.launch import LayerKernels
from strata_compile.formats.manifest import Card, LayerSlots, Manifest
from strata_compile.formats.model import MoeLayer
from strata_compile.formats.models.weights import Weights
from strata_compile.formats.scratch import FILL_JOB_BYTES, Scratch, handoff_bytes, scratch_for
from strata_compile.runtime.backend import Call
from strata_compile.runtime.cuda.arguments import NO_SLOT, CallArguments, Slots, Tensor
from strata_compile.runtime.cuda.context import Context
from strata_compile.runtime.cuda.lane import Lane
from strata_compile.runtime.cuda.staging import Staging
from strata_compile.runtime.view import View

_STAGING_BYTES = 128 << 20
_FETCH_BLOCKS = 8  # that `route` adds to fetch x from host memory


@dataclass(frozen=True)
class CardLayer:
    """A layer that has experts at home on the card."""

    kernels: LayerKernels
    first_slot: int
    homes: int  # the address of its experts' table
    residents: int
    on_host: int


class CardRunner:
    def __init__(self, context: Context, manifest: Manifest, target: Target) -> None:
        """Takes the scratch. `fill` follows once the arena is known."""
        self._model, chunk_tokens = manifest.model, manifest.settings.chunk_tokens
        self.launches = target.launches
        self.lane = Lane.open(context, target.cubin, target.launches.kernels)
        sizes = asdict(scratch_for(self._model, chunk_tokens))
        self.scratch = Scratch(**{name: context.allocate(size) for name, size in sizes.items()})  # addresses
        self.message = context.allocate(handoff_bytes(self._model, chunk_tokens)) if manifest.cards[1:] else 0
        self._status = c_int32.from_address(context.allocate_host(4))
        self._status.value = 0
        self.layers: dict[int, CardLayer] = {}
        self.arena = self._first_spare = self._spares = 0

    def fill(self, card: Card, arena: int, weights: Weights) -> None:
        """Puts residents in their slots, and the card's other experts in pinned memory."""
        self.arena, self._first_spare, self._spares = arena, arena + card.arena_bytes, card.spare_slots
        kernels = {index: kind for kind in self.launches.kinds for index in kind.layers}
        moe = {layer.index: layer for layer in self._model.layers}
        slot_bytes = self._model.largest_slot_bytes
        staging_bytes = max(min(_STAGING_BYTES, self._model.experts * slot_bytes), slot_bytes)
        with self.lane.context.temporary() as temporary:
            staging = Staging(temporary, staging_bytes)
            for position, held in enumerate(card.layers):
                layer, kind = moe[held.layer], kernels[held.layer]
                homes = self.scratch.homes + position * self._model.experts * FILL_JOB_BYTES
                counts = len(held.residents), len(held.on_host)
                self.layers[held.layer] = CardLayer(kind, arena + held.offset, homes, *counts)

                table = self._homes_table(layer, held, weights)
                self.lane.upload(homes, table)
                batch = staging_bytes // layer.slot_bytes
                for start in range(0, len(held.residents), batch):
                    experts = list(held.residents[start : start + batch])
                    jobs = table[experts]
                    jobs[:, :3] = staging.put(weights, layer, experts)
                    self.lane.upload(self.scratch.jobs, jobs)
                    self.lane.launch(kind.fill, c_uint64(self.scratch.jobs), c_int32(len(jobs)))
                    self.lane.wait()

    def _homes_table(self, layer: MoeLayer, held: LayerSlots, weights: Weights) -> NDArray[np.uint64]:
        """[experts, 4], as `Expert` in templates/call.cuh: three matrices on the host, and a slot."""
        table = np.zeros((self._model.experts, 4), np.uint64)
        first = self.arena + held.offset
        table[list(held.residents), 3] = first + np.arange(len(held.residents)) * layer.slot_bytes
        if held.on_host:
            pinned = Staging(self.lane.context, len(held.on_host) * layer.slot_bytes)
            table[list(held.on_host), :3] = pinned.put(weights, layer, held.on_host)
        return table

    def view(self, address: int, shape: tuple[int, ...], dtype: str) -> View:
        return View.packed(address, shape, dtype, self.lane.context.card.ordinal, None)

    def take_refusal(self) -> int | None:
        if not (word := self._status.value):
            return None
        self._status.value = 0
        return word - 1

    def run_alone(self, call: Call, lane: Lane) -> None:
        """A layer whose experts are all at home here. In one round, `down` also sums them."""
        layer, arguments = self.layers[call.layer.index], self.arguments(call)
        early = self.launches.dependent_launch
        if layer.residents == self._model.experts:
            arguments.slots = Slots(arguments.ids, layer.first_slot, call.layer.slot_bytes, layer.residents)
            self._decode(arguments, lane, fused=True)
        elif self._rounds(arguments) == 1:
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

    def combine(self, arguments: CallArguments, lane: Lane, *, early: bool) -> None:
        lane.launch(self.launches.combine, arguments, grid_yz=(1, arguments.tokens), early=early)

    def arguments(self, call: Call) -> CallArguments:
        layer, scratch = self.layers.get(call.layer.index), self.scratch
        addresses = Tensor.of(self.view(scratch.addresses, call.ids.shape, "int64"))
        return CallArguments(
            *map(Tensor.of, (call.x, call.ids, call.weights, call.y)),
            Slots(addresses, 0, 1, NO_SLOT),
            inner=scratch.inner,
            rows=scratch.rows,
            status=ctypes.addressof(self._status),
            homes=layer.homes if layer else 0,
            jobs=scratch.jobs,
            first_spare=self._first_spare,
            spare_bytes=self._model.largest_slot_bytes,
            spares=self._spares if layer and layer.on_host else 0,
            tokens=call.tokens,
            layer=call.layer.index,
        )

    def _rounds(self, arguments: CallArguments) -> int:
        """More than one if the call could miss more experts than there are spare slots."""
        most_misses = min(self.layers[arguments.layer].on_host, arguments.tokens * self._model.top_k)
        return int(-(-most_misses // self._spares)) if most_misses else 1

    def _route(self, arguments: CallArguments, lane: Lane, *, early: bool) -> None:
        layer, route = self.layers[arguments.layer], self.launches.route
        lane.launch(
            replace(route, blocks=1 + _FETCH_BLOCKS) if arguments.far_x else route, arguments, early=early
        )
        if layer.on_host:
            jobs = c_uint64(self.scratch.jobs), c_int32(self._spares)
            lane.launch(layer.kernels.fill, *jobs, early=self.launches.dependent_launch)

    def _decode(self, arguments: CallArguments, lane: Lane, *, fused: bool) -> None:
        kernels, early = self.layers[arguments.layer].kernels, self.launches.dependent_launch
        lane.launch(kernels.gate_up, arguments, grid_yz=(self._model.top_k, arguments.tokens), early=early)
        lane.launch(
            kernels.down if fused else kernels.down_rows,
            arguments,
            grid_yz=(1, arguments.tokens),
            early=early,
        )
