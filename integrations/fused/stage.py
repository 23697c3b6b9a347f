"""One card's part of a step: its activations, and the kernels' arguments for each layer."""

from collections.abc import Sequence
from itertools import groupby

import torch

from strata_compile.integrations import ops
from strata_compile.integrations.fused.ring import RingLayer
from strata_compile.integrations.fused.weights import DenseWeights, Layer, Matrix
from strata_compile.runtime import Experts
from strata_compile.runtime.cuda import dense
from strata_compile.runtime.experts import session_of


class Stage:
    """Its methods launch kernels on torch's current stream, and allocate nothing."""

    def __init__(self, experts: Experts, weights: DenseWeights, layers: range) -> None:
        self._experts, self._weights, self._layers = experts, weights, layers
        self.device = weights.layers[layers.start].output.weights.device
        self._bfloat = weights.embedding.dtype == torch.bfloat16

        def floats(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.float32, device=self.device)

        self.carried = floats(2 * experts.hidden + 1)  # as `Carried` in templates/dense.cuh
        self._residual, self._from_experts = self.carried[:-1].view(2, 1, -1)
        self._qkv = floats(weights.heads + 2 * weights.kv_heads, weights.width)
        self._slices = floats(weights.heads, dense.HEAD_SLICES_FLOATS)
        self._attended = floats(weights.heads, weights.width)
        self._normed, self._router_logits = floats(1, experts.hidden), floats(experts.expert_count)
        self._ids, self._routing = floats(1, experts.top_k).int(), floats(1, experts.top_k)

    def embed(self, token_and_position: torch.Tensor) -> None:
        places = map(_at, (token_and_position, self._weights.embedding, self.carried))
        with session_of(self._experts).dense_kernels(self._layers.start, self._stream) as kernels:
            kernels.embed(dense.Embedding(*places, self._weights.embedding_scale, self._bfloat))

    def run_layers(self, rings: Sequence[RingLayer]) -> None:
        """`rings` are those of all the model's layers."""
        views = [ops.view_of(each) for each in (self._normed, self._ids, self._routing, self._from_experts)]
        with session_of(self._experts).dense_kernels(self._layers.start, self._stream) as kernels:
            for index in self._layers:
                layer, first = self._weights.layers[index], 0 < index == self._layers.start
                y = self._qkv.view(-1)
                for type_name, alike in groupby(layer.qkv, lambda matrix: matrix.packed_type):
                    qkv = self._of_hidden_state(matrices := list(alike), layer.attention_norm, y)
                    kernels.project(qkv, type_name, first=first)
                    y, first = y[sum(len(matrix.weights) for matrix in matrices) :], False
                kernels.attend(self._attention(layer, rings[index]))
                kernels.project(self._output(layer), layer.output.packed_type)
                kernels.project(self._router(layer))
                kernels.choose(self._choice())
                self._experts.forward(index, *views[:3], out=views[3], stream=self._stream)

    def write_logits(self, logits: torch.Tensor) -> None:
        head = self._of_hidden_state([self._weights.head], self._weights.final_norm, logits)
        head.scale = self._weights.logit_scale
        with session_of(self._experts).dense_kernels(self._layers.start, self._stream) as kernels:
            kernels.project(head, self._weights.head.packed_type)

    @property
    def _stream(self) -> int:
        return int(torch.cuda.current_stream(self.device).cuda_stream)

    def _projection(self, matrices: Sequence[Matrix], **tensors: torch.Tensor) -> dense.Projection:
        return dense.Projection(
            tuple(dense.Linear(_at(each.weights), _at(each.bias), len(each.weights)) for each in matrices),
            columns=matrices[0].columns,
            scale=1,
            epsilon=self._weights.epsilon,
            bfloat=self._bfloat,
            **{name: _at(tensor) for name, tensor in tensors.items()},
        )

    def _of_hidden_state(
        self, matrices: Sequence[Matrix], norm: torch.Tensor, y: torch.Tensor
    ) -> dense.Projection:
        return self._projection(matrices, x=self._residual, x_addend=self._from_experts, norm=norm, y=y)

    def _output(self, layer: Layer) -> dense.Projection:
        """It also takes the last layer's experts into the residual."""
        output = self._projection(
            [layer.output], x=self._attended, y=self._residual, y_addend=self._from_experts
        )
        output.scale = self._weights.residual_scale
        return output

    def _router(self, layer: Layer) -> dense.Projection:
        return self._projection(
            [layer.router],
            x=self._residual,
            norm=layer.experts_norm,
            normed=self._normed,
            y=self._router_logits,
        )

    def _attention(self, layer: Layer, ring: RingLayer) -> dense.Attention:
        weights = self._weights
        return dense.Attention(
            *map(_at, (self._qkv, self.carried, layer.query_norm, layer.key_norm, layer.sinks)),
            *map(_at, (layer.frequencies, *ring.rings, self._slices, self._attended)),
            heads=weights.heads,
            kv_heads=weights.kv_heads,
            width=weights.width,
            places=ring.places,
            scale=weights.attention_scale,
            rotary_scale=weights.rotary_scale,
            epsilon=weights.epsilon,
            bfloat=self._bfloat,
        )

    def _choice(self) -> dense.Choice:
        places = map(_at, (self._router_logits, self._ids, self._routing))
        return dense.Choice(*places, self._weights.residual_scale, self._weights.softmax_among_all)


def _at(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
