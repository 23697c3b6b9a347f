"""MiniMax-M2: one norm over all heads' queries and one over their keys, and a router by sigmoids."""

from collections.abc import Mapping

from strata_compile.families.blocks import attention, mixture
from strata_compile.families.builder import Builder, Node
from strata_compile.families.family import Family, ModelType
from strata_compile.families.keys import Keys
from strata_compile.families.rope import partial_rotation


def build(g: Builder, keys: Keys) -> Node:
    x, rotation = g.embed(), partial_rotation(g, keys)
    for layer in g.layers():
        x += attention(layer, layer.norm(x, "attn_norm"), rotation, whole_norms=True)
        x = mixture(layer, x, layer.norm(x, "ffn_norm"), normalise=True)
    return g.head(g.norm(x, "output_norm"))


def _restated(config: Keys) -> Mapping[str, object]:
    """The published configs say how many numbers turn, and not what share."""
    head_dim = config.count("head_dim")
    share = config.number("partial_rotary_factor", config.count("rotary_dim", head_dim) / head_dim)
    return {"partial_rotary_factor": share}


_MODEL_TYPE = ModelType(
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
        "rope_theta": 5e6,
        "partial_rotary_factor": None,
    },
    names={
        "attn_q_norm": ("self_attn.q_norm",),
        "attn_k_norm": ("self_attn.k_norm",),
        "ffn_norm": ("post_attention_layernorm",),
        "ffn_gate_inp": ("block_sparse_moe.gate", "mlp.gate"),
        "exp_probs_b.bias": ("block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias"),
    },
    restated=_restated,
)
FAMILY = Family("minimax-m2", build, {"minimax_m2": _MODEL_TYPE})
