"""The mixtures of Qwen3.5 and 3.6. For text, all three positions of their M-RoPE are the same."""

from dataclasses import replace

from strata_compile.families.builder import Builder, Node
from strata_compile.families.family import Family
from strata_compile.families.keys import Keys
from strata_compile.families.qwen3next import HYBRID, hybrid


def build(g: Builder, keys: Keys) -> Node:
    # The converter reorders the value heads, so that they take the key heads in turn.
    return hybrid(g, keys, tiled=keys.from_gguf, merged=False)


_NAMES = {
    "attn_qkv": ("linear_attn.in_proj_qkv",),
    "attn_gate": ("linear_attn.in_proj_z",),
    "ssm_alpha": ("linear_attn.in_proj_a",),
    "ssm_beta": ("linear_attn.in_proj_b",),
}
MODEL_TYPE = replace(HYBRID, names={**HYBRID.names, **_NAMES})
FAMILY = Family("qwen35moe", build, {"qwen3_5_moe_text": MODEL_TYPE}, drafts=True)
