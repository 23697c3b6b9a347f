"""Step 3.5 and 3.7: layers that slide have more heads and their own rotation, and each head has a gate."""

from strata_compile.families.blocks import attention, mixture
from strata_compile.families.builder import Builder, Node
from strata_compile.families.family import Family
from strata_compile.families.keys import Keys
from strata_compile.families.rope import read_rotations


def build(g: Builder, keys: Keys) -> Node:
    for key in ("rope.freq_base_per_layer", "rope.dimension_count_per_layer", "rope.scaling.apply_mask"):
        keys.require_usual(key)  # of files from before llama.cpp had the model
    x, (full, sliding) = g.embed(), read_rotations(g, keys.of_layer(0), halved=True)
    keys.require("attention.sliding_window_pattern")
    for layer in g.layers():
        h, window = layer.norm(x, "attn_norm"), keys.window(layer.index)
        x += attention(
            layer, h, sliding if window else full, window=window, head_norms=True, gating="sigmoid"
        )
        h = layer.norm(x, "ffn_norm")
        x = mixture(layer, x, h, shared_ffn=keys.count("expert_shared_feed_forward_length"))
    return g.head(g.norm(x, "output_norm"))


FAMILY = Family("step35", build, {}, plain_layers=True)
