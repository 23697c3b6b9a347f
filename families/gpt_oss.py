"""gpt-oss: every other layer slides its window, attention has sinks, and every projection a bias."""

from strata_compile.families.blocks import attention
from strata_compile.families.builder import Builder, Node
from strata_compile.families.family import Family, ModelType, sliding_layers
from strata_compile.families.keys import Keys
from strata_compile.families.rope import read_rotation


def build(g: Builder, keys: Keys) -> Node:
    x, rotation = g.embed(), read_rotation(g, keys, truncates=False)
    biased = g.tensors.in_some_layer("attn_q.bias", "attn_qkv.bias", "attn_output.bias")
    for layer in g.layers():
        h = layer.norm(x, "attn_norm")
        sliding_window = keys.sliding_window(layer.index, period=2)
        x += attention(layer, h, rotation, sliding_window=sliding_window, sinks=True, biased=biased)
        h = layer.norm(x, "post_attention_norm")
        x += layer.experts(h, layer.route(h, normalise=True, bias=True))
    return g.head(g.norm(x, "output_norm"))


_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_MODEL_TYPE = ModelType(
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "rope_theta": 150000.0,
        "rope_parameters": _YARN,
    },
    names={
        "attn_sinks.weight": ("self_attn.sinks",),
        "post_attention_norm": ("post_attention_layernorm",),
        "ffn_gate_inp": ("mlp.router",),
    },
    keys={"attention.sliding_window_pattern": "layer_types"},
    derived=sliding_layers,
)
FAMILY = Family("gpt-oss", build, {"gpt_oss": _MODEL_TYPE}, biased_experts=True)
