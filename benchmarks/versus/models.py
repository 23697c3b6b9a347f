"""The tensors and metadata of Qwen3-30B-A3B, Qwen3.6-35B-A3B, gpt-oss-20b and Qwen3.8-Flash-Next.

Embeddings have a size of 1. All layers' attention together adds about `_DRIFT` to that, and so do their
experts: enough for a fault in either to show in the logits, while the token still decides the routing.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.versus import routing
from benchmarks.versus.file import Recipe, Tensor

_DRIFT = 0.4
# Of a block's result, were its last matrix to keep sizes.
_ATTENDED_SIZE, _EXPERTS_SIZE, _CLAMPED_EXPERTS_SIZE = 0.6, 0.3, 0.6
_BIAS_SIZE = 0.02
_SHARPNESS = 1.5  # of queries and of keys, so that attention is no mere mean
_FULL_INTERVAL, _NGRAM_LAYER, _NGRAM_HEADS, _KERNEL, _STREAMS, _LOW_RANK = 4, 1, 16, 4, 4, 320
_STATE, _INDEX_HEADS = 128, 4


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
        return float(_DRIFT / size / self.layers**0.5)


QWEN3 = Shape(151_936, 2048, 48, 32, 4, 128, 128, 8, 768)
QWEN36 = Shape(248_320, 2048, 40, 16, 2, 256, 256, 8, 512)
GPT_OSS = Shape(201_088, 2880, 24, 64, 8, 64, 32, 4, 2880)
FLASH_NEXT = Shape(248_320, 2560, 48, 24, 2, 256, 512, 10, 640)
TINY = Shape(8192, 1024, 4, 4, 2, 64, 32, 4, 256)


def qwen3(shape: Shape = QWEN3) -> Recipe:
    """With the types that llama-quantize gives for Q4_K_M."""
    tensors = [*_ends(shape, "Q4_K", "Q6_K"), _vector("output_norm.weight", shape.hidden)]
    for layer in range(shape.layers):
        at, mixed = f"blk.{layer}.", _mixed_type(shape, layer)
        tensors += [_signs(f"{at}{name}_norm.weight", shape.hidden) for name in ("attn", "ffn")]
        tensors += [*_attention(shape, at, "Q4_K", mixed, gated=False), *_experts(shape, at, "Q4_K", mixed)]
    keys = _keys(shape) | {".rope.freq_base": 1e6, ".feed_forward_length": 3 * shape.hidden}
    return Recipe(_title(shape, QWEN3, "Qwen3-30B-A3B in Q4_K_M"), "qwen3moe", keys, tensors)


def qwen36(shape: Shape = QWEN36) -> Recipe:
    """With the types that llama-quantize gives for Q4_K_M."""
    hidden, key_heads, value_heads = shape.hidden, shape.heads, 2 * shape.heads
    tensors = [*_ends(shape, "Q4_K", "Q6_K"), _vector("output_norm.weight", hidden)]
    for layer in range(shape.layers):
        at, mixed = f"blk.{layer}.", _mixed_type(shape, layer)
        tensors += [_signs(f"{at}{name}_norm.weight", hidden) for name in ("attn", "post_attention")]
        if (layer + 1) % _FULL_INTERVAL == 0:
            tensors += _attention(shape, at, "Q4_K", mixed, gated=True)
        else:
            tensors += [
                _matrix(f"{at}attn_qkv", mixed, (2 * key_heads + value_heads) * _STATE, hidden),
                _matrix(f"{at}attn_gate", "Q4_K", value_heads * _STATE, hidden),
                *(_matrix(f"{at}ssm_{part}", "Q4_K", value_heads, hidden) for part in ("alpha", "beta")),
                *_recurrence(shape, at, "Q4_K", key_heads, value_heads),
            ]
        tensors += [*_experts(shape, at, "Q4_K", mixed), *_shared_expert(shape, at, "Q4_K", mixed)]
    keys = _hybrid_keys(shape, key_heads, value_heads)
    return Recipe(_title(shape, QWEN36, "Qwen3.6-35B-A3B in Q4_K_M"), "qwen35moe", keys, tensors)


def gpt_oss(shape: Shape = GPT_OSS) -> Recipe:
    """With the types of the published GGUF. YaRN already makes its attention sharp."""
    hidden, queries, keys = shape.hidden, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    tensors = [*_ends(shape, "Q8_0", "Q8_0"), _vector("output_norm.weight", hidden)]
    for layer in range(shape.layers):
        at = f"blk.{layer}."
        matrices = [
            _matrix(f"{at}attn_q", "Q8_0", queries, hidden),
            *(_matrix(f"{at}attn_{part}", "Q8_0", keys, hidden) for part in "kv"),
            _matrix(f"{at}attn_output", "Q8_0", hidden, queries, gain=shape.last(_ATTENDED_SIZE)),
            *_experts(shape, at, "MXFP4", "MXFP4", _CLAMPED_EXPERTS_SIZE),
        ]
        tensors += [_signs(f"{at}{name}_norm.weight", hidden) for name in ("attn", "post_attention")]
        tensors += [*matrices, *map(_bias, matrices), _vector(f"{at}attn_sinks.weight", shape.heads)]
    settings = _keys(shape) | {
        ".context_length": 131_072,
        ".feed_forward_length": shape.ffn,
        ".attention.sliding_window": 128,
        ".rope.freq_base": 150_000.0,
        ".rope.scaling.type": "yarn",
        ".rope.scaling.factor": 32.0,
        ".rope.scaling.original_context_length": 4096,
    }
    return Recipe(_title(shape, GPT_OSS, "gpt-oss-20b in MXFP4"), "gpt-oss", settings, tensors)


def flash_next(shape: Shape = FLASH_NEXT) -> Recipe:
    rows, hidden, wide = shape.vocabulary, shape.hidden, _STREAMS * shape.hidden  # rows for each n-gram head
    value_heads = 2 * shape.heads
    key_heads = value_heads // 3 if value_heads % 3 == 0 else value_heads // 2
    tensors = [*_ends(shape, "Q8_0", "Q8_0"), *_mixer(shape, "output_hc", "down", _LOW_RANK)]
    tensors += [
        Tensor("per_layer_token_embd.weight", "IQ4_NL", (_NGRAM_HEADS * rows, hidden // _NGRAM_HEADS), 1.0)
    ]
    full = [(layer + 1) % _FULL_INTERVAL == 0 for layer in range(shape.layers)]
    for layer in range(shape.layers):
        at = f"blk.{layer}."
        for block in ("attn", "ffn"):
            tensors += _mixer(shape, f"{at}hc_{block}", "down_inject", _LOW_RANK + _STREAMS)
        if full[layer]:
            tensors += _attention(shape, at, "Q8_0", "Q8_0", gated=True)
            for part, heads in (("q", _INDEX_HEADS), ("k", 1)):
                tensors += [
                    _matrix(f"{at}indexer.{part}_proj", "BF16", heads * _STATE, hidden),
                    _vector(f"{at}indexer.{part}_norm.weight", _STATE),
                ]
        else:
            tensors += _linear_attention(shape, at, key_heads, value_heads)
        if layer == _NGRAM_LAYER:
            tensors += [
                _matrix(f"{at}ple_key", "Q8_0", wide, hidden),
                _matrix(f"{at}ple_value", "Q8_0", hidden, hidden, gain=_DRIFT),
                _matrix(f"{at}ple_conv1d", "F32", wide, _KERNEL, gain=_DRIFT / 2),
                *(_vector(f"{at}ple_norm_{part}.weight", wide) for part in ("key", "query", "conv")),
            ]
        tensors += [*_experts(shape, at, "Q2_0", "Q2_0"), *_shared_expert(shape, at, "Q8_0", "Q8_0")]
    keys = _hybrid_keys(shape, key_heads, value_heads) | {
        ".hyper_connection.count": _STREAMS,
        ".hyper_connection.low_rank": _LOW_RANK,
        ".attention.indexer.head_count": _INDEX_HEADS,
        ".attention.indexer.key_length": _STATE,
        ".attention.indexer.top_k": 2048,
        ".attention.compress_ratios": [4 * each for each in full],
        ".embedding_length_per_layer_input": hidden // _NGRAM_HEADS,
        ".ple.layers": [_NGRAM_LAYER],
        ".ple.ngram_size": 3,
        ".ple.heads_per_ngram": _NGRAM_HEADS // 2,
        ".ple.conv_kernel": _KERNEL,
        ".ple.eos_token_id": 0,
        ".ple.layer_multipliers": np.random.default_rng(0).integers(1 << 40, size=3) | 1,
        ".ple.head_offsets": np.arange(_NGRAM_HEADS) * rows,
        ".ple.head_vocab_sizes": rows - np.arange(_NGRAM_HEADS),
    }
    title = (
        f"{_title(shape, FLASH_NEXT, 'Qwen3.8-Flash-Next')} with Q2_0 experts, a Q8_0 dense part, and an "
        f"n-gram table cut from 320 million rows to {_NGRAM_HEADS * rows:,}"
    )
    return Recipe(title, "qwen4exp", keys, tensors)


def _title(shape: Shape, real: Shape, name: str) -> str:
    return name if shape == real else f"A miniature of {name}"


def _keys(shape: Shape) -> dict[str, Any]:
    return {
        ".block_count": shape.layers,
        ".context_length": 40_960,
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


def _hybrid_keys(shape: Shape, key_heads: int, value_heads: int) -> dict[str, Any]:
    pairs = shape.head_dim // 8
    return _keys(shape) | {
        ".rope.freq_base": 1e7,
        ".rope.dimension_count": 2 * pairs,
        ".rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
        ".expert_shared_feed_forward_length": shape.ffn,
        ".full_attention_interval": _FULL_INTERVAL,
        ".ssm.conv_kernel": _KERNEL,
        ".ssm.state_size": _STATE,
        ".ssm.group_count": key_heads,
        ".ssm.time_step_rank": value_heads,
        ".ssm.inner_size": value_heads * _STATE,
    }


def _mixed_type(shape: Shape, layer: int) -> str:
    """Of the matrices to which Q4_K_M gives more bits in half of the layers."""
    eighth = shape.layers // 8
    wide = layer < eighth or layer >= 7 * shape.layers // 8 or (layer - eighth) % 3 == 2
    return "Q6_K" if wide else "Q4_K"


def _matrix(name: str, type_name: str, *shape: int, gain: float = 1.0) -> Tensor:
    return Tensor(f"{name}.weight", type_name, shape, gain * shape[-1] ** -0.5)


def _vector(name: str, length: int, size: float = 1.0) -> Tensor:
    return Tensor(name, "F32", (length,), lambda rng: (size * rng.uniform(0.8, 1.2, length)).astype("f4"))


def _bias(matrix: Tensor) -> Tensor:
    return Tensor(matrix.name.replace(".weight", ".bias"), "F32", matrix.shape[:-1], _BIAS_SIZE)


def _signs(name: str, length: int) -> Tensor:
    """Random Q4_K weights share an offset in groups of 32. Unless the norm breaks up the embedding's, a
    product with it is three times as large as it should be."""
    return Tensor(name, "F32", (length,), lambda rng: rng.choice(np.float32([-1.1, -0.9, 0.9, 1.1]), length))


def _ends(shape: Shape, embedding: str, head: str) -> Iterator[Tensor]:
    sizes = shape.vocabulary, shape.hidden
    yield Tensor("token_embd.weight", embedding, sizes, partial(routing.embeddings, embedding, *sizes))
    yield _matrix("output", head, *sizes)


def _attention(shape: Shape, at: str, usual: str, of_values: str, *, gated: bool) -> Iterator[Tensor]:
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    yield _matrix(f"{at}attn_q", usual, queries * (1 + gated), shape.hidden)
    yield _matrix(f"{at}attn_k", usual, keys, shape.hidden)
    yield _matrix(f"{at}attn_v", of_values, keys, shape.hidden)
    yield _matrix(f"{at}attn_output", usual, shape.hidden, queries, gain=shape.last(_ATTENDED_SIZE))
    yield from (_vector(f"{at}attn_{part}_norm.weight", shape.head_dim, _SHARPNESS) for part in "qk")


def _linear_attention(shape: Shape, at: str, key_heads: int, value_heads: int) -> Iterator[Tensor]:
    values, mixed = value_heads * _STATE, (2 * key_heads + value_heads) * _STATE
    yield _matrix(f"{at}attn_qkv_gate", "Q8_0", mixed + values, shape.hidden)
    yield _matrix(f"{at}ssm_beta_alpha", "Q8_0", 2 * value_heads, shape.hidden)
    yield from _recurrence(shape, at, "Q8_0", key_heads, value_heads)


def _recurrence(shape: Shape, at: str, of_output: str, key_heads: int, value_heads: int) -> Iterator[Tensor]:
    """What follows linear attention's first matrices."""
    yield _matrix(f"{at}ssm_conv1d", "F32", (2 * key_heads + value_heads) * _STATE, _KERNEL)
    yield _vector(f"{at}ssm_dt.bias", value_heads, -2.0)
    yield _vector(f"{at}ssm_a", value_heads, -1.0)
    yield _vector(f"{at}ssm_norm.weight", _STATE)
    yield _matrix(
        f"{at}ssm_out", of_output, shape.hidden, value_heads * _STATE, gain=shape.last(_ATTENDED_SIZE)
    )


