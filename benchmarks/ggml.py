"""The peer: llama.cpp's routed-expert layer, made of the same ggml operations, on CUDA or on the CPU."""

import ctypes
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata_compile.formats.models.weights import Weights
from strata_compile.formats.quant import TYPES_BY_NAME
from strata_compile.formats.slot import Matrix, slot_matrices

_F32, _I32 = TYPES_BY_NAME["F32"].id, TYPES_BY_NAME["I32"].id
_CPU_DEVICE, _GPU_DEVICE, _WEIGHTS_USAGE, _GRAPH_NODES = 0, 1, 1, 16384
_DEBUG_LEVEL = 1


class _ContextOptions(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class _PoolOptions(ctypes.Structure):
    _fields_ = (
        ("cores", c_bool * 512),
        ("threads", c_int),
        ("priority", c_int),
        ("poll", c_int),
        ("strict", c_bool),
        ("paused", c_bool),
    )


_P = c_void_p
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "init": (_P, _ContextOptions),
    "free": (None, _P),
    "log_set": (None, _P, _P),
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
    "backend_cpu_init": (_P,),
    "backend_cpu_set_n_threads": (None, _P, c_int),
    "backend_cpu_set_threadpool": (None, _P, _P),
    "threadpool_params_default": (_PoolOptions, c_int),
    "threadpool_new": (_P, _P),
    "threadpool_free": (None, _P),
    "backend_cpu_reg": (_P,),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_get_device": (_P, _P),
    "backend_supports_op": (c_bool, _P, _P),
    "backend_alloc_ctx_tensors": (_P, _P, _P),
    "backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "backend_buffer_set_usage": (None, _P, c_int),
    "backend_buffer_free": (None, _P),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
}


@ctypes.CFUNCTYPE(None, c_int, c_char_p, _P)
def _log(level: int, text: bytes, _context: int) -> None:
    """Without the line that ggml prints for each tensor it repacks."""
    if level != _DEBUG_LEVEL:
        sys.stderr.write(text.decode(errors="replace"))


