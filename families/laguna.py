"""Laguna: as Step 3.5, with a softplus as attention's gate. Some of its models have no sliding window."""

from collections.abc import Mapping

from strata_compile.families.blocks import attention, mixture
from strata_compile.families.builder import Builder, Node
from strata_compile.families.family import TWO_ROPES, Family, ModelType, mlp_names, sliding_layers, two_ropes
from strata_compile.families.keys import Keys
from strata_compile.families.rope import read_rotations

_FACTOR = "rope.scaling.factor"


def build(g: Builder, keys: Keys) -> Node:
    x, (full, sliding) = g.embed(), read_rotations(g, _as_run(keys).of_layer(0))
    period = 4 if keys.count("attention.sliding_window", 0) else 1
    for layer in g.layers():
        h, sliding_window = (
            layer.norm(x, "attn_norm"),
            keys.sliding_window(layer.index, period, full_first=True),
        )
        x += attention(
            layer,
            h,
            sliding if sliding_window else full,
            sliding_window=sliding_window,
            head_norms=True,
            gating="softplus",
        )
        h = layer.norm(x, "ffn_norm")
        x = mixture(layer, x, h, shared_ffn=keys.count("expert_shared_feed_forward_length"))
    return g.head(g.norm(x, "output_norm"))


def _as_run(keys: Keys) -> Keys:
    """Published GGUFs state a YaRN scale of 1, where the models expect the usual one, and some have the
    factor as `yarn_ext_factor` too. llama.cpp reads neither key."""
    idle = {"rope.scaling.yarn_attn_factor": 1, "rope.scaling.yarn_ext_factor": keys.values.get(_FACTOR)}
    unread = (key for key, value in idle.items() if keys.from_gguf and keys.values.get(key) == value)
    return keys.but(dict.fromkeys(unread))


def _restated(config: Keys) -> Mapping[str, object]:
    config.require_usual("hidden_act", "silu", "swish")
    config.require_usual("moe_router_logit_softcapping", 0)
    config.require_usual("moe_apply_router_weight_on_input", False)
    kinds = config.values.get("layer_types") or ["full_attention"] * config.count("num_hidden_layers")
    return {**two_ropes(config, _ROPES), "layer_types": kinds}


def _derived(config: Keys) -> Mapping[str, object]:
    heads = config.values.get("num_attention_heads_per_layer") or config.count("num_attention_heads")
    return {**sliding_layers(config), "attention.head_count": heads, "expert_weights_norm": True}


_ROPES = {
    "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_theta": 1e4},
}
_MODEL_TYPE = ModelType(
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
        "sliding_window": 512,
        "partial_rotary_factor": None,
    },
    names={
        "attn_q_norm": ("self_attn.q_norm",),
        "attn_k_norm": ("self_attn.k_norm",),
        "attn_gate": ("self_attn.g_proj",),
        "ffn_norm": ("post_attention_layernorm",),
        "ffn_gate_inp": ("mlp.gate",),
        "exp_probs_b.bias": ("mlp.experts.e_score_correction_bias", "mlp.gate.e_score_correction_bias"),
        **mlp_names("", "mlp"),
        **mlp_names("_shexp", "mlp.shared_expert", "mlp.shared_experts"),
    },
    keys={
        **TWO_ROPES,
        "feed_forward_length": "intermediate_size",
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
        "expert_weights_scale": "moe_routed_scaling_factor",
    },
    restated=_restated,
    derived=_derived,
)
FAMILY = Family("laguna", build, {"laguna": _MODEL_TYPE}, plain_layers=True)
