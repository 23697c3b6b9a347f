"""The peer: llama.cpp's routed-expert layer, made of the same ggml operations, on its CUDA back end."""

import ctypes
import time
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.models.weights import Weights
from strata_compile.formats.quant import TYPES_BY_NAME
from strata_compile.formats.slot import slot_matrices

_F32, _I32 = TYPES_BY_NAME["F32"].id, TYPES_BY_NAME["I32"].id
_CPU_DEVICE, _GPU_DEVICE, _WEIGHTS_USAGE, _GRAPH_NODES = 0, 1, 1, 16384


class _ContextOptions(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


_P = c_void_p
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "init": (_P, _ContextOptions),
    "free": (None, _P),
    "new_tensor_3d": (_P, _P, c_int, c_int64, c_int64, c_int64),
    "mul_mat_id": (_P, _P, _P, _P, _P),
    "swiglu_split": (_P, _P, _P, _P),
    "mul": (_P, _P, _P, _P),
    "add": (_P, _P, _P, _P),
    "view_2d": (_P, _P, _P, c_int64, c_int64, c_size_t, c_size_t),
    "set_output": (None, _P),
    "new_graph_custom": (_P, _P, c_size_t, c_bool),
    "build_forward_expand": (None, _P, _P),
    "backend_sched_new": (_P, _P, _P, c_int, c_size_t, c_bool, c_bool),
    "backend_sched_alloc_graph": (c_bool, _P, _P),
    "backend_sched_get_n_splits": (c_int, _P),
    "backend_sched_graph_compute": (c_int, _P, _P),
    "backend_sched_free": (None, _P),
    "backend_init_by_type": (_P, c_int, _P),
    "backend_free": (None, _P),
    "backend_alloc_ctx_tensors": (_P, _P, _P),
    "backend_buffer_set_usage": (None, _P, c_int),
    "backend_buffer_free": (None, _P),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
}


class _Library:
    """ggml's functions, without their prefix."""

    def __init__(self, folder: Path) -> None:
        library = ctypes.CDLL(str(folder / "lib" / "libggml.so"))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = library[f"ggml_{name}"]
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)


class PeerGraph:
    """The peer's counterpart of `DecodeGraph`, on the same weights. `stack` frees it."""

    def __init__(
        self,
        stack: ExitStack,
        folder: Path,
        weights: Weights,
        layers: Sequence[int],
        x: NDArray[np.float32],
        routing: NDArray[np.float32],
    ) -> None:
        self._ggml: Any = _Library(folder)
        self._stack, self._model = stack, weights.model
        ggml, model = self._ggml, weights.model
        self._backend = self._own(ggml.backend_init_by_type(_GPU_DEVICE, None), ggml.backend_free)
        stacks = self._load(weights)

        inputs = self._context()
        x_tensor = ggml.new_tensor_3d(inputs, _F32, model.hidden, 1, 1)
        routing_tensor = ggml.new_tensor_3d(inputs, _F32, 1, model.top_k, 1)
        self._ids = [ggml.new_tensor_3d(inputs, _I32, model.top_k, 1, 1) for _ in layers]
        self._allocate(inputs)
        self._set(x_tensor, x)
        self._set(routing_tensor, routing)

        self._operations = self._context()
        self._graph = ggml.new_graph_custom(self._operations, _GRAPH_NODES, False)
        self._results = [
            self._add_layer(stacks[layer], x_tensor, ids, routing_tensor)
            for layer, ids in zip(layers, self._ids, strict=True)
        ]

        # Only through the scheduler, as in llama.cpp, does ggml optimise a graph and replay it unchecked.
        host = self._own(ggml.backend_init_by_type(_CPU_DEVICE, None), ggml.backend_free)
        scheduler = ggml.backend_sched_new((_P * 2)(self._backend, host), None, 2, _GRAPH_NODES, False, True)
        self._scheduler = self._own(scheduler, ggml.backend_sched_free)
        if not ggml.backend_sched_alloc_graph(scheduler, self._graph):
            raise RuntimeError("ggml could not allocate its graph")
        if ggml.backend_sched_get_n_splits(scheduler) != 1:
            raise RuntimeError("ggml divided its graph between devices")

    def run(self, ids: NDArray[np.int32]) -> float:
        for tensor, row in zip(self._ids, ids, strict=True):
            self._set(tensor, row)
        start = time.perf_counter()
        status = self._ggml.backend_sched_graph_compute(self._scheduler, self._graph)
        elapsed = time.perf_counter() - start
        if status:
            raise RuntimeError(f"ggml's graph failed with status {status}")
        return elapsed * 1e6 / len(ids)

    def results(self) -> NDArray[np.float32]:
        rows = np.empty((len(self._results), self._model.hidden), np.float32)
        for tensor, row in zip(self._results, rows, strict=True):
            self._ggml.backend_tensor_get(tensor, row.ctypes.data, 0, row.nbytes)
        return rows

    def _load(self, weights: Weights) -> dict[int, list[int]]:
        """Each layer's gate, up and down tensors."""
        context, model = self._context(), self._model
        stacks = {
            layer.index: [
                self._ggml.new_tensor_3d(
                    context, TYPES_BY_NAME[matrix.coding.name].id, matrix.columns, matrix.rows, model.experts
                )
                for matrix in slot_matrices(model, layer)
            ]
            for layer in model.layers
        }
        self._ggml.backend_buffer_set_usage(self._allocate(context), _WEIGHTS_USAGE)
        for layer, tensors in stacks.items():
            for expert in range(model.experts):
                for tensor, raw in zip(tensors, weights.matrices(layer, expert), strict=True):
                    self._set(tensor, raw, expert * len(raw))
        return stacks

    def _add_layer(self, matrices: list[int], x: int, ids: int, routing: int) -> int:
        """The operations come in llama.cpp's order, which is what lets ggml fuse them."""
        ggml, context, (gate, up, down) = self._ggml, self._operations, matrices

        def keep(tensor: int) -> int:
            ggml.build_forward_expand(self._graph, tensor)
            return tensor

        lifted, gated = (ggml.mul_mat_id(context, matrix, x, ids) for matrix in (up, gate))
        rows = ggml.mul_mat_id(context, down, ggml.swiglu_split(context, gated, lifted), ids)
        weighted = keep(ggml.mul(context, rows, routing))
        hidden, top_k = self._model.hidden, self._model.top_k
        total, *others = (
            keep(ggml.view_2d(context, weighted, hidden, 1, 4 * hidden * top_k, 4 * hidden * k))
            for k in range(top_k)
        )
        for other in others:
            total = keep(ggml.add(context, total, other))
        ggml.set_output(total)
        return total

    def _context(self) -> int:
        return self._own(self._ggml.init(_ContextOptions(64 << 20, None, True)), self._ggml.free)

    def _allocate(self, context: int) -> int:
        return self._own(
            self._ggml.backend_alloc_ctx_tensors(context, self._backend), self._ggml.backend_buffer_free
        )

    def _own(self, handle: int | None, free: Any) -> int:
        if not handle:
            raise RuntimeError("ggml found no GPU, or too little memory on it")
        self._stack.callback(free, handle)
        return handle

    def _set(self, tensor: int, array: NDArray[Any], offset: int = 0) -> None:
        packed = np.ascontiguousarray(array)
        self._ggml.backend_tensor_set(tensor, packed.ctypes.data, offset, packed.nbytes)
