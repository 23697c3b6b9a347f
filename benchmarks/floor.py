"""The floor: two dependent kernels a layer that only read the bytes of one token's experts."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from ctypes import c_int32, c_uint64
from pathlib import Path

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from strata_compile.codegen.cache import compile_cached
from strata_compile.formats.launch import Kernel, LaunchTable
from strata_compile.formats.model import Model
from strata_compile.formats.slot import slot_matrices
from strata_compile.runtime.cuda.cards import visible_cards
from strata_compile.runtime.cuda.context import Context
from strata_compile.runtime.cuda.lane import Lane

_NAME, _THREADS, _BLOCK_CHUNKS = "read_experts", 256, 2048


class FloorGraph:
    """The floor's counterpart of `DecodeGraph`, over an arena of the same size. `stack` frees it."""

    def __init__(self, stack: ExitStack, model: Model, launches: LaunchTable, layers: Sequence[int]) -> None:
        context = stack.enter_context(closing(Context(visible_cards()[0])))
        cubin = compile_cached(Path(__file__).with_suffix(".cu").read_text(), launches.arch).cubin
        self._lane = lane = Lane.open(context, cubin, [Kernel(_NAME, 1, _THREADS)])
        self._ids, sink = context.allocate(len(layers) * model.top_k * 4), context.allocate(4)
        arenas = {}
        for layer in model.layers:
            arenas[layer.index] = layer, context.allocate(model.experts * layer.slot_bytes)
            lane.do(
                cu.cuMemsetD32Async, arenas[layer.index][1], 0x9E3779B9, model.experts * layer.slot_bytes // 4
            )

        def launch() -> None:
            for position, index in enumerate(layers):
                layer, arena = arenas[index]
                down = slot_matrices(model, layer)[2]
                ids = c_uint64(self._ids + position * model.top_k * 4)
                for second, (offset, size) in enumerate([(0, down.offset), (down.offset, down.size_bytes)]):
                    where = c_uint64(arena + offset), c_uint64(layer.slot_bytes // 16), c_int32(size // 16)
                    lane.launch(
                        Kernel(_NAME, -(-size // 16 // _BLOCK_CHUNKS), _THREADS),
                        *(*where, ids, c_int32(second), c_uint64(sink)),
                        grid_yz=(model.top_k, 1),
                        early=launches.dependent_launch,
                    )

        self._graph = lane.capture(launch)

    def run(self, ids: NDArray[np.int32]) -> float:
        self._lane.upload(self._ids, ids)
        self._lane.wait()
        start = time.perf_counter()
        self._lane.do(cu.cuGraphLaunch, self._graph)
        self._lane.wait()
        return (time.perf_counter() - start) * 1e6 / len(ids)
