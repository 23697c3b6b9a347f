"""Runs any artifact in host memory: an arena stands for each card, with the same slots and owners."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from strata_compile.formats.errors import StrataError
from strata_compile.formats.manifest import Manifest, Place
from strata_compile.formats.model import MoeLayer
from strata_compile.formats.models.weights import Weights
from strata_compile.formats.slot import slot_matrices
from strata_compile.runtime.backend import Call, Memory, Stage, Transfer, stage_cards
from strata_compile.runtime.cpu import kernels
from strata_compile.runtime.cpu.kernels import Bytes, Floats
from strata_compile.runtime.cpu.memory import HostMemory
from strata_compile.runtime.view import to_float32, to_stored


class CpuBackend:
    name = "cpu"

    def __init__(self, manifest: Manifest, weights: Weights) -> None:
        self.manifest, self._model = manifest, manifest.model
        self.stages = tuple(Stage(None, 0) for _ in stage_cards(manifest))
        self._chunk_tokens = manifest.settings.chunk_tokens
        self._refused: int | None = None
        self._pool = ThreadPoolExecutor(os.cpu_count(), "strata-cpu")
        try:
            arenas = {card.gpu: np.empty(card.arena_bytes, np.uint8) for card in manifest.cards}
        except MemoryError as error:
            total = sum(card.arena_bytes for card in manifest.cards)
            raise StrataError(f"The cpu back end needs {total >> 20:,} MiB of RAM for the arenas.") from error

        self._slots: dict[tuple[int, int], Bytes] = {}
        self._on_host: dict[tuple[int, int], tuple[Bytes, ...]] = {}
        fills = []
        for place in manifest.places():
            key = place.layer.index, place.expert
            if place.gpu is None or place.offset is None:
                self._on_host[key] = weights.matrices(*key)
            else:
                self._slots[key] = arenas[place.gpu][place.offset : place.offset + place.layer.blob_bytes]
                fills.append((place.layer, weights.matrices(*key), self._slots[key]))
        list(self._pool.map(lambda job: self._fill(*job), fills))

    def run(self, call: Call, stream: int | None = None) -> None:
        for chunk in call.chunks(self._chunk_tokens):
            self._run_chunk(chunk)

    def hand_off(self, transfer: Transfer, streams: tuple[int | None, int | None] = (None, None)) -> None:
        np.asarray(transfer.target)[...] = np.asarray(transfer.source)

    def capture(self, steps: Sequence[Call | Transfer]) -> Callable[[int | None], None]:
        def replay(stream: int | None) -> None:
            for step in steps:
                self.run(step) if isinstance(step, Call) else self.hand_off(step)

        return replay

    def wait(self, stage: int | None = None, stream: int | None = None) -> None:
        """Every call has finished by the time it returns."""

    def take_refusal(self) -> int | None:
        refused, self._refused = self._refused, None
        return refused

    def allocate(self, stage: int, shape: tuple[int, ...], dtype: str) -> Memory:
        return HostMemory.allocate(shape, dtype)

    def slot(self, place: Place) -> Memory:
        return HostMemory(self._slots[place.layer.index, place.expert], "uint8")

    def close(self) -> None:
        self._pool.shutdown(wait=False)  # the garbage collector may call this on one of the pool's threads
        self._slots, self._on_host = {}, {}

    def _run_chunk(self, call: Call) -> None:
        x, weights = (to_float32(np.asarray(view), view.dtype) for view in (call.x, call.weights))
        ids = np.asarray(call.ids)
        valid = (ids >= 0) & (ids < self._model.experts)
        if not valid.all():
            self._refused = call.layer.index
        rows = np.full((*ids.shape, self._model.hidden), np.nan, np.float32)

        def serve(expert: int) -> None:
            pairs = np.nonzero(ids == expert)
            rows[pairs] = self._apply(call.layer, expert, np.ascontiguousarray(x[pairs[0]]))

        list(self._pool.map(serve, np.unique(ids[valid]).tolist()))
        y = np.zeros(x.shape, np.float32)
        with np.errstate(all="ignore"):
            for k in range(self._model.top_k):
                y += weights[:, k, None] * rows[:, k]
        np.asarray(call.y)[...] = to_stored(y, call.y.dtype)

    def _apply(self, layer: MoeLayer, expert: int, x: Floats) -> Floats:
        slot = self._slots.get((layer.index, expert))
        if slot is None:
            slot = np.empty(layer.blob_bytes, np.uint8)  # a spare
            self._fill(layer, self._on_host[layer.index, expert], slot)
        gate, up, down = slot_matrices(self._model, layer)
        gated = kernels.multiply(gate, slot, x)
        with np.errstate(all="ignore"):
            inner = gated / (1 + np.exp(-gated)) * kernels.multiply(up, slot, x)
        return kernels.multiply(down, slot, inner)

    def _fill(self, layer: MoeLayer, raw: Sequence[Bytes], slot: Bytes) -> None:
        for matrix, data in zip(slot_matrices(self._model, layer), raw, strict=True):
            kernels.fill(matrix, data, slot)
