"""Runs any artifact on the CPU, from the model's file. Slots and owners are followed, but hold no copies."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import product
from operator import itemgetter
from typing import Any, Never

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.artifact import Artifact
from strata_compile.formats.errors import StrataError
from strata_compile.formats.graph.operators import ModelGraph, WeightSource
from strata_compile.formats.kernels.scratch import WINDOW_TOKENS
from strata_compile.formats.manifest import Manifest
from strata_compile.formats.model import MoeLayer
from strata_compile.formats.models.weights import Weights
from strata_compile.formats.plans.eviction import Caches
from strata_compile.runtime.backend import Call, Memory, Slot, Stage, Transfer, bad_id_error, stage_cards
from strata_compile.runtime.cpu.experts.pool import CpuPool
from strata_compile.runtime.cpu.experts.read_ahead import beyond_ram
from strata_compile.runtime.cpu.memory import HostBuffer
from strata_compile.runtime.host.interrupts import allow_interrupt
from strata_compile.runtime.model.steps import HostExecutor
from strata_compile.runtime.model.store import Bounds
from strata_compile.runtime.tensors.view import to_float32, to_stored
from strata_compile.runtime.usage import UsageCounts


class CpuBackend:
    name = "cpu"

    def __init__(self, manifest: Manifest, weights: Weights) -> None:
        self.manifest, self._model = manifest, manifest.model
        self.stages = tuple(Stage(None, 0) for _ in stage_cards(manifest))
        self._refused: int | None = None
        held = [(card.gpu, slots.layer) for card in manifest.cards for slots in card.layers]
        self._places = sorted(held, key=lambda place: place[1])
        self._caches = Caches.of(manifest, self._places)
        self._counts = np.zeros((4, *self._caches.prior.shape), np.int64)
        self._rank = {layer.index: rank for rank, layer in enumerate(self._model.layers)}
        self._ranks = np.array([self._rank[layer] for _, layer in self._places])  # by cache
        self._at_close: list[Callable[[], None]] = []
        keys = list(product(self._rank, range(self._model.experts)))
        self.pool = CpuPool(weights, on_disk=beyond_ram(weights, keys))

    def run(self, call: Call, stream: int | None = None) -> None:
        for chunk in call.chunks(self.manifest.settings.chunk_tokens):
            allow_interrupt()
            self._run_chunk(chunk)

    def take_back(self, rows: int, end_layer: int) -> None:
        self._caches.taken_back[: bisect_left(self._places, end_layer, key=itemgetter(1))] |= rows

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
        return HostBuffer.allocate(shape, dtype)

    def slots(self, layer: MoeLayer) -> list[Slot]:
        return []

    def counts(self) -> dict[tuple[int, int], UsageCounts]:
        return {
            place: UsageCounts(*self._counts[:, cache].copy()) for cache, place in enumerate(self._places)
        }

    def ceded_slots(self) -> dict[int, int]:
        return {}

    def packed_launcher(self, stage: int, stream: int, type_name: str) -> Never:
        raise StrataError("Only the cuda back end multiplies packed matrices.")

    def time_host_links(self) -> dict[int, Any]:
        return {}

    def time_links(self) -> dict[tuple[int, int], Any]:
        return {}

    def follow(self, ids: NDArray[np.int32], first: int, *, is_prompt: bool) -> None:
        """Counts what the cards would have done with [MoE layers from the `first` on, rows, top_k]."""
        which = slice(*np.searchsorted(self._ranks, [first, first + len(ids)]))
        self._follow(which, ids[self._ranks[which] - first], is_prompt=is_prompt)

    def release(self, layer: int) -> None:
        """For callers that go through a model larger than memory, a layer at a time."""
        self.pool.release(layer)

    def at_close(self, release: Callable[[], None]) -> None:
        """`release` is called once the pool's threads have ended."""
        self._at_close.append(release)

    def executor(
        self, artifact: Artifact, graph: ModelGraph, dense: WeightSource, bounds: Bounds, *, by_layer: bool
    ) -> HostExecutor:
        from strata_compile.runtime.cpu.executor import CpuExecutor  # late, as it needs this class

        return CpuExecutor(self, graph, dense, bounds, by_layer=by_layer)

    def close(self) -> None:
        self.pool.close()
        while self._at_close:
            self._at_close.pop()()

    def _run_chunk(self, call: Call) -> None:
        x, weights = (to_float32(np.asarray(view), view.dtype) for view in (call.x, call.weights))
        ids = np.asarray(call.ids)
        valid = (ids >= 0) & (ids < self._model.experts)
        known = np.where(valid, ids, -1).astype(np.int32)
        rows = self.pool.compute(call.layer.index, x, known)
        if not valid.all():
            self._refused, rows[~valid] = call.layer.index, np.nan
        y = np.zeros(x.shape, np.float32)
        with np.errstate(all="ignore"):
            for k in range(self._model.top_k):
                y += weights[:, k, None] * rows[:, k]
        rank = self._rank[call.layer.index]
        which = slice(*np.searchsorted(self._ranks, [rank, rank + 1]))
        self._follow(which, known[None], is_prompt=call.is_prompt)
        np.asarray(call.y)[...] = to_stored(y, call.y.dtype)

    def _follow(self, which: slice, ids: NDArray[np.int32], *, is_prompt: bool) -> None:
        """`ids` is [those caches or 1, rows, top_k], in which −1 is no expert."""
        caches, columns = self._caches.some(which), 1 + self._model.experts
        keys = 1 + ids + np.arange(len(ids))[:, None, None] * columns
        pairs = np.bincount(keys.ravel(), minlength=len(ids) * columns).reshape(-1, columns)[:, 1:]
        if is_prompt or ids.shape[1] > WINDOW_TOKENS:
            outcome = caches.stream(pairs > 0)
        else:
            routed = np.zeros((ids.shape[1], len(ids) * columns), bool)
            routed[np.arange(len(routed))[:, None], keys] = True
            outcome = caches.step(routed.reshape(len(routed), -1, columns)[..., 1:])
        missed = outcome.fetched | outcome.on_cpu
        shares = np.stack([caches.at_home, missed, outcome.on_cpu])
        self._counts[:, which] += np.concatenate([pairs * shares, outcome.fetched[None]])
