"""Finds what the dense kernels need in a transformers model, or why they cannot run it."""

from dataclasses import dataclass
from typing import Any

import torch

from strata_compile.formats.launch import WIDEST_HEAD
from strata_compile.integrations.anatomy import experts_modules
from strata_compile.integrations.packed import PackedLinear

# A layer of these is an RMS norm and rotary attention, then an RMS norm and softmax-routed experts.
_ROUTERS = {
    "qwen3_moe": "mlp.gate",
    "mixtral": "mlp.gate",
    "granitemoe": "block_sparse_moe.router",
    "gpt_oss": "mlp.router",
}
_FIXED_ROPE = ("default", "linear", "yarn", "llama3")  # the others depend on the sequence's length


@dataclass(frozen=True)
class Matrix:
    """As all tensors here, on its layer's card. Matrices are the model's own, and vectors are float32."""

    weights: torch.Tensor
    bias: torch.Tensor | None
    columns: int
    packed_type: str | None


@dataclass(frozen=True)
class Layer:
    attention_norm: torch.Tensor
    qkv: tuple[Matrix, ...]
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None
    frequencies: torch.Tensor
    sinks: torch.Tensor | None
    window_tokens: int | None
    output: Matrix
    experts_norm: torch.Tensor
    router: Matrix


@dataclass(frozen=True)
class DenseWeights:
    embedding: torch.Tensor
    layers: tuple[Layer, ...]
    final_norm: torch.Tensor
    head: Matrix
    heads: int
    kv_heads: int
    width: int  # of a head
    epsilon: float
    attention_scale: float
    rotary_scale: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float
    softmax_among_all: bool


def why_unfused(lm: Any) -> str | None:
    """For a model on a card."""
    if not hasattr(lm, "routed_experts"):
        return "the model has no artifact"
    if (family := lm.config.model_type) not in _ROUTERS:
        return f"there are no dense kernels for {family}"
    width, rotary = lm.model.layers[0].self_attn.head_dim, lm.model.rotary_emb
    if lm.model.embed_tokens.weight.dtype == torch.float32:
        return "the dense kernels take 16-bit weights"
    if len(experts_modules(lm)) < len(lm.model.layers):
        return "the dense kernels need experts in every layer"
    if width > WIDEST_HEAD or width % 8:
        return f"the dense kernels take heads of 8, 16 and so on up to {WIDEST_HEAD}, not {width}"
    if rotary.rope_type not in _FIXED_ROPE or 2 * len(rotary.inv_freq) != width:
        return "the dense kernels rotate whole heads at fixed frequencies"
    return None


def dense_weights(lm: Any) -> DenseWeights:
    config, trunk = lm.config, lm.model
    attention, is_granite = trunk.layers[0].self_attn, config.model_type == "granitemoe"
    return DenseWeights(
        embedding=trunk.embed_tokens.weight,
        layers=tuple(_layer(lm, layer) for layer in trunk.layers),
        final_norm=trunk.norm.weight.float(),
        head=_matrix(lm.lm_head),
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        width=attention.head_dim,
        epsilon=config.rms_norm_eps,
        attention_scale=attention.scaling,
        rotary_scale=trunk.rotary_emb.attention_scaling,
        embedding_scale=config.embedding_multiplier if is_granite else 1,
        residual_scale=config.residual_multiplier if is_granite else 1,
        logit_scale=1 / config.logits_scaling if is_granite else 1,
        softmax_among_all=config.model_type == "qwen3_moe" and not config.norm_topk_prob,
    )


def _layer(lm: Any, layer: Any) -> Layer:
    attention, family = layer.self_attn, lm.config.model_type
    normed = hasattr(attention, "q_norm")
    return Layer(
        attention_norm=layer.input_layernorm.weight.float(),
        qkv=tuple(map(_matrix, (attention.q_proj, attention.k_proj, attention.v_proj))),
        query_norm=attention.q_norm.weight.float() if normed else None,
        key_norm=attention.k_norm.weight.float() if normed else None,
        frequencies=lm.model.rotary_emb.inv_freq.to(attention.q_proj.weight.device, torch.float32),
        sinks=_vector(getattr(attention, "sinks", None)),
        window_tokens=getattr(lm.config if family == "mixtral" else attention, "sliding_window", None),
        output=_matrix(attention.o_proj),
        experts_norm=layer.post_attention_layernorm.weight.float(),
        router=_matrix(layer.get_submodule(_ROUTERS[family])),
    )


def _matrix(module: Any) -> Matrix:
    bias = _vector(getattr(module, "bias", None))
    if isinstance(module, PackedLinear):
        return Matrix(module.weight, bias, module.in_features, module.type_name)
    return Matrix(module.weight, bias, module.weight.shape[1], None)


def _vector(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.float()
