"""Runs any artifact on the CPU, from the model's file. Slots and owners are followed, but hold no copies."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.eviction import Caches
from strata_compile.formats.manifest import Manifest
from strata_compile.formats.model import MoeLayer
from strata_compile.formats.models.weights import Weights
from strata_compile.runtime.backend import Call, Memory, Slot, Stage, Transfer, bad_id_error, stage_cards
from strata_compile.runtime.cpu.memory import HostMemory
from strata_compile.runtime.cpu.pool import CpuPool
from strata_compile.runtime.interrupts import allow_interrupt
from strata_compile.runtime.usage import Counts
from strata_compile.runtime.view import to_float32, to_stored


class CpuBackend:
    name = "cpu"

    def __init__(self, manifest: Manifest, weights: Weights) -> None:
        self.manifest, self._model = manifest, manifest.model
        self.stages = tuple(Stage(None, 0) for _ in stage_cards(manifest))
        self._refused: int | None = None
        self._places: dict[int, list[tuple[int, int]]] = {layer.index: [] for layer in self._model.layers}
        for card in manifest.cards:
            for held in card.layers:
                self._places[held.layer].append((card.gpu, held.layer))
        self._caches = {layer: Caches.of(manifest, places) for layer, places in self._places.items()}
        self._counts = {layer: np.zeros((4, *c.prior.shape), np.int64) for layer, c in self._caches.items()}
        self._pool = CpuPool(weights)

    def run(self, call: Call, stream: int | None = None) -> None:
        for chunk in call.chunks(self.manifest.settings.chunk_tokens):
            allow_interrupt()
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

    def raise_faults(self) -> None:
        refused, self._refused = self._refused, None
        if refused is not None:
            raise bad_id_error(self._model, refused)

    def allocate(self, stage: int, shape: tuple[int, ...], dtype: str) -> Memory:
        return HostMemory.allocate(shape, dtype)

    def slots(self, layer: MoeLayer) -> list[Slot]:
        return []

    def counts(self) -> dict[tuple[int, int], Counts]:
        return {
            place: Counts(*self._counts[layer][:, cache].copy())
            for layer, places in self._places.items()
            for cache, place in enumerate(places)
        }

    def release(self, layer: int) -> None:
        """For callers that go through a model larger than memory, a layer at a time."""
        self._pool.release(layer)

    def close(self) -> None:
        self._pool.close()

    def _run_chunk(self, call: Call) -> None:
        x, weights = (to_float32(np.asarray(view), view.dtype) for view in (call.x, call.weights))
        ids = np.asarray(call.ids)
        valid = (ids >= 0) & (ids < self._model.experts)
        rows = self._pool.compute(call.layer.index, x, np.where(valid, ids, -1).astype(np.int32))
        if not valid.all():
            self._refused, rows[~valid] = call.layer.index, np.nan
        y = np.zeros(x.shape, np.float32)
        with np.errstate(all="ignore"):
            for k in range(self._model.top_k):
                y += weights[:, k, None] * rows[:, k]
        self._follow(call, np.bincount(ids[valid], minlength=self._model.experts))
        np.asarray(call.y)[...] = to_stored(y, call.y.dtype)

    def _follow(self, call: Call, pairs: NDArray[np.int64]) -> None:
        """Counts what the cards would have done."""
        caches = self._caches[call.layer.index]
        outcome = (caches.stream if call.is_prompt else caches.step)(pairs > 0)
        missed = outcome.fetched | outcome.on_cpu
        shares = np.stack([caches.at_home, missed, outcome.on_cpu])
        self._counts[call.layer.index] += np.concatenate([pairs * shares, outcome.fetched[None]])