def _shared_expert(shape: Shape, at: str, gate_up: str, down: str) -> Iterator[Tensor]:
    hidden = shape.hidden
    yield Tensor(f"{at}ffn_gate_inp_shexp.weight", "F32", (hidden,), hidden**-0.5)
    yield from (_matrix(f"{at}ffn_{part}_shexp", gate_up, shape.ffn, hidden) for part in ("gate", "up"))
    yield _matrix(f"{at}ffn_down_shexp", down, hidden, shape.ffn, gain=shape.last(1))


def _mixer(shape: Shape, stem: str, down: str, rows: int) -> Iterator[Tensor]:
    """Its gates let half through, which the norm makes up for."""
    wide = _STREAMS * shape.hidden
    yield _vector(f"{stem}_norm.weight", wide, 2.0)
    yield _matrix(f"{stem}_{down}", "Q8_0", rows, wide)
    yield _matrix(f"{stem}_up", "Q8_0", wide, _LOW_RANK)


def _experts(shape: Shape, at: str, gate_up: str, down: str, size: float = _EXPERTS_SIZE) -> Iterator[Tensor]:
    count, hidden = shape.experts, shape.hidden
    yield Tensor(f"{at}ffn_gate_inp.weight", "F32", (count, hidden), partial(routing.router, count, hidden))
    yield from (_matrix(f"{at}ffn_{part}_exps", gate_up, count, shape.ffn, hidden) for part in ("gate", "up"))
    yield _matrix(f"{at}ffn_down_exps", down, count, hidden, shape.ffn, gain=shape.last(size))
