"""Step 3.5 and 3.7: layers that slide have more heads and their own rotation, and each head has a gate."""

from collections.abc import Mapping

from strata_compile.families.blocks import attention, mixture
from strata_compile.families.builder import Builder, Layer, Node
from strata_compile.families.family import TWO_ROPES, Family, ModelType, mlp_names, sliding_layers, two_ropes
from strata_compile.families.keys import Keys
from strata_compile.families.rope import read_rotations
from strata_compile.formats.models.settings import ModelSettings


def build(g: Builder, keys: Keys) -> Node:
    for key in ("rope.freq_base_per_layer", "rope.dimension_count_per_layer", "rope.scaling.apply_mask"):
        keys.require_usual(key)  # of files from before llama.cpp had the model
    x, (full, sliding) = g.embed(), read_rotations(g, keys.of_layer(0), halved=keys.from_gguf)
    keys.require("attention.sliding_window_pattern")

    def block(layer: Layer, x: Node) -> Node:
        h, sliding_window = layer.norm(x, "attn_norm"), layer.keys.sliding_window(layer.index)
        x += attention(
            layer,
            h,
            sliding if sliding_window else full,
            sliding_window=sliding_window,
            head_norms=True,
            gating="sigmoid",
        )
        h = layer.norm(x, "ffn_norm")
        return mixture(layer, x, h, shared_ffn=keys.count("expert_shared_feed_forward_length"))

    for layer in g.layers():
        x = block(layer, x)
    norm = g.tensors.take("output_norm.weight", x.width)
    logits = g.head(g.norm_by(x, norm))
    g.draft(lambda: x, block, lambda layer, y: g.norm_by(y, layer.weight_or("nextn.shared_head_norm", norm)))
    return logits


def _restated(config: Keys) -> Mapping[str, object]:
    """The published config has older names than transformers saves, and its rotations by layer."""
    kinds = config.values.get("layer_types") or [_FULL] * config.count("num_hidden_layers")
    if not isinstance(kinds, list):
        raise config.wrong("layer_types", "a list")
    saved = config.values.get("rope_parameters")
    if not isinstance(saved, dict) or not any(kind in saved for kind in _ROPES):
        saved = {kind: _rope(config, kind, kinds.index(kind)) for kind in _ROPES if kind in kinds}
    renamed = {new: config.values[old] for old, new in _OLDER_NAMES.items() if old in config}
    ropes = two_ropes(config.but({"rope_parameters": saved}), _ROPES)
    return {**renamed, **ropes, "rope_scaling": None, "layer_types": kinds}


def _rope(config: Keys, kind: str, layer: int) -> Mapping[str, object]:
    if not isinstance(scaling := config.values.get("rope_scaling") or {}, dict):
        raise config.wrong("rope_scaling", "an object")
    return {
        "rope_theta": config.optional_number("rope_theta", layer),
        "partial_rotary_factor": config.optional_number("partial_rotary_factors", layer) or 1.0,
        **(scaling if kind == _FULL else {}),
    }


def _derived(config: Keys) -> Mapping[str, object]:
    config.require_usual("norm_expert_weight", True)
    config.require_usual("mlp_bias", False)
    config.require_usual("query_pre_attn_scalar", config.count("head_dim"))
    pattern = sliding_layers(config)
    (slides,), full = pattern.values(), config.count("num_attention_heads")
    assert isinstance(slides, list)
    other = ModelSettings(config.source, config.values).section("attention_other_setting")
    sliding = config.count("num_sliding_attention_heads", other.optional_count("num_attention_heads") or full)
    return {
        **pattern,
        "attention.head_count": [sliding if each else full for each in slides],
        "expert_weights_norm": True,
    }


_FULL = "full_attention"
_ROPES = {kind: {"rope_theta": 1e4} for kind in (_FULL, "sliding_attention")}
_OLDER_NAMES = {
    "num_attention_groups": "num_key_value_heads",
    "moe_num_experts": "n_routed_experts",
    "moe_top_k": "num_experts_per_tok",
    "share_expert_dims": "share_expert_dim",
}
_NORMS = {
    "attn_q_norm": ("self_attn.q_norm",),
    "attn_k_norm": ("self_attn.k_norm",),
    "ffn_norm": ("post_attention_layernorm",),
}
_MODEL_TYPE = ModelType(
    defaults={"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5, "partial_rotary_factor": None},
    names={
        **_NORMS,
        "attn_gate": ("self_attn.g_proj",),
        "ffn_gate_inp": ("moe.gate", "mlp.gate"),
        "exp_probs_b.bias": ("moe.router_bias", "mlp.gate.e_score_correction_bias"),
        **mlp_names("", "mlp"),
        **mlp_names("_shexp", "share_expert", "mlp.shared_experts"),
    },
    keys={
        **TWO_ROPES,
        "expert_count": "n_routed_experts",
        "feed_forward_length": "intermediate_size",
        "expert_shared_feed_forward_length": "share_expert_dim",
        "expert_weights_scale": "moe_router_scaling_factor",
        "swiglu_clamp_shexp": "swiglu_limits_shared",
    },
    restated=_restated,
    derived=_derived,
    rewrites={f"{name}.weight": lambda less: less + 1 for name in (*_NORMS, "attn_norm", "output_norm")},
)
FAMILY = Family(
    "step35", build, dict.fromkeys(("step3p5", "step3p7"), _MODEL_TYPE), plain_layers=True, drafts=True
)
