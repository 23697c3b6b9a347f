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
from strata_compile.runtime.cuda.driver import Context, call
from strata_compile.runtime.cuda.memory import upload
from strata_compile.runtime.cuda.module import Module

_NAME, _THREADS, _BLOCK_CHUNKS = "read_experts", 256, 2048


class FloorGraph:
    """The floor's counterpart of `DecodeGraph`, over an arena of the same size. `stack` frees it."""

    def __init__(self, stack: ExitStack, model: Model, launches: LaunchTable, layers: Sequence[int]) -> None:
        context = stack.enter_context(stack.enter_context(closing(Context(0))))
        cubin = compile_cached(Path(__file__).with_suffix(".cu").read_text(), launches.arch).cubin
        module = Module(context, cubin, [Kernel(_NAME, 1, _THREADS)])
        self._stream = context.stream()
        self._ids, sink = context.allocate(len(layers) * model.top_k * 4), context.allocate(4)
        arenas = {}
        for layer in model.layers:
            arenas[layer.index] = layer, context.allocate(model.experts * layer.slot_bytes)
            call(cu.cuMemsetD32, arenas[layer.index][1], 0x9E3779B9, model.experts * layer.slot_bytes // 4)

        def launch() -> None:
            for position, index in enumerate(layers):
                layer, arena = arenas[index]
                down = slot_matrices(model, layer)[2]
                ids = c_uint64(self._ids + position * model.top_k * 4)
                for second, (offset, size) in enumerate([(0, down.offset), (down.offset, down.size_bytes)]):
                    where = c_uint64(arena + offset), c_uint64(layer.slot_bytes // 16), c_int32(size // 16)
                    module.launch(
                        Kernel(_NAME, -(-size // 16 // _BLOCK_CHUNKS), _THREADS),
                        self._stream,
                        *(*where, ids, c_int32(second), c_uint64(sink)),
                        grid_yz=(model.top_k, 1),
                        early=launches.dependent_launch,
                    )

        self._graph = context.graph(self._stream, launch)

    def run(self, ids: NDArray[np.int32]) -> float:
        upload(self._ids, ids, self._stream)
        call(cu.cuCtxSynchronize)
        start = time.perf_counter()
        call(cu.cuGraphLaunch, self._graph, self._stream)
        call(cu.cuStreamSynchronize, self._stream)
        return (time.perf_counter() - start) * 1e6 / len(ids)
