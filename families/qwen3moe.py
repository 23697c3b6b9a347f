"""Qwen3 and Qwen3-Coder."""

from collections.abc import Mapping

from strata_compile.families.blocks import attention
from strata_compile.families.builder import Builder, Node
from strata_compile.families.family import (
    Family,
    ModelType,
    every_layer_slides,
    require_experts_in_every_layer,
)
from strata_compile.families.keys import Keys
from strata_compile.families.rope import read_rotation


def build(g: Builder, keys: Keys) -> Node:
    x, rotation = g.embed(), read_rotation(g, keys)
    for layer in g.layers():
        h = layer.norm(x, "attn_norm")
        x += attention(layer, h, rotation, sliding_window=keys.sliding_window(layer.index), head_norms=True)
        h = layer.norm(x, "ffn_norm")
        x += layer.experts(h, layer.route(h, normalise=keys.flag("expert_weights_norm", True)))
    return g.head(g.norm(x, "output_norm"))


def _derived(config: Keys) -> Mapping[str, object]:
    require_experts_in_every_layer(config)
    return every_layer_slides(config) if config.flag("use_sliding_window", False) else {}


_MODEL_TYPE = ModelType(
    defaults={
        "num_key_value_heads": 4,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
        "norm_topk_prob": False,
    },
    names={
        "attn_q_norm": ("self_attn.q_norm",),
        "attn_k_norm": ("self_attn.k_norm",),
        "ffn_norm": ("post_attention_layernorm",),
        "ffn_gate_inp": ("mlp.gate",),
    },
    keys={"expert_weights_norm": "norm_topk_prob"},
    derived=_derived,
)
FAMILY = Family("qwen3moe", build, {"qwen3_moe": _MODEL_TYPE})
