"""GLM-4.5 to 4.7, and their Air: plain layers first, then a router by sigmoids with a shared expert."""

from collections.abc import Mapping

from strata_compile.families.blocks import attention, head_with_draft, sigmoid_mixture
from strata_compile.families.builder import Builder, Layer, Node
from strata_compile.families.family import Family, ModelType, mlp_names
from strata_compile.families.keys import Keys
from strata_compile.families.rope import partial_rotation


def build(g: Builder, keys: Keys) -> Node:
    x, rotation = g.embed(), partial_rotation(g, keys)
    head_norms = keys.flag("attention.head_norms", g.tensors.in_some_layer("attn_q_norm.weight"))
    shared_ffn = keys.count("expert_feed_forward_length") * keys.count("expert_shared_count", 0)

    def block(layer: Layer, x: Node) -> Node:
        x += attention(layer, layer.norm(x, "attn_norm"), rotation, head_norms=head_norms)
        return sigmoid_mixture(layer, x, layer.norm(x, "post_attention_norm"), shared_ffn=shared_ffn)

    for layer in g.layers():
        x = block(layer, x)
    return head_with_draft(g, x, block)


def _restated(config: Keys) -> Mapping[str, object]:
    config.require_usual("hidden_act", "silu", "swish")
    usual = config.count("hidden_size") // config.count("num_attention_heads")
    return {"head_dim": config.count("head_dim", usual)}


_MODEL_TYPE = ModelType(
    defaults={
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "norm_topk_prob": True,
        "use_qk_norm": False,
    },
    names={
        "attn_q_norm": ("self_attn.q_norm",),
        "attn_k_norm": ("self_attn.k_norm",),
        "post_attention_norm": ("post_attention_layernorm",),
        "ffn_gate_inp": ("mlp.gate",),
        "exp_probs_b.bias": ("mlp.gate.e_score_correction_bias",),
        **mlp_names("", "mlp"),
        **mlp_names("_shexp", "mlp.shared_experts"),
    },
    keys={
        "attention.head_norms": "use_qk_norm",
        "feed_forward_length": "intermediate_size",
        "leading_dense_block_count": "first_k_dense_replace",
        "expert_count": "n_routed_experts",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_shared_count": "n_shared_experts",
        "expert_group_count": "n_group",
        "expert_group_used_count": "topk_group",
        "expert_weights_norm": "norm_topk_prob",
        "expert_weights_scale": "routed_scaling_factor",
    },
    restated=_restated,
    derived=lambda _: {"attention.output_bias": False},
)
FAMILY = Family("glm4moe", build, {"glm4_moe": _MODEL_TYPE}, plain_layers=True, drafts=True)
