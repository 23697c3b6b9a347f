"""Mixtral, and mixtures merged from Llama or Mistral models, all of which a GGUF calls `llama`."""

from strata_compile.families.blocks import attention
from strata_compile.families.builder import Builder, Node
from strata_compile.families.family import Family, ModelType, every_layer_slides
from strata_compile.families.keys import Keys
from strata_compile.families.rope import read_rotation


def build(g: Builder, keys: Keys) -> Node:
    # The converter reorders the rows of q and k, so that the numbers which turn together are neighbours.
    x, rotation = g.embed(), read_rotation(g, keys, adjacent=keys.from_gguf, base=1e4)
    for layer in g.layers():
        h = layer.norm(x, "attn_norm")
        x += attention(layer, h, rotation, sliding_window=keys.sliding_window(layer.index))
        h = layer.norm(x, "ffn_norm")
        x += layer.experts(h, layer.route(h, normalise=True))
    return g.head(g.norm(x, "output_norm"))


_MIXTRAL = ModelType(
    defaults={"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    names={"ffn_norm": ("post_attention_layernorm",), "ffn_gate_inp": ("block_sparse_moe.gate", "mlp.gate")},
    derived=lambda config: {**every_layer_slides(config), "attention.bias": False},
)
FAMILY = Family("llama", build, {"mixtral": _MIXTRAL})