class _Library:
    """ggml's functions, without their prefix."""

    def __init__(self, file: Path) -> None:
        self._library = ctypes.CDLL(str(file))

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._library, f"ggml_{name}")
        function.restype, *function.argtypes = _SIGNATURES[name]
        setattr(self, name, function)
        return function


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
        cpu_threads: int | None = None,
    ) -> None:
        """Given `cpu_threads`, it runs on the CPU, and needs nothing of CUDA."""
        self._ggml = _Library(folder / "lib" / ("libggml-cpu.so" if cpu_threads else "libggml.so"))
        self._stack, self._model = stack, weights.model
        ggml, model = self._ggml, weights.model
        self.repacked: set[str] = set()  # the types that ggml holds in a layout of its own
        if cpu_threads:
            self._backend = self._start_cpu(cpu_threads)
            stacks = self._load_for_cpu(weights)
        else:
            self._backend = self._own(ggml.backend_init_by_type(_GPU_DEVICE, None), ggml.backend_free)
            stacks = self._load(weights)

        inputs = self._context()
        x_tensor = ggml.new_tensor_3d(inputs, _F32, model.hidden, 1, 1)
        routing_tensor = ggml.new_tensor_3d(inputs, _F32, 1, model.top_k, 1)
        self._ids = [ggml.new_tensor_3d(inputs, _I32, model.top_k, 1, 1) for _ in layers]
        self._allocate(inputs)
        self._set(x_tensor, x)
        self._set(routing_tensor, routing)

        self._operations = self._context(64 << 20)
        self._graph = ggml.new_graph_custom(self._operations, _GRAPH_NODES, False)
        self._results = [
            self._add_layer(stacks[layer], x_tensor, ids, routing_tensor)
            for layer, ids in zip(layers, self._ids, strict=True)
        ]

        # Only through the scheduler, as in llama.cpp, does ggml optimise a graph and replay it unchecked.
        backends = [self._backend]
        if not cpu_threads:
            backends.append(self._own(ggml.backend_init_by_type(_CPU_DEVICE, None), ggml.backend_free))
        scheduler = ggml.backend_sched_new(
            (_P * 2)(*backends), None, len(backends), _GRAPH_NODES, False, True
        )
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
            layer.index: [self._new_stack(context, matrix) for matrix in slot_matrices(model, layer)]
            for layer in model.layers
        }
        self._ggml.backend_buffer_set_usage(self._allocate(context), _WEIGHTS_USAGE)
        for layer, tensors in stacks.items():
            for expert in range(model.experts):
                for tensor, raw in zip(tensors, weights.matrices(layer, expert), strict=True):
                    self._set(tensor, raw, expert * len(raw))
        return stacks

    def _start_cpu(self, threads: int) -> int:
        """With a thread pool that lasts, as in llama.cpp."""
        ggml = self._ggml
        ggml.log_set(_log, None)
        self._stack.callback(ggml.log_set, None, None)
        options = ggml.threadpool_params_default(threads)
        pool = self._own(ggml.threadpool_new(ctypes.byref(options)), ggml.threadpool_free)
        backend = self._own(ggml.backend_cpu_init(), ggml.backend_free)
        ggml.backend_cpu_set_n_threads(backend, threads)
        ggml.backend_cpu_set_threadpool(backend, pool)
        return backend

    def _load_for_cpu(self, weights: Weights) -> dict[int, list[int]]:
        """A tensor is set whole, since that is when ggml repacks it."""
        stacks: dict[int, list[int]] = {layer.index: [] for layer in self._model.layers}
        for layer in self._model.layers:
            experts = [weights.matrices(layer.index, expert) for expert in range(self._model.experts)]
            for matrix, raw in zip(
                slot_matrices(self._model, layer), zip(*experts, strict=True), strict=True
            ):
                tensor = self._repacked_stack(matrix) or self._plain_stack(matrix)
                self._set(tensor, np.concatenate(raw))
                stacks[layer.index].append(tensor)
        return stacks

    def _repacked_stack(self, matrix: Matrix) -> int | None:
        """In the first of the CPU's extra buffer types that can multiply it, which is llama.cpp's choice."""
        ggml = self._ggml
        address = ggml.backend_reg_get_proc_address(
            ggml.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
        )
        kinds = ctypes.CFUNCTYPE(ctypes.POINTER(_P), _P)(address)(ggml.backend_get_device(self._backend))
        for kind in takewhile(bool, kinds):
            context, trial = self._context(), self._context()
            tensor = self._new_stack(context, matrix)
            buffer = self._own(
                ggml.backend_alloc_ctx_tensors_from_buft(context, kind), ggml.backend_buffer_free
            )
            x = ggml.new_tensor_3d(trial, _F32, matrix.columns, 1, 1)
            ids = ggml.new_tensor_3d(trial, _I32, self._model.top_k, 1, 1)
            if ggml.backend_supports_op(self._backend, ggml.mul_mat_id(trial, tensor, x, ids)):
                ggml.backend_buffer_set_usage(buffer, _WEIGHTS_USAGE)
                self.repacked.add(matrix.coding.name)
                return tensor
        return None

    def _plain_stack(self, matrix: Matrix) -> int:
        context = self._context()
        tensor = self._new_stack(context, matrix)
        self._ggml.backend_buffer_set_usage(self._allocate(context), _WEIGHTS_USAGE)
        return tensor

    def _new_stack(self, context: int, matrix: Matrix) -> int:
        kind = TYPES_BY_NAME[matrix.coding.name].id
        return self._ggml.new_tensor_3d(context, kind, matrix.columns, matrix.rows, self._model.experts)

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

    def _context(self, size_bytes: int = 1 << 20) -> int:
        return self._own(self._ggml.init(_ContextOptions(size_bytes, None, True)), self._ggml.free)

    def _allocate(self, context: int) -> int:
        return self._own(
            self._ggml.backend_alloc_ctx_tensors(context, self._backend), self._ggml.backend_buffer_free
        )

    def _own(self, handle: int | None, free: Any) -> int:
        if not handle:
            raise RuntimeError("ggml found no GPU, or too little memory")
        self._stack.callback(free, handle)
        return handle

    def _set(self, tensor: int, array: NDArray[Any], offset: int = 0) -> None:
        packed = np.ascontiguousarray(array)
        self._ggml.backend_tensor_set(tensor, packed.ctypes.data, offset, packed.nbytes)
