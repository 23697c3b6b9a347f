"""What the generated models are made of.

Embeddings have a size of 1. All layers' attention together adds about `DRIFT` to that, and so do their
experts: enough for a fault in either to show in the logits, while the token still decides the routing.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.versus import routing
from benchmarks.versus.file import Tensor

DRIFT = 0.4
# Of a block's result, were its last matrix to keep sizes.
ATTENDED_SIZE, EXPERTS_SIZE = 0.6, 0.3
_BIAS_SIZE = 0.02
SHARPNESS = 1.5  # of queries and of keys, so that attention is no mere mean


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    experts: int
    top_k: int
    ffn: int

    def last(self, size: float) -> float:
        """The gain of a block's last matrix, given the size of its input."""
        return float(DRIFT / size / self.layers**0.5)


def title(shape: Shape, real: Shape, name: str) -> str:
    return name if shape == real else f"A miniature of {name}"


def keys(shape: Shape) -> dict[str, Any]:
    return {
        ".block_count": shape.layers,
        ".context_length": 262_144,
        ".vocab_size": shape.vocabulary,
        ".embedding_length": shape.hidden,
        ".expert_count": shape.experts,
        ".expert_used_count": shape.top_k,
        ".expert_feed_forward_length": shape.ffn,
        ".attention.head_count": shape.heads,
        ".attention.head_count_kv": shape.kv_heads,
        ".attention.key_length": shape.head_dim,
        ".attention.value_length": shape.head_dim,
        ".attention.layer_norm_rms_epsilon": 1e-6,
        "tokenizer.ggml.model": "none",
        "tokenizer.ggml.tokens": ["<end>"],
        "tokenizer.ggml.token_type": [3],
        "tokenizer.ggml.eos_token_id": 0,
    }


def mixed_type(shape: Shape, layer: int) -> str:
    """Of the matrices to which Q4_K_M gives more bits in half of the layers."""
    eighth = shape.layers // 8
    wide = layer < eighth or layer >= 7 * shape.layers // 8 or (layer - eighth) % 3 == 2
    return "Q6_K" if wide else "Q4_K"


def matrix(name: str, type_name: str, *shape: int, gain: float = 1.0) -> Tensor:
    return Tensor(f"{name}.weight", type_name, shape, gain * shape[-1] ** -0.5)


def vector(name: str, length: int, size: float = 1.0) -> Tensor:
    return Tensor(name, "F32", (length,), lambda rng: (size * rng.uniform(0.8, 1.2, length)).astype("f4"))


def bias(of: Tensor) -> Tensor:
    return Tensor(of.name.replace(".weight", ".bias"), "F32", of.shape[:-1], _BIAS_SIZE)


def signs(name: str, length: int) -> Tensor:
    """Random Q4_K weights share an offset in groups of 32. Unless the norm breaks up the embedding's, a
    product with it is three times as large as it should be."""
    return Tensor(name, "F32", (length,), lambda rng: rng.choice(np.float32([-1.1, -0.9, 0.9, 1.1]), length))


def ends(shape: Shape, embedding: str, head: str) -> Iterator[Tensor]:
    sizes = shape.vocabulary, shape.hidden
    yield Tensor("token_embd.weight", embedding, sizes, partial(routing.embeddings, embedding, *sizes))
    yield matrix("output", head, *sizes)


def attention(shape: Shape, at: str, usual: str, of_values: str, *, gated: bool) -> Iterator[Tensor]:
    queries, cached = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    yield matrix(f"{at}attn_q", usual, queries * (1 + gated), shape.hidden)
    yield matrix(f"{at}attn_k", usual, cached, shape.hidden)
    yield matrix(f"{at}attn_v", of_values, cached, shape.hidden)
    yield matrix(f"{at}attn_output", usual, shape.hidden, queries, gain=shape.last(ATTENDED_SIZE))
    yield from (vector(f"{at}attn_{part}_norm.weight", shape.head_dim, SHARPNESS) for part in "qk")


def experts(
    shape: Shape, at: str, gate_up: str, down: str, size: float = EXPERTS_SIZE, router: str = "F32"
) -> Iterator[Tensor]:
    count, hidden = shape.experts, shape.hidden
    yield Tensor(
        f"{at}ffn_gate_inp.weight", router, (count, hidden), partial(routing.router, router, count, hidden)
    )
    yield from (matrix(f"{at}ffn_{part}_exps", gate_up, count, shape.ffn, hidden) for part in ("gate", "up"))
    yield matrix(f"{at}ffn_down_exps", down, count, hidden, shape.ffn, gain=shape.last(size))
