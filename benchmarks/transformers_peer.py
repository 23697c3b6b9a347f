"""The peer for BF16: transformers' experts module, in each implementation that needs no download."""

import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from strata_compile.formats.model import MoeLayer
from strata_compile.formats.models.weights import Weights

_DEVICE = "cuda"
_MOST_COPIED_BYTES = 4 << 30  # batched_mm copies an expert for each token that uses it


class Transformers:
    """A model's BF16 experts on the card. `stack` frees them."""

    def __init__(self, stack: ExitStack, weights: Weights) -> None:
        self._model = model = weights.model
        self._config = Qwen3MoeConfig(
            hidden_size=model.hidden,
            moe_intermediate_size=model.layers[0].ffn,
            num_experts=model.experts,
            num_experts_per_tok=model.top_k,
            hidden_act="silu",
        )
        self._modules: dict[int, Qwen3MoeExperts] = {}
        stack.callback(torch.cuda.empty_cache)
        stack.callback(self._modules.clear)
        for layer in model.layers:
            self._modules[layer.index] = self._load(weights, layer)

    def sides(
        self, stack: ExitStack, layers: Sequence[int], x: NDArray[np.float32], routing: NDArray[np.float32]
    ) -> dict[str, "_Calls"]:
        inputs, shares = (torch.from_numpy(each).to(_DEVICE, torch.bfloat16) for each in (x, routing))

        def calls_of(implementation: str) -> _Calls:
            @torch.no_grad()
            def work(ids: torch.Tensor) -> list[torch.Tensor]:
                self._config._experts_implementation = implementation
                return [self._modules[n](inputs, its, shares) for n, its in zip(layers, ids, strict=True)]

            return _Calls(work, (len(layers), *routing.shape))

        names = ["eager", "grouped_mm"]
        if routing.size * self._model.layers[0].blob_bytes <= _MOST_COPIED_BYTES:
            names.append("batched_mm")
        sides = {name: calls_of(name) for name in names}
        return {name + (" in a graph" if calls.graph else ""): calls for name, calls in sides.items()}

    def _load(self, weights: Weights, layer: MoeLayer) -> Qwen3MoeExperts:
        with torch.device("meta"):
            module = Qwen3MoeExperts(self._config)
        gate_up, down = (
            torch.empty(each.shape, dtype=torch.bfloat16, device=_DEVICE)
            for each in (module.gate_up_proj, module.down_proj)
        )
        for expert in range(self._model.experts):
            targets = (*gate_up[expert].chunk(2), down[expert])
            for target, raw in zip(targets, weights.matrices(layer.index, expert), strict=True):
                target.view(-1).view(torch.uint8).copy_(torch.from_numpy(raw))
        module.gate_up_proj = torch.nn.Parameter(gate_up, requires_grad=False)
        module.down_proj = torch.nn.Parameter(down, requires_grad=False)
        return module.eval()


class _Calls:
    """The counterpart of `LayerGraph`. It is a CUDA graph unless the work waits for the card."""

    def __init__(self, work: Callable[[torch.Tensor], list[torch.Tensor]], shape: tuple[int, ...]) -> None:
        self._work = work
        self._ids = torch.arange(shape[-1], device=_DEVICE).expand(shape).contiguous()
        self._results: list[torch.Tensor] = []
        self.graph = None if self._waits() else self._capture()

    def run(self, ids: NDArray[np.int32]) -> float:
        self._ids.copy_(torch.from_numpy(ids.astype(np.int64)).view(self._ids.shape))
        torch.cuda.synchronize()
        start = time.perf_counter()
        if self.graph:
            self.graph.replay()
        else:
            self._results = self._work(self._ids)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / len(self._ids)

    def results(self) -> NDArray[np.float32]:
        return torch.cat(self._results).float().cpu().numpy()

    def _waits(self) -> bool:
        """Found out beforehand, since a capture that fails spoils torch's state. This warms up too."""
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            self._work(self._ids)
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return True
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return False

    def _capture(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # Relaxed, since the collector may free one of the runtime's buffers meanwhile.
        with torch.cuda.graph(graph, capture_error_mode="relaxed"):
            self._results = self._work(self._ids)
        return graph
