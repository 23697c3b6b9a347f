"""A card's memory as the manifest lays it out, and its first fill."""

from contextlib import closing
from ctypes import c_int32, c_uint64
from dataclasses import asdict, dataclass

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from strata_compile.formats.errors import InputError
from strata_compile.formats.launch import LaunchTable, LayerKernels
from strata_compile.formats.manifest import LayerSlots, Manifest
from strata_compile.formats.model import MoeLayer
from strata_compile.formats.models.weights import Weights
from strata_compile.formats.scratch import FILL_JOB_BYTES, Scratch, scratch_for
from strata_compile.runtime.cuda.driver import Context, call
from strata_compile.runtime.cuda.memory import upload
from strata_compile.runtime.cuda.module import Module
from strata_compile.runtime.cuda.staging import Staging

_STAGING_BYTES = 128 << 20


@dataclass(frozen=True)
class CardLayer:
    """What a call needs to know about a layer on the card."""

    kernels: LayerKernels
    first_slot: int
    homes: int  # the address of its experts' table
    absent: int  # how many of them are not resident


class Arena:
    """Addresses on the card. `scratch` holds each buffer's address in the place of its size."""

    def __init__(self, context: Context, manifest: Manifest) -> None:
        (card,) = manifest.cards
        self._context, self._model = context, manifest.model
        self._held = {held.layer: held for held in card.layers}
        sizes = scratch_for(self._model, manifest.settings.chunk_tokens)
        self.spares, self.spare_bytes = card.spare_slots, self._model.largest_slot_bytes

        needed = sizes.total_bytes + self.spares * self.spare_bytes + card.arena_bytes
        free, _total = call(cu.cuMemGetInfo)
        if needed > free:
            raise InputError(
                f"The plan needs {needed >> 20:,} MiB on {manifest.machine.gpus[card.gpu].name}, and "
                f"{free >> 20:,} MiB are free.\nFree the card, or build with a larger --vram-reserve-mib."
            )
        self.scratch = Scratch(**{name: context.allocate(size) for name, size in asdict(sizes).items()})
        self.first_spare = context.allocate(self.spares * self.spare_bytes)
        self.address = context.allocate(card.arena_bytes)

    def fill(
        self, module: Module, launches: LaunchTable, weights: Weights, stream: int
    ) -> dict[int, CardLayer]:
        """Puts residents in their slots and the others in pinned memory, and says where all are, by layer."""
        kernels = {index: kind for kind in launches.kinds for index in kind.layers}
        staging_bytes = max(min(_STAGING_BYTES, self._model.experts * self.spare_bytes), self.spare_bytes)
        layers = {}
        with closing(Context(self._context.ordinal)) as temporary:
            staging = Staging(temporary, staging_bytes)
            for position, layer in enumerate(self._model.layers):
                held = self._held.get(layer.index, LayerSlots(layer.index, 0, ()))
                homes = self.scratch.homes + position * self._model.experts * FILL_JOB_BYTES
                absent = self._model.experts - len(held.residents)
                layers[layer.index] = CardLayer(
                    kernels[layer.index], self.address + held.offset, homes, absent
                )

                table = self._homes_table(layer, held, weights)
                upload(homes, table, stream)
                batch = staging_bytes // layer.slot_bytes
                for start in range(0, len(held.residents), batch):
                    experts = list(held.residents[start : start + batch])
                    jobs = table[experts]
                    jobs[:, :3] = staging.put(weights, layer, experts)
                    upload(self.scratch.jobs, jobs, stream)
                    module.launch(
                        kernels[layer.index].fill, stream, c_uint64(self.scratch.jobs), c_int32(len(jobs))
                    )
                    call(cu.cuStreamSynchronize, stream)
        return layers

    def _homes_table(self, layer: MoeLayer, held: LayerSlots, weights: Weights) -> NDArray[np.uint64]:
        """[experts, 4], as `Expert` in templates/call.cuh: three matrices on the host, and a slot."""
        table = np.zeros((self._model.experts, 4), np.uint64)
        table[list(held.residents), 3] = (
            self.address + held.offset + np.arange(len(held.residents)) * layer.slot_bytes
        )
        if absent := sorted(set(range(self._model.experts)) - set(held.residents)):
            table[absent, :3] = Staging(self._context, len(absent) * layer.slot_bytes).put(
                weights, layer, absent
            )
        return table
