"""Runs a one-card artifact: which kernels a call launches, and in what order."""

import mmap
from collections.abc import Callable, Sequence
from ctypes import c_int32, c_uint64

import numpy as np
from cuda.bindings import driver as cu

from strata_compile.formats.artifact import Artifact
from strata_compile.formats.errors import InputError
from strata_compile.formats.manifest import Place
from strata_compile.formats.models.weights import Weights
from strata_compile.runtime.backend import Call, Memory
from strata_compile.runtime.cuda import driver
from strata_compile.runtime.cuda.arena import Arena
from strata_compile.runtime.cuda.arguments import NO_SLOT, CallArguments, Slots, Tensor
from strata_compile.runtime.cuda.cards import match_card, visible_cards
from strata_compile.runtime.cuda.memory import CardMemory, download, upload
from strata_compile.runtime.cuda.module import Module, require_driver_for
from strata_compile.runtime.view import View


class CudaBackend:
    name = "cuda"

    def __init__(self, artifact: Artifact, weights: Weights) -> None:
        manifest = artifact.manifest
        if len(manifest.cards) > 1:
            raise InputError(
                f"The artifact is planned for {len(manifest.cards)} cards, and the cuda back end runs one.\n"
                "Build it for one card with --gpu, or use the cpu back end."
            )
        card = match_card(manifest.machine.gpus[manifest.cards[0].gpu], visible_cards())
        target = next(target for target in artifact.targets if target.launches.arch == card.arch)
        require_driver_for(target.launches.compiler, driver.call(cu.cuDriverGetVersion))

        self.device: int | None = card.ordinal
        self._model, self._launches = manifest.model, target.launches
        self._chunk_tokens = manifest.settings.chunk_tokens
        self._context = driver.Context(card.ordinal)
        try:
            with self._context as context:
                self.stream = context.stream()
                self._module = Module(context, target.cubin, target.launches.kernels)
                status_page = mmap.mmap(-1, mmap.PAGESIZE, access=mmap.ACCESS_COPY)
                self._status = np.frombuffer(status_page, np.int32, 1)
                self._status_address = context.pin(status_page)
                self._arena = Arena(context, manifest)
                self._layers = self._arena.fill(self._module, target.launches, weights, self.stream)
        except BaseException:
            self._context.close()
            raise

    def run(self, call: Call, stream: int) -> None:
        with self._context:
            for chunk in call.chunks(self._chunk_tokens):
                if chunk.x.device is None:
                    self._run_from_host(chunk, stream)
                else:
                    self._launch(chunk, stream)

    def capture(self, calls: Sequence[Call]) -> Callable[[int], None]:
        def launch() -> None:
            for call in calls:
                self.run(call, self.stream)

        with self._context:
            graph = self._context.graph(self.stream, launch)

        def replay(stream: int, _kept_alive: object = calls) -> None:
            with self._context:
                driver.call(cu.cuGraphLaunch, graph, stream)

        return replay

    def wait(self, stream: int | None) -> None:
        with self._context:
            if stream is None:
                driver.call(cu.cuCtxSynchronize)
            else:
                driver.call(cu.cuStreamSynchronize, stream)

    def take_refusal(self) -> int | None:
        if not (word := int(self._status[0])):
            return None
        self._status[0] = 0
        return word - 1

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Memory:
        return CardMemory.allocate(self._context.ordinal, shape, dtype)

    def slot(self, place: Place) -> Memory:
        assert place.offset is not None
        return CardMemory(
            self._context, self._view(self._arena.address + place.offset, (place.layer.blob_bytes,), "uint8")
        )

    def close(self) -> None:
        self._context.close()

    def _view(self, address: int, shape: tuple[int, ...], dtype: str) -> View:
        return View.packed(address, shape, dtype, self.device, None)

    def _run_from_host(self, call: Call, stream: int) -> None:
        scratch = self._arena.scratch
        places = {scratch.x: call.x, scratch.ids: call.ids, scratch.weights: call.weights, scratch.y: call.y}
        on_card = Call(call.layer, *(self._view(at, view.shape, view.dtype) for at, view in places.items()))
        for address in (scratch.x, scratch.ids, scratch.weights):
            upload(address, np.asarray(places[address]), stream)
        self._launch(on_card, stream)
        np.asarray(call.y)[...] = download(on_card.y, stream)

    def _launch(self, call: Call, stream: int) -> None:
        """A resident layer is gate_up and down. Any other puts route and fill first, and goes in rounds if
        the call could miss more experts than there are spare slots."""
        layer, arena, launch = self._layers[call.layer.index], self._arena, self._module.launch
        arguments = self._arguments(call)
        rounds = -(-min(layer.absent, call.tokens * self._model.top_k) // arena.spares) if layer.absent else 1
        down = layer.kernels.down if rounds == 1 else layer.kernels.down_rows
        early = self._launches.dependent_launch
        for round_ in range(rounds):
            arguments.round = round_
            if layer.absent:
                launch(self._launches.route, stream, arguments)
                launch(layer.kernels.fill, stream, c_uint64(arena.scratch.jobs), c_int32(arena.spares))
            launch(
                layer.kernels.gate_up,
                stream,
                arguments,
                grid_yz=(self._model.top_k, call.tokens),
                early=early,
            )
            launch(down, stream, arguments, grid_yz=(1, call.tokens), early=early)
        if rounds > 1:
            launch(self._launches.combine, stream, arguments, grid_yz=(1, call.tokens))

    def _arguments(self, call: Call) -> CallArguments:
        layer, arena = self._layers[call.layer.index], self._arena
        if layer.absent:
            slots = Slots(
                Tensor.of(self._view(arena.scratch.addresses, call.ids.shape, "int64")), 0, 1, NO_SLOT
            )
        else:
            slots = Slots(Tensor.of(call.ids), layer.first_slot, call.layer.slot_bytes, self._model.experts)
        return CallArguments(
            *map(Tensor.of, (call.x, call.ids, call.weights, call.y)),
            slots,
            inner=arena.scratch.inner,
            rows=arena.scratch.rows,
            status=self._status_address,
            homes=layer.homes,
            jobs=arena.scratch.jobs,
            first_spare=arena.first_spare,
            spare_bytes=arena.spare_bytes,
            spares=arena.spares,
            tokens=call.tokens,
            layer=call.layer.index,
        )
