"""Granite's mixtures, with or without a shared expert."""

from collections.abc import Mapping
from dataclasses import replace

from strata_compile.families.blocks import attention, shared_expert
from strata_compile.families.builder import Builder, Node
from strata_compile.families.family import Family, ModelType
from strata_compile.families.keys import Keys
from strata_compile.families.rope import read_rotation

_SHARED = "expert_shared_feed_forward_length"


def build(g: Builder, keys: Keys) -> Node:
    x = g.embed() * keys.number("embedding_scale")
    rotation = read_rotation(g, keys, adjacent=keys.from_gguf)  # reordered as Llama's are
    scale, residual_scale = keys.number("attention.scale"), keys.number("residual_scale")
    shared_ffn = keys.count(_SHARED, None if g.tensors.in_some_layer("ffn_down_shexp.weight") else 0)
    for layer in g.layers():
        h = layer.norm(x, "attn_norm")
        x += attention(layer, h, rotation, scale=scale) * residual_scale
        h = layer.norm(x, "ffn_norm")
        routing = layer.route(h, normalise=True)
        if shared_ffn:
            x += shared_expert(layer, h, shared_ffn) * residual_scale
        x += layer.experts(h, routing) * residual_scale
    return g.head(g.norm(x, "output_norm")) * (1 / keys.number("logit_scale"))


def _shared(config: Keys) -> Mapping[str, object]:
    if config.count("shared_intermediate_size", 0):
        config.require_usual("hidden_act", "silu", "swish")
    return {}


_SCALES = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_PLAIN = ModelType(
    defaults={"rms_norm_eps": 1e-6, **dict.fromkeys(_SCALES.values(), 1.0)},
    names={
        "ffn_norm": ("post_attention_layernorm",),
        "ffn_gate_inp": ("block_sparse_moe.router.layer", "block_sparse_moe.router"),
    },
    keys=_SCALES,
)
_WITH_SHARED = replace(
    _PLAIN,
    names={
        **_PLAIN.names,
        "ffn_gate_up_shexp": ("shared_mlp.input_linear",),
        "ffn_down_shexp": ("shared_mlp.output_linear",),
    },
    keys=_SCALES | {_SHARED: "shared_intermediate_size"},
    derived=_shared,
)
FAMILY = Family("granitemoe", build, {"granitemoe": _PLAIN, "granitemoeshared": _WITH_SHARED})
